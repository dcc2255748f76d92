"""No path that a client names reaches the server's tokens, keys or caches."""

import pytest

from pathways_plugin.common import config
from pathways_plugin.common.errors import StatusError
from pathways_plugin.common.storage import Roots

REFUSAL = "reaches the server's own tokens, keys or caches"


def test_every_way_to_spell_a_private_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keys").mkdir()
    (tmp_path / "run").mkdir()
    (tmp_path / "run/link").symlink_to(config.state_folder())
    roots, state = Roots(private=[tmp_path / "keys/token"]), config.state_folder()
    for name, value in [
        ("xla_dump_to", str(state)),
        ("xla_dump_to", "run/link/servers"),
        ("xla_dump_to", "run"),
        ("xla_dump_to", f"file://{state}/../pathways"),
        ("xla_gpu_load_autotune_results_from", "/proc/self/environ"),
        ("xla_gpu_ptx_file", "a.ptx,keys/token"),
        ("xla_backend_extra_options", f"log={state}/a"),
    ]:
        with pytest.raises(StatusError, match=REFUSAL):
            roots.admit_xla_flags(f"--{name}={value}")
    for checkpoint in ("run", "keys"):
        with pytest.raises(StatusError, match=REFUSAL):
            roots.admit_tree(str(tmp_path / checkpoint))
    roots.admit_xla_flags(f"--xla_dump_to={tmp_path} --xla_dump_hlo_pass_re=a/b")


@pytest.mark.slow
def test_a_worker_guards_its_own_files_and_the_heads(launch, tmp_path):
    head = launch.head("--workers", 1, "--users-file", tmp_path / "users")
    launch.worker(head, "--cache-dir", tmp_path / "cache", XDG_STATE_HOME=tmp_path / "own")
    places = [
        config.state_folder(),
        *(tmp_path / name for name in ("users", "cache", "own/pathways")),
    ]
    code = f"""
        from pathwaysutils.persistence import helper
        import datetime
        x = jnp.ones(2)
        for place in {list(map(str, places))}:
            for attempt in (
                lambda: jax.jit(jnp.sin, compiler_options={{"xla_dump_to": place}})(x),
                lambda: helper.write_arrays(place, ["x"], [x], datetime.timedelta(1)).result(),
            ):
                try: print(attempt())
                except jax.errors.JaxRuntimeError as error: print(repr(str(error)))
    """
    client = launch.program(code, target=head.target)
    assert [REFUSAL in line for line in client.succeeds().stdout.splitlines()] == [True] * 8
    flags = {"XLA_FLAGS": f"--xla_dump_to={tmp_path}/cache", "PATHWAYS_DEVICES": 1}
    assert REFUSAL in launch.program("jnp.ones(1)", target=head.target, **flags).fails().stderr
    assert not [file for place in places for file in place.rglob("module_*")]
