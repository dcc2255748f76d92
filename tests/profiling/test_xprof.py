"""XProf's captures and the options of `jax.profiler`, with plain JAX as the oracle."""

import concurrent.futures
import gzip
import time

import grpc
import jax
import jax.numpy as jnp
import pytest
from processes import free_port, refused, wait_until

from pathways_plugin.common import config
from pathways_plugin.compat import profiler
from pathways_plugin.profiling import merged_trace, xprof
from pathways_plugin.profiling.traces import Trace

# jaxlib gives this warning as it reads a trace's values, and aborts if it is an error.
pytestmark = pytest.mark.filterwarnings("ignore:builtin type .* has no __module__")

BUSY = """
    @jax.jit
    def watched(x):
        return jnp.tanh(x @ x)
    x = watched(jnp.eye(64))
    jax.profiler.start_server({port})
    print()
    while True:
        with jax.profiler.TraceAnnotation("my step"):
            watched(x).block_until_ready()
        time.sleep(0.02)
"""


def names_in(data):
    return {event.name for plane in data.planes for line in plane.lines for event in line.events}


def run_files(folder):
    """By the process that each is from."""
    return {path.name.split("-")[0]: path for path in folder.rglob("*.xplane.*")}


def options(**fields):
    made = jax.profiler.ProfileOptions()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def work():
    with jax.profiler.TraceAnnotation("my step"):
        jax.jit(lambda x: jnp.tanh(x * time.time()))(jnp.ones(8)).block_until_ready()


@pytest.fixture
def port(remote):
    jax.profiler.start_server(number := free_port())
    yield number
    jax.profiler.stop_server()


def call(port, method, request=b"", **settings):
    if isinstance(request, dict):
        request = xprof.ProfileRequest(**request).SerializeToString()
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        return channel.unary_unary(xprof.SERVICE + method)(request, **{"timeout": 60, **settings})


def held_in(reply):
    return jax.profiler.ProfileData.from_serialized_xspace(
        xprof.ProfileResponse.FromString(reply).xspace
    )


@pytest.mark.parametrize("platform", ["proxy", pytest.param("cpu", marks=pytest.mark.slow)])
def test_xprofs_own_client_captures_a_running_program(launch, server, tmp_path, platform):
    pytest.importorskip("xprof")
    port = free_port()
    launch.program(BUSY.format(port=port), target=server.target, JAX_PLATFORMS=platform).read_line()
    code = f"""
        from jax import collect_profile
        from xprof.convert import _pywrap_profiler_plugin as client
        collect_profile.collect_profile({port}, 300, "127.0.0.1", "once", True)
        jax._src.profiler._write_perfetto_trace_file("once")
        client.start_continuous_profiling("127.0.0.1:{port}")
        client.get_snapshot("127.0.0.1:{port}", "snapshot")
        client.stop_continuous_profiling("127.0.0.1:{port}")
    """
    launch.program(code, JAX_PLATFORMS="cpu", no_proxy="*").succeeds()
    files = (tmp_path / "once").rglob("*.xplane.pb")
    names = {n for f in files for n in names_in(jax.profiler.ProfileData.from_file(str(f)))}
    assert "my step" in names
    assert any("tanh" in name for name in names)
    assert ("pathways.execute jit_watched" in names) == (platform == "proxy")


def test_each_snapshot_has_what_came_since_the_last(port):
    call(port, "StartContinuousProfiling")
    work()
    assert {"my step", "pathways.compile"} <= names_in(held_in(call(port, "GetSnapshot")))
    assert not {"my step", "pathways.compile"} & names_in(held_in(call(port, "GetSnapshot")))
    call(port, "StopContinuousProfiling")
    assert not profiler.is_tracing()


def test_a_capture_ends_when_told_or_when_its_caller_leaves(port, tmp_path):
    endless = {"opts": {"duration_ms": 10**9}, "emit_xspace": True, "session_id": "mine"}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        reply = pool.submit(call, port, "Profile", endless)
        wait_until(profiler.is_tracing)
        with refused("FAILED_PRECONDITION", "being traced already"):
            call(port, "Profile", {"repository_root": str(tmp_path)})
        work()
        call(port, "Terminate", xprof.TerminateRequest(session_id="mine").SerializeToString())
        assert {"my step", "pathways.compile"} <= names_in(held_in(reply.result()))
    with refused("DEADLINE_EXCEEDED", ""):
        call(port, "Profile", endless, timeout=0.5)

    def captures():
        try:
            return call(port, "Profile", {"repository_root": str(tmp_path)}) == b""
        except grpc.RpcError:
            return False

    wait_until(captures)
    assert {"client", "worker0"} <= run_files(tmp_path).keys()


def test_captures_have_the_guards_of_the_http_route(remote, tmp_path, monkeypatch):
    monkeypatch.setenv(config.PROFILING_TOKEN, "sesame")
    monkeypatch.setenv(config.PROFILING_HOST, "127.0.0.1")
    monkeypatch.setenv(config.PROFILING_BUCKETS, str(tmp_path))
    jax.profiler.start_server(port := free_port())
    good, bearer = {"repository_root": str(tmp_path)}, [("authorization", "Bearer sesame")]
    try:
        with refused("UNAUTHENTICATED", "XProf cannot send one"):
            call(port, "Profile", good)
        for code, text, method, request in [
            ("PERMISSION_DENIED", "is not in", "Profile", {**good, "session_id": "../out"}),
            ("INVALID_ARGUMENT", "no folder", "Profile", {}),
            ("INVALID_ARGUMENT", "does not parse", "Profile", b"\xff"),
            ("UNIMPLEMENTED", "Monitor", "Monitor", b""),
            ("NOT_FOUND", "No continuous", "GetSnapshot", b""),
        ]:
            with refused(code, text):
                call(port, method, request, metadata=bearer)
        call(port, "StartContinuousProfiling", metadata=bearer)
        assert profiler.is_tracing()
    finally:
        jax.profiler.stop_server()
    assert not profiler.is_tracing()


def test_continuous_profiling_gives_chunks_where_plain_jax_does(remote, tmp_path):
    chunked = options(advanced_configuration={"enable_continuous_profiling": True})
    profiler.Session(chunked).stop_and_export(str(tmp_path / "plain"))
    (plain,) = run_files(tmp_path / "plain").values()
    with jax.profiler.trace(tmp_path / "ours", profiler_options=chunked):
        work()
    ours = run_files(tmp_path / "ours")
    assert {path.suffix for path in ours.values()} == {plain.suffix}
    convert = pytest.importorskip("xprof.convert.raw_to_tool_data")
    for process, span in {"client": "my step", "worker0": "pathways.compile"}.items():
        assert span in convert.xspace_to_tool_data([str(ours[process])], "trace_viewer", {})[0]


def test_options_reach_the_workers(remote, tmp_path):
    def worker_trace(name, **fields):
        with jax.profiler.trace(tmp_path / name, profiler_options=options(**fields)):
            work()
        return jax.profiler.ProfileData.from_file(str(run_files(tmp_path / name)["worker0"]))

    def has_programs(data):
        return "/host:metadata" in [plane.name for plane in data.planes]

    usual = worker_trace("usual")
    assert "pathways.compile" in names_in(usual)
    assert has_programs(usual)
    assert not has_programs(worker_trace("no programs", enable_hlo_proto=False))
    assert not names_in(worker_trace("no spans", host_tracer_level=0))
    start = time.time_ns() + 5 * 10**8
    late = worker_trace("late", start_timestamp_ns=start).find_plane_with_name("Task Environment")
    assert dict(late.stats)["profile_start_time"] >= start


@pytest.mark.skipif(not hasattr(jax.profiler, "ProfileSession"), reason="This JAX has none.")
def test_a_profile_in_memory_shows_the_devices_work(remote, local):
    def operations(device):
        with jax.default_device(device), jax.profiler.trace() as session:
            work()
        lines = session.profile_data.find_plane_with_name("/host:CPU").lines
        events = [event for line in lines for event in line.events]
        (step,) = (event for event in events if event.name == "my step")
        ran = [e for e in events if dict(e.stats).get("hlo_module") == "jit__lambda"]
        slack = 10**8  # The clocks are matched by a round trip.
        assert all(step.start_ns - slack < e.start_ns < step.end_ns + slack for e in ran)
        return {event.name for event in ran}

    assert operations(remote[0]) == operations(local[0]) != set()


def test_merging_keeps_names_times_and_each_workers_devices():
    def trace(name, started_ns):
        contents = f"""
            lines {{ id: 1 events {{ metadata_id: 1 stats {{ metadata_id: 1 ref_value: 2 }} }} }}
            event_metadata {{ key: 1 value {{ id: 1 name: "{name}" }} }}
            stat_metadata {{ key: 1 value {{ id: 1 name: "key of {name}" }} }}
            stat_metadata {{ key: 2 value {{ id: 2 name: "value of {name}" }} }}
        """
        text = "".join(
            f'planes {{ name: "{p}" {contents} }}' for p in ("/host:CPU", "/device:GPU:0")
        )
        return Trace(
            name, jax.profiler.ProfileData.text_proto_to_serialized_xspace(text), started_ns
        )

    merged = merged_trace.merge([trace("b", 30), trace("a", 10)])
    seen = {
        plane.name: [(e.name, e.start_ns, *e.stats) for line in plane.lines for e in line.events]
        for plane in jax.profiler.ProfileData.from_serialized_xspace(merged).planes
    }
    a, b = ("a", 0, ("key of a", "value of a")), ("b", 20, ("key of b", "value of b"))
    assert seen == {"/host:CPU": [a, b], "/device:GPU:0": [a], "/device:GPU:1": [b]}


def test_the_memory_profile_has_the_servers_arrays(remote):
    def allocate_here():
        return jnp.ones(1000)

    held = allocate_here()
    assert b"allocate_here" in gzip.decompress(jax.profiler.device_memory_profile())
    del held


@pytest.mark.slow
def test_a_child_on_the_same_server_and_a_second_client(launch, tmp_path):
    (tmp_path / "child.py").write_text(
        "import jax, time\nif 1:"
        + BUSY.format(port=(port := free_port())).replace("jnp", "jax.numpy")
    )
    code = f"""
        import subprocess, jax.extend
        jax.devices()
        child = subprocess.Popen([sys.executable, "child.py"], stdout=subprocess.PIPE)
        child.stdout.readline()
        unregister = jax.profiler.register_subprocess(child.pid, {port})
        options = jax.profiler.ProfileOptions()
        options.advanced_configuration = {{"profile_subprocesses": True}}
        with jax.profiler.trace("family", profiler_options=options):
            time.sleep(1)
        unregister(); child.kill(); child.wait()
        jax.extend.backend.clear_backends()
        with jax.profiler.trace("second"):
            jnp.arange(3).block_until_ready()
        jax.extend.backend.clear_backends()
        jax.config.update("jax_platforms", "cpu")
        with jax.profiler.trace("plain"):
            pass
    """
    launch.program(code, no_proxy="*").succeeds()
    assert b"my step" in run_files(tmp_path / "family")["client"].read_bytes()
    assert b"pathways.compile" in run_files(tmp_path / "second")["worker0"].read_bytes()
    assert "client" not in run_files(tmp_path / "plain")


@pytest.mark.slow
def test_a_port_opened_before_jax_started_gets_a_warning(launch, server):
    code = f"jax.profiler.start_server({free_port()}, requires_backend=False); jax.devices()"
    assert (
        "Call jax.devices() first" in launch.program(code, target=server.target).succeeds().stderr
    )
