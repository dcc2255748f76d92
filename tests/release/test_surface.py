"""Every name that release 9e7e2ce gave its users, as literal data.

Adding to the surface needs no change here. Never edit an entry to make a test pass: a failure means
that somebody's script, dashboard or manifest would break.
"""

import argparse
import datetime
import importlib
import inspect
import json
import os
import pathlib
import urllib.request

import grpc
import jax
import pytest
from processes import fetch, free_port

import pathways_plugin
from pathways_plugin.cli.main import _parser
from pathways_plugin.common import config

pytestmark = pytest.mark.any_server

REQUIRED = "required"
HOST_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
DEVICE_FLAGS = {
    "--platform": None,
    "--cpu-devices": None,
    "--preload": [],
    "--cache-dir": None,
    "--log-format": "text",
}
# Each command's flags and positional arguments, with their defaults.
COMMANDS = {
    "serve": {
        "--listen": "localhost:29000",
        **DEVICE_FLAGS,
        "--metrics-port": None,
        "--drain-seconds": 25,
        "--workers": None,
        "--local-workers": None,
        "--slices": 1,
        "--worker-timeout": 10,
        "--token-file": None,
        "--no-auth": False,
        "--tls-cert": None,
        "--tls-key": None,
        "--tls-self-signed": None,
        "--insecure": False,
        "--storage-root": [],
        "--allow-python": False,
        "--max-sessions": 256,
        "--max-message-size": 2**26,
        "--max-program-size": 2**31 - 1,
        "--max-transfer-size": HOST_MEMORY,
        "--max-queued-steps": 1024,
        "--session-memory": None,
        "--link-timeout": None,  # It was 90, and still is for a client that cannot resume.
        "--users-file": None,
        "--max-share": None,
        "--single-process": False,
        "--default-devices": None,
        "--max-devices": None,
        "--idle-timeout": 300,
        "--callback-timeout": 10,
    },
    "worker": {"--head": REQUIRED, "--rank": None, "--address": None, **DEVICE_FLAGS},
    "kubernetes": {
        "--image": REQUIRED,
        "--workers": REQUIRED,
        "--slices": 1,
        "--name": "pathways",
        "--resource": [],
    },
    "status": {"TARGET": None, "--json": False, "--watch": False},
    "kill": {"TARGET": None, "SESSION": REQUIRED},
    "profile": {"TARGET": None, "--seconds": 5, "--out": REQUIRED},
    "token add": {"NAME": REQUIRED, "TARGET": None, "--admin": False},
    "token revoke": {"NAME": REQUIRED, "TARGET": None},
    "token list": {"TARGET": None},
}


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_and_flags(command):
    parser = _parser()
    for word in command.split():
        (commands,) = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
        parser = commands.choices[word]
    found = {
        name: REQUIRED if action.required else action.default
        for action in parser._actions
        for name in action.option_strings or [action.metavar]
    }
    released = COMMANDS[command]
    assert {name: found.get(name, "removed") for name in released} == released
    assert [name for name in found.keys() - released if found[name] == REQUIRED] == []


def profiling(field):
    return lambda: getattr(config.profiling_endpoint(), field)


def feature(field):
    return lambda: getattr(config.features(), field)


def s3(option):
    return lambda: config.s3_options().get(option)


def for_devices(name):
    return lambda: config.device_variables().get(name)


# How the code reads each variable, what that gives by default, a value, and what that gives then.
VARIABLES = {
    "JAX_BACKEND_TARGET": (lambda: config.target("unix:/a"), "unix:/a", "unix:/A", "unix:/A"),
    "PATHWAYS_PROXY_CONNECTION_TIMEOUT_SECS": (config.connection_timeout, 120, "1.5", 1.5),
    "PATHWAYS_LINK_TIMEOUT_SECS": (config.link_timeout, None, "3", 3),
    "PATHWAYS_TOKEN": (config.token, "", "sesame", "sesame"),
    "PATHWAYS_CA_FILE": (config.ca_file, "", "/ca.pem", "/ca.pem"),
    "PATHWAYS_SSH_COMMAND": (config.ssh_command, "pathways", "bin/pathways", "bin/pathways"),
    "PATHWAYS_SHARE": (lambda: config.share() or 1, 1, "0.01", 0.01),
    "PATHWAYS_DEVICES": (config.devices, 0, "2", 2),
    "PATHWAYS_PRELOAD": (config.preloaded_modules, [], "a,b", ["a", "b"]),
    "PATHWAYS_CLOUD_LOGGING": (feature("cloud_logging"), False, "1", True),
    "PATHWAYS_PROFILER_HOOK": (feature("profiler_hook"), True, "0", False),
    "PATHWAYS_SPEED_PATCHES": (feature("speed_patches"), True, "0", False),
    "PATHWAYS_PROFILING_AUTH_TOKEN": (profiling("token"), "", "sesame", "sesame"),
    "PATHWAYS_PROFILING_SERVER_HOST": (profiling("host"), "127.0.0.1", "::1", "::1"),
    "PATHWAYS_PROFILING_ALLOWED_GCS_BUCKETS": (profiling("buckets"), [], "a,b", ["a", "b"]),
    "ENABLE_PATHWAYS_PERSISTENCE": (feature("persistence"), False, "1", True),
    "IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS": (config.plaintext_allowed, False, "true", True),
    "IFRT_PROXY_GRPC_LARGE_TRANSFER_OPTIMIZATION_DIRECTORY": (config.upload_folder, None, "a", "a"),
    "SLURM_PROCID": (config.rank, None, "3", 3),
    "JOB_COMPLETION_INDEX": (config.rank, None, "3", 3),
    "OMPI_COMM_WORLD_RANK": (config.rank, None, "3", 3),
    "XDG_STATE_HOME": (
        config.state_folder,
        pathlib.Path.home() / ".local/state/pathways",
        "/state",
        pathlib.Path("/state/pathways"),
    ),
    "XLA_FLAGS": (config.xla_flags, [], "--xla_dump_to=x", ["--xla_dump_to"]),
    "CUDA_VISIBLE_DEVICES": (for_devices("CUDA_VISIBLE_DEVICES"), None, "1", "1"),
    "HIP_VISIBLE_DEVICES": (for_devices("HIP_VISIBLE_DEVICES"), None, "1", "1"),
    "AWS_ENDPOINT_URL": (s3("endpoint"), None, "http://store", "http://store"),
    "AWS_ENDPOINT_URL_S3": (s3("endpoint"), None, "http://store", "http://store"),
    "AWS_REGION": (s3("aws_region"), None, "north", "north"),
    "AWS_DEFAULT_REGION": (s3("aws_region"), None, "north", "north"),
    "TENSORSTORE_GCS_BACKEND": (config.gcs_driver, "gcs", "gcs_grpc", "gcs_grpc"),
}


@pytest.mark.parametrize("name", VARIABLES)
def test_environment_variables(monkeypatch, name):
    read, default, text, value = VARIABLES[name]
    for other in VARIABLES:
        monkeypatch.delenv(other, raising=False)
    assert read() == default
    monkeypatch.setenv(name, text)
    assert read() == value


STATUS_KEYS = {
    "versions": {"pathways-plugin", "jax", "jaxlib"},
    "devices": {"id", "platform", "kind", "worker", "bytes_in_use", "bytes_limit"},
    "workers": {"rank", "host", "pid", "slice", "losses", "state"},
    "sessions": {
        *("number", "user", "program", "share", "age_seconds", "steps", "steps_per_second"),
        *("arrays", "programs", "bytes"),
    },
    "compilations": {"hits", "misses"},
}
METRIC_LABELS = {
    "pathways_sessions": set(),
    "pathways_compilations_total": {"cache"},
    "pathways_device_used_bytes": {"device", "kind"},
    "pathways_device_limit_bytes": {"device", "kind"},
    "pathways_worker_up": {"worker", "slice"},
    "pathways_worker_losses_total": {"worker", "slice"},
    "pathways_session_bytes": {"session", "user", "program"},
    "pathways_session_steps_total": {"session", "user", "program"},
}


@pytest.mark.parametrize("kind", ["vacant_server", "cluster"])
def test_the_keys_of_status(launch, request, kind):
    server = request.getfixturevalue(kind)
    launch.program("jax.devices(); print(); input()", target=server.target).read_line()
    report = json.loads(launch.pathways("status", server.target, "--json").succeeds().stdout)
    for section, keys in STATUS_KEYS.items():
        entry = report[section][0] if isinstance(report[section], list) else report[section]
        assert keys <= entry.keys(), section


def test_the_metrics_and_their_route(launch, vacant_server):
    launch.program("jax.devices(); print(); input()", target=vacant_server.target).read_line()
    assert vacant_server.metrics_url().endswith("/metrics")
    samples = vacant_server.metrics()
    labels = {sample.name: sample.labels.keys() for sample in samples}
    for name, released in METRIC_LABELS.items():
        assert released <= labels[name], name
    assert {"hits", "misses"} <= {sample.labels.get("cache") for sample in samples}


# Only those that work whatever the protocol number.
SERVER_METHODS = {
    "xla.ifrt.proxy.GrpcIfrtService": [
        *("GetVersion", "IfrtSession", "HostBufferStore", "HostBufferLookup", "HostBufferDelete"),
        "HostBufferReadFromDisk",
    ],
    "pathways_plugin.Server": ["Hello", "Kill", "Status", "AddToken", "RevokeToken", "Users"],
    "grpc.health.v1.Health": ["Check", "Watch"],
}
PROFILER_METHODS = {
    "tensorflow.ProfilerService": [
        *("Profile", "Terminate", "StartContinuousProfiling", "GetSnapshot"),
        "StopContinuousProfiling",
    ]
}


def unimplemented(channel, services, metadata=()):
    """Each gets a request that does not parse, so that none does any work."""
    methods = [f"/{service}/{name}" for service, names in services.items() for name in names]
    missing = []
    for method in [*methods, "/no/such"]:
        call = channel.stream_stream(method)(iter([b"\xff"]), 30, metadata)
        try:
            next(call)
        except grpc.RpcError as error:
            missing += [method] * (error.code() == grpc.StatusCode.UNIMPLEMENTED)
        call.cancel()
    return missing


def test_the_servers_grpc_methods(server):
    with server.channel() as channel:
        assert unimplemented(channel, SERVER_METHODS, server.bearer) == ["/no/such"]


def test_the_routes_of_a_programs_profiler_port(remote, tmp_path):
    jax.profiler.start_server(port := free_port())
    try:
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            assert unimplemented(channel, PROFILER_METHODS) == ["/no/such"]
        body = json.dumps({"duration_ms": 1, "repository_path": str(tmp_path)}).encode()
        with fetch(urllib.request.Request(f"http://127.0.0.1:{port}/profiling", body)) as reply:
            assert json.load(reply)["response"] == "profiling completed"
    finally:
        jax.profiler.stop_server()


# Each function's signature, as that of a lambda.
SIGNATURES = {
    "persistence:register": lambda timeout=datetime.timedelta(hours=1): None,
    "ray:start": lambda workers, resources=None, *, slices=1, serve_flags=(), timeout=300: None,
    "ray:Cluster.use": lambda self: None,
    "ray:Cluster.stop": lambda self: None,
    "ray:Cluster.__enter__": lambda self: None,
    "ray:Cluster.__exit__": lambda self, *error: None,
}


def parameters(function):
    """With the position of each that a caller may give by position."""
    return {
        name: (one.kind, one.default, None if one.kind == one.KEYWORD_ONLY else position)
        for position, (name, one) in enumerate(inspect.signature(function).parameters.items())
    }


# Ray is optional, and slow to import.
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * n.startswith("ray")) for n in SIGNATURES]
)
def test_public_functions(name):
    module, _, path = name.partition(":")
    if module == "ray":
        pytest.importorskip("ray")
    function = importlib.import_module(f"pathways_plugin.{module}")
    assert path.split(".")[0] in function.__all__
    for part in path.split("."):
        function = getattr(function, part)
    found, released = parameters(function), parameters(SIGNATURES[name])
    assert {key: found.get(key) for key in released} == released
    added = found.keys() - released
    assert [key for key in added if found[key][1] is inspect.Parameter.empty] == []


def test_persistence_needs_no_import_of_its_own(monkeypatch):
    monkeypatch.delitem(vars(pathways_plugin), "persistence", raising=False)
    assert pathways_plugin.persistence.__name__ == "pathways_plugin.persistence"
