"""Profiles that show the workers."""

import gzip
import http.server
import json
import os
import signal
import socket
import threading
import urllib.error
import urllib.parse
import urllib.request

import jax
import jax.numpy as jnp
import pytest
from processes import fetch, free_port, wait_until

from pathways_plugin.common import config

HOST = socket.gethostname()
WORK = """
def work():
    with jax.profiler.TraceAnnotation("my step"):
        float(jax.jit(lambda x: jnp.sin(x * time.time()).sum())(np.ones(2**18)))
"""


@pytest.fixture(scope="module")
def uploads():
    """The names of the objects that were sent to a fake Google Cloud Storage."""
    names = []

    class Bucket(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            size = len(self.rfile.read(int(self.headers["Content-Length"])))
            (name,) = urllib.parse.parse_qs(urllib.parse.urlsplit(self.path).query)["name"]
            names.append(name)
            self.send_response(200)
            self.end_headers()
            answer = {"name": name, "size": str(size), "generation": "1", "metageneration": "1"}
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as store:
        threading.Thread(target=store.serve_forever).start()
        yield names, {"TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{store.server_port}"}
        store.shutdown()


@pytest.fixture(scope="module")
def alone(shared_launch, uploads):
    """A server that no other test traces, with a working folder other than the test's."""
    return shared_launch.server("--cpu-devices", 2, **uploads[1])


def files(folder):
    (run,) = (folder / "plugins" / "profile").iterdir()
    return {path.name.replace(HOST, "host"): path for path in run.iterdir()}


def test_a_programs_first_call_captures_client_and_workers(launch, alone, tmp_path):
    code = WORK + "with jax.profiler.trace('out', create_perfetto_trace=True): work()"
    launch.program(code, target=alone.target).succeeds()
    run = files(tmp_path / "out")
    assert sorted(run) == [
        *("client-host.trace.json.gz", "client-host.xplane.pb"),
        *("perfetto_trace.json.gz", "worker0-host.xplane.pb"),
    ]
    planes = jax.profiler.ProfileData.from_file(str(run["worker0-host.xplane.pb"])).planes
    spans = {event.name for plane in planes for line in plane.lines for event in line.events}
    ours = ("compile", "queue", "transfer_in", "transfer_out", "execute jit__lambda")
    assert {f"pathways.{name}" for name in ours} <= spans

    events = json.loads(gzip.decompress(run["perfetto_trace.json.gz"].read_bytes()))["traceEvents"]
    named = {event["name"]: event for event in events}
    processes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    step, compiling = named["my step"], named["pathways.compile"]
    assert processes[step["pid"]].startswith("client-")
    assert processes[compiling["pid"]].startswith("worker0-")
    assert step["ts"] < compiling["ts"] + compiling["dur"] / 2 < step["ts"] + step["dur"]


@pytest.mark.parametrize("settings", [{"PATHWAYS_PROFILER_HOOK": 0}, {"JAX_PLATFORMS": "cpu"}])
def test_the_hook_is_off_when_asked_and_on_other_backends(launch, alone, tmp_path, settings):
    code = WORK + "with jax.profiler.trace('out'): work()"
    launch.program(code, target=alone.target, **settings).succeeds()
    assert sorted(files(tmp_path / "out")) == ["host.trace.json.gz", "host.xplane.pb"]


@pytest.mark.any_jax
def test_one_trace_at_a_time_and_a_dead_client_ends_its_own(launch, alone, tmp_path):
    tracing = launch.program("jax.profiler.start_trace('a'); print(); input()", target=alone.target)
    tracing.read_line()
    command = ["profile", alone.target, "--seconds", 0.2, "--out", "b"]
    assert "The server is already being traced" in launch.pathways(*command).fails().stderr
    os.kill(tracing.pid, signal.SIGKILL)
    wait_until(lambda: not alone.status()["sessions"])
    assert "ran no program of yours during those 0.2 s" in launch.pathways(*command).fails().stderr

    # A program that begins and ends during the trace is in it.
    started = alone.stderr.count("A trace was started")
    profile = launch.pathways(*command[:3], 3, *command[4:])
    wait_until(lambda: alone.stderr.count("A trace was started") > started)
    launch.program("jnp.ones(1).item(); time.sleep(0.2)", target=alone.target).succeeds()
    folder, run = profile.succeeds().stdout.strip(), files(tmp_path / "b")
    assert sorted(run) == ["worker0-host.trace.json.gz", "worker0-host.xplane.pb"]
    assert str(run["worker0-host.xplane.pb"].parent) == folder


@pytest.mark.parametrize("first", ["", "jax.devices()"])
def test_programs_written_for_pathwaysutils(launch, alone, uploads, tmp_path, first):
    code = f"""
{first}
import pathwaysutils, subprocess
pathwaysutils.initialize()
jax.profiler.start_trace("gs://bucket/first"); work(); jax.profiler.stop_trace()
with jax.profiler.trace("local", max_num_hosts=2): work()
jax.profiler.start_server(port := {free_port()})
collect = [sys.executable, "-m", "pathwaysutils.collect_profile", "--log_dir=gs://bucket/asked"]
subprocess.run([*collect, str(port), "50"], check=True, env={{**os.environ, "no_proxy": "*"}})
jax.profiler.stop_server()
jax.profiler.start_server(port)
"""
    uploads[0].clear()
    launch.program(WORK + code, target=alone.target, **uploads[1]).succeeds()
    assert "worker0-host.xplane.pb" in files(tmp_path / "local")
    traces = [name.split("/") for name in uploads[0] if name.endswith(".xplane.pb")]
    assert sorted((parts[0], parts[-1].split("-")[0]) for parts in traces) == [
        *(("asked", "client"), ("asked", "worker0"), ("first", "client"), ("first", "worker0"))
    ]


def test_profile_requests_old_and_new(launch, alone, tmp_path):
    code = """
import json
from pathwaysutils import profiling
from pathwaysutils.plugin_executable import PluginExecutable
old = PluginExecutable("{profileRequest: {traceLocation: '%s/old'}}" % os.getcwd())
old.call()[1].result(); work(); old.call()[1].result()
options = jax.profiler.ProfileOptions()
options.duration_ms, options.session_id, options.advanced_configuration = 1, "named", {"a": 1}
request = profiling._create_profile_request(os.getcwd() + "/new", options)
profiling._start_pathways_trace_from_profile_request(request)
time.sleep(1)
old.call()[1].result()  # The other has ended by itself.
profiling._profile_state.call_profile_executable()
os._exit(0)
"""
    launch.program(WORK + code, target=alone.target).succeeds()
    assert "worker0-host.xplane.pb" in files(tmp_path / "old")
    assert files(tmp_path / "new")["worker0-host.xplane.pb"].parent.name == "named"


def test_dropping_a_trace_whose_workers_are_lost_spares_the_session(launch):
    head = launch.head("--workers", 1)
    worker = launch.worker(head)
    code = """
        from pathwaysutils.plugin_executable import PluginExecutable
        trace = PluginExecutable("{profileRequest: {traceLocation: '%s'}}" % os.getcwd())
        trace.call()[1].result(); print(); input()
        del trace
        for _ in range(20):
            try: jax.device_put(1).block_until_ready()
            except jax.errors.JaxRuntimeError as error: print(str(error)[:9])
    """
    client = launch.program(code, target=head.target)
    client.read_line()
    worker.popen.kill()
    wait_until(lambda: head.states() == ["absent"])
    client.resume()
    assert set(client.succeeds().stdout.split()) == {"DATA_LOSS"}
    assert "died" not in head.stderr


def post(port, body, path="profiling", **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, headers)
    try:
        with fetch(request) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)


def test_the_endpoint_checks_its_input_and_really_stops(remote, tmp_path, monkeypatch):
    port, good = free_port(), {"duration_ms": 10, "repository_path": str(tmp_path)}
    kept = jax.profiler.start_server(port)
    with pytest.raises(ValueError, match="Only one profiler server"):
        jax.profiler.start_server(free_port())
    changes = [{"duration_ms": value} for value in (0, "5", True, 10**9, None)]
    changes += [{"repository_path": value} for value in (" ", 4, "ftp://host/x", "/a\0")]
    for bad in [b"{", b"[]", *({**good, **change} for change in changes)]:
        assert post(port, bad)[0] == 400, bad
    assert post(port, good, "elsewhere")[0] == 404
    assert post(port, good, Origin="https://example.com")[0] == 403
    with jax.profiler.trace(tmp_path / "own"):
        assert post(port, good)[0] == 409
        jnp.ones(1).block_until_ready()
    assert post(port, good) == (200, {"response": "profiling completed"})
    assert "worker0-host.xplane.pb" in files(tmp_path)
    jax.profiler.stop_server()
    with pytest.raises(urllib.error.URLError, match="refused"):
        post(port, good)
    with pytest.raises(ValueError, match="No active profiler server"):
        jax.profiler.stop_server()
    del kept

    assert config.profiling_endpoint().host == "127.0.0.1"
    monkeypatch.setenv(config.PROFILING_TOKEN, "sesame")
    assert (
        config.profiling_endpoint().host == "127.0.0.1"
    )  # Or the token would travel in the clear.
    monkeypatch.setenv(config.PROFILING_HOST, "127.0.0.1")
    monkeypatch.setenv(config.PROFILING_BUCKETS, "gs://allowed")
    jax.profiler.start_server(port)
    assert post(port, good)[0] == post(port, good, Authorization="Bearer no")[0] == 401
    elsewhere = {**good, "repository_path": "gs://allowed-not/x"}
    assert post(port, elsewhere, Authorization="Bearer sesame")[0] == 400
    jax.profiler.stop_server()
