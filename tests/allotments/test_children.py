"""A program's child processes use its devices, and never wait in line behind it."""

import pytest

PROGRAM = """
    import multiprocessing, subprocess
    def look(_=None):
        return jax.device_count(), int(jnp.arange(4).sum())
    def in_a_shell(**variables):
        code = "import jax; print(jax.device_count())"
        command = "sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", code
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        return done.stdout.strip() or done.stderr.strip().splitlines()[-1]
    if __name__ == "__main__":
"""


def test_a_loaders_worker_uses_its_parents_devices(launch, vacant_server):
    code = """
        look()
        with multiprocessing.get_context("spawn").Pool(1) as pool: print(*pool.map(look, [0]))
    """
    parent = launch.program(PROGRAM + code, target=vacant_server.target, PATHWAYS_DEVICES=2)
    assert parent.succeeds().stdout == "(2, 6)\n"


@pytest.mark.slow
def test_a_parent_does_not_wait_behind_a_worker_that_started_first(launch, vacant_server):
    code = """
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(*pool.map(look, [0]), look())
    """
    parent = launch.program(PROGRAM + code, target=vacant_server.target, PATHWAYS_DEVICES=2)
    assert parent.succeeds().stdout == "(2, 6) (2, 6)\n"


@pytest.mark.slow
@pytest.mark.parametrize("devices", [None, 3])
def test_children_pass_the_line_or_are_refused(launch, lab, console, devices):
    code = """
        print(look()); input()
        print(in_a_shell(PATHWAYS_DEVICES=""))
        print(in_a_shell(PATHWAYS_DEVICES="2"))
        if jax.device_count() == 3: print(in_a_shell(PATHWAYS_DEVICES="1"))
    """
    parent = launch.program(PROGRAM + code, target=lab.target, PATHWAYS_DEVICES=devices)
    assert parent.read_line() == f"({devices or 4}, 6)"
    stranger = console(lab, 4).says("number 1 in line")
    parent.resume()
    joined, refused, *overtook = parent.succeeds().stdout.splitlines()
    assert joined == str(devices or 4)
    assert "devices that its parent process holds" in refused
    assert overtook == ["1"] * bool(devices)
    stranger.ready()
