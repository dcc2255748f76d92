import concurrent.futures

import jax
import pytest
import raw

from pathways_plugin.common.cache_folder import CacheFolder
from pathways_plugin.compat import devices
from pathways_plugin.protocol import messages
from pathways_plugin.runtime.cache import ProgramCache
from pathways_plugin.runtime.machine import Machine


@pytest.fixture
def fresh_peer(connect, local):
    def make(memory=2**26, folder=None):
        cache = ProgramCache(memory, folder)
        return connect(Machine(local[0].client, cache)), cache

    return make


def adding(number):
    return raw.compile_fields(lambda x: x + number, (1,))


def run(peer, fields):
    program = peer.call("compile", **fields).loaded_executable_handle
    return peer.get(peer.execute(program, peer.put([0])))


def test_clients_that_ask_at_once_compile_once(connect, fresh_peer):
    first, cache = fresh_peer()
    peers, fields = [connect(first.session.allotment.runtime) for _ in range(4)], adding(1)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda peer: run(peer, fields), peers)) == [[1]] * 4
    assert (cache.hits, cache.misses) == (3, 1)


def test_the_program_its_options_and_its_devices_are_all_in_the_key(fresh_peer):
    (peer, cache), fields = fresh_peer(), adding(1)

    def changed(change):
        options = messages.XlaCompileOptions.FromString(fields["compile_options"]["data"])
        options.compile_options.MergeFrom(messages.CompileOptions(**change))
        data = options.SerializeToString()
        return {**fields, "compile_options": {**fields["compile_options"], "data": data}}

    fast_math = {"env_option_overrides": {"xla_cpu_enable_fast_math": {"bool_field": True}}}
    other_device = {"executable_build_options": {"device_ordinal": 2}}
    for _ in range(2):
        for variant in (fields, changed(fast_math), changed(other_device)):
            peer.call("compile", **variant)
    assert run(peer, adding(2)) == [2]
    assert (cache.hits, cache.misses) == (3, 4)


def test_the_least_recently_used_program_is_evicted(fresh_peer):
    peer, cache = fresh_peer(memory=600_000)
    a, b, c = map(adding, (1, 2, 3))
    assert [run(peer, fields) for fields in (a, b, a, c, a)] == [[1], [2], [1], [3], [1]]
    assert (cache.hits, cache.misses) == (2, 3)
    assert run(peer, b) == [2]
    assert cache.misses == 4


@pytest.mark.parametrize(
    ("damage", "hits"),
    [
        (lambda data: data, 1),
        (lambda data: b"", 0),
        (lambda data: data[:-10], 0),
        (lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:], 0),
    ],
    ids=["whole", "empty", "truncated", "flipped"],
)
def test_a_folder_outlives_the_server_and_damage_is_a_miss(fresh_peer, tmp_path, damage, hits):
    fields = adding(1)
    run(fresh_peer(folder=CacheFolder(tmp_path))[0], fields)
    (file,) = tmp_path.glob("*-program")
    file.write_bytes(damage(file.read_bytes()))
    for expected in (hits, 1):  # A miss repairs the entry.
        peer, cache = fresh_peer(folder=CacheFolder(tmp_path))
        assert run(peer, fields) == [1]
        assert (cache.hits, cache.misses) == (expected, 1 - expected)


def test_moving_a_line_hits_and_renaming_a_scope_misses(fresh_peer):
    peer, cache = fresh_peer()

    def misses(file, line, scope):
        text = "\n" * line + f"lambda x: jax.named_scope({scope!r})(jax.lax.sin)(x)"
        fields = raw.compile_fields(eval(compile(text, file, "eval"), {"jax": jax}), (1,))
        assert file.encode() in fields["program"]["data"]
        peer.call("compile", **fields)
        return cache.misses

    assert [misses("/a/b.py", 0, "x"), misses("/c/d.py", 7, "x"), misses("/c/d.py", 7, "y")] == [
        1,
        1,
        2,
    ]


def test_other_xla_flags_or_cpu_features_miss(fresh_peer, tmp_path, monkeypatch):
    fields, flags = adding(1), tmp_path / "flags"

    def misses():
        peer, cache = fresh_peer(folder=CacheFolder(tmp_path))
        assert run(peer, fields) == [1]
        return cache.misses

    flags.write_text("--xla_cpu_enable_fast_math=false")
    monkeypatch.setenv("XLA_FLAGS", str(flags))
    assert (misses(), misses()) == (1, 0)
    flags.write_text("--xla_cpu_enable_fast_math=true")
    assert (misses(), misses()) == (1, 0)
    monkeypatch.setattr(devices, "_cpu_features", lambda: "flags: fpu")
    assert (misses(), misses()) == (1, 0)
    flags.write_text(f"--xla_dump_to={tmp_path}/dump")
    assert (misses(), misses()) == (1, 1)
