"""JAX's cache settings hold whenever they are set, and users never share a compiled program."""

import contextlib
import http.server
import json
import threading

import pytest
import raw
from forwarded_port import ForwardedPort

from pathways_plugin.protocol import extensions, messages

pytestmark = pytest.mark.any_server

COMPILE = """
def compile_with(number=1, **settings):
    for name, value in settings.items(): jax.config.update("jax_" + name, value)
    assert int(jax.jit(lambda x: x + number)(0)) == number
"""


def count_in(folder):
    return len(list(folder.rglob("*.pathways-program")))


def warnings_of(program):
    return [line for line in program.succeeds().stderr.splitlines() if ": using" not in line]


def test_an_embedded_server_follows_each_change(launch, tmp_path):
    (tmp_path / "file").touch()
    code = """
compile_with()
compile_with(compilation_cache_dir="late")  # The server has this program in memory already.
compile_with(2, enable_compilation_cache=False)
os.mkdir("below"), os.chdir("below")
compile_with(enable_compilation_cache=True, compilation_cache_dir="second")
compile_with(2, persistent_cache_min_compile_time_secs=600)
compile_with(3, persistent_cache_min_compile_time_secs=0, compilation_cache_max_size=100)
compile_with(4, compilation_cache_max_size=-1, persistent_cache_min_entry_size_bytes=2**30)
compile_with(5, persistent_cache_min_entry_size_bytes=-1)
for number in range(30):
    compile_with(number, compilation_cache_dir="small", compilation_cache_max_size=2**16)
for number in range(2):
    compile_with(number, compilation_cache_dir="../file")
"""
    (warning,) = warnings_of(launch.program(COMPILE + code))
    assert warning.startswith(f"pathways: Ignoring jax_compilation_cache_dir='{tmp_path}/file'")
    assert [count_in(tmp_path / name) for name in ("late", "below/second")] == [1, 2]
    sizes = [file.stat().st_size for file in tmp_path.glob("below/small/pathways/*-program")]
    assert 0 < sum(sizes) <= 2**16 < 30 * sizes[0]


@pytest.mark.slow
def test_another_server_keeps_to_its_own_folder_and_can_be_told_not_to(launch, tmp_path):
    code = """
compile_with(enable_compilation_cache=False); print(); input()
compile_with(enable_compilation_cache=True, compilation_cache_dir="named")
"""
    with contextlib.closing(ForwardedPort(launch.server("--cache-dir", tmp_path / "own"))) as port:
        program = launch.program(COMPILE + code, **port.client)
        program.read_line()
        assert count_in(tmp_path) == 0
        program.resume()
        assert warnings_of(program) == []
    assert count_in(tmp_path / "own") == 2  # The program, and the facts for early replies.
    assert not (tmp_path / "named").exists()


def test_a_server_that_is_not_embedded_ignores_a_location(peer, tmp_path):
    fields = raw.compile_fields(lambda x: x + 1, (1,))
    options = messages.XlaCompileOptions.FromString(fields["compile_options"]["data"])
    option = options.compile_options.env_option_overrides[extensions.CACHE_OPTION]
    option.string_field = json.dumps({"location": str(tmp_path)})
    fields["compile_options"]["data"] = options.SerializeToString()
    assert peer.call("compile", **fields).loaded_executable_handle
    assert list(tmp_path.iterdir()) == []


class Bucket(http.server.BaseHTTPRequestHandler):
    """As much of S3 as it takes to write an object and read it."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        data = self.server.objects.get(self.path)
        self.answer(200 if data else 404, data or b"")

    def do_PUT(self):
        self.server.objects[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(200, b"")

    def answer(self, code, data):
        code = code if self.path.startswith("/ours/") else 403
        self.server.log.append((self.command, code))
        self.send_response_only(code)
        self.send_header("Content-Length", len(data))
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(data)


@pytest.mark.slow
def test_an_embedded_server_keeps_programs_in_a_bucket(launch, tmp_path):
    (tmp_path / "empty").touch()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as store:
        store.objects, store.log = {}, []
        threading.Thread(target=store.serve_forever, daemon=True).start()
        aws = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "AWS_REGION": "us-east-1"}
        aws |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{store.server_port}"}
        aws |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], tmp_path / "empty")

        def run(code, url):
            store.log.clear()
            program = launch.program(COMPILE + code, JAX_COMPILATION_CACHE_DIR=url, **aws)
            # TensorStore logs its search for credentials.
            return [line for line in warnings_of(program) if line.startswith("pathways")]

        try:
            for requests in ([("GET", 404), ("PUT", 200)], [("GET", 200)]):
                assert (run("compile_with()", "s3://ours/cache"), store.log) == ([], requests)
            (warning,) = run("compile_with(1), compile_with(2)", "s3://theirs")
        finally:
            store.shutdown()
    assert "Cannot keep compiled programs in 's3://theirs/pathways'" in warning
    assert store.log == [("GET", 403)]
    assert [path.rpartition("/")[0] for path in store.objects] == ["/ours/cache/pathways"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--single-process"]], ids=["default", "single process"])
def test_a_program_is_a_hit_only_for_the_user_who_compiled_it(launch, tmp_path, flags):
    server = launch.server("--cache-dir", tmp_path / "own", *flags)
    tokens = {"admin": server.token}
    with server.channel() as channel:
        for name in ("ann", "bo"):
            request = messages.User(name=name).SerializeToString()
            reply = channel.unary_unary(extensions.ADD_TOKEN_METHOD)(request, 30, server.bearer)
            tokens[name] = messages.NewToken.FromString(reply).token

    def misses(name):
        before = server.status()["compilations"]["misses"]
        code = COMPILE + "compile_with(); print(); input()"
        program = launch.program(code, target=server.target, PATHWAYS_TOKEN=tokens[name])
        program.read_line()
        after = server.status()["compilations"]["misses"]
        program.resume()
        program.succeeds()
        return after - before

    assert [misses(name) for name in ("ann", "bo", "admin", "ann", "bo")] == [1, 1, 1, 0, 0]
