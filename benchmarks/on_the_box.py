"""Times `pathways run` and `pathways://` checkpoints, through a real sshd and a delayed link.

    sudo python benchmarks/on_the_box.py [--part start|steps|checkpoints]

The laptop and the box are network and mount namespaces, and share no files.
"""

import contextlib
import functools
import json
import os
import pathlib
import shutil
import statistics
import sys
import tempfile
import time

sys.path.append(str(pathlib.Path(__file__).parent.parent / "tests"))

from box import Box
from lab import git, write
from parts import run_parts
from processes import REPOSITORY, Launcher, wait_until
from sshd import stop_servers

ROUNDS, TURNS = 7, 30
AS_USUAL = {"PATHWAYS_SSH_COMMAND": None}  # The client looks for `pathways` on the box.
STEPS = """
    import sys, time, jax, jax.numpy as jnp
    w = jnp.eye(128)
    step = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, x: jnp.tanh(x @ w), x).sum())
    float(step(w, 1))
    with open(sys.argv[1]) as turns, open(sys.argv[2], "w", buffering=1) as times:
        for size in map(int, turns):
            start = time.perf_counter()
            for _ in range(10):
                float(step(w, size))
            print((time.perf_counter() - start) / 10, file=times)
"""
CHECKPOINTS = """
    import json, time, jax, orbax.checkpoint as ocp
    state = {f"w{n}": jax.random.bits(jax.random.key(n), [2**22]) for n in range(128)}
    jax.block_until_ready(state)
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager("pathways://run", options=options) as manager:
        for step in range(4):
            print(); input(); times = [time.perf_counter()]
            manager.save(step, args=ocp.args.StandardSave(state)); times.append(time.perf_counter())
            manager.wait_until_finished(); times.append(time.perf_counter())
            got = manager.restore(step, args=ocp.args.StandardRestore(state))
            jax.block_until_ready(got); times.append(time.perf_counter())
            print(json.dumps([b - a for a, b in zip(times, times[1:])])); input()
            assert all((got[name] == state[name]).all() for name in state)
            del got
"""


def spread(values, unit=1):
    low, middle, high = (unit * f(values) for f in (min, statistics.median, max))
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def start(launch, folder):
    """The project is a copy of this repository's examples, tests and package, in git."""
    box = Box(launch, folder)
    shutil.copytree(REPOSITORY / "examples", project := box.laptop / "project")
    for name in ("tests", "pathways_plugin"):
        shutil.copytree(REPOSITORY / name, project / "more" / name)
    git(project, "init")

    def after_an_edit(is_up=True):
        if not is_up:
            stop_servers(box.sshd)
        write(project, {"main.py": f"print({(begin := time.perf_counter())})"})
        run = box.pathways("run", "--", "python", "main.py", folder=project, **AS_USUAL)
        assert run.read_line() == str(begin)
        seconds = time.perf_counter() - begin
        run.succeeds()
        return seconds

    print(f"The first run: {after_an_edit():.2f} s")
    print(f"After an edit: {spread([after_an_edit() for _ in range(ROUNDS)])} s")
    print(f"After the server has exited: {spread([after_an_edit(False) for _ in range(ROUNDS)])} s")
    with open(folder / "config", "a") as config:
        print(f"ControlPath {folder}/master", file=config)
    box.command("ssh", "-MN", "GpuBox")
    wait_until((folder / "master").exists)
    print(f"Through an open ControlMaster: {spread([after_an_edit() for _ in range(ROUNDS)])} s")


def steps(launch, folder):
    boxes = {}
    for round_trip in (0.040, 0.400):
        (place := folder / str(round_trip)).mkdir()
        boxes[round_trip] = Box(
            launch.at_close.enter_context(contextlib.closing(Launcher(place))), place, round_trip
        )
        write(boxes[round_trip].laptop, {"steps.py": STEPS})
    near = boxes[0.040]

    ways = {"Embedded": functools.partial(near.python, JAX_BACKEND_TARGET=None)}
    for round_trip, box in boxes.items():
        run = functools.partial(box.pathways, "run", "--", "python")
        ways[f"pathways run, {round_trip * 1e3:.0f} ms"] = run
    server = launch.server(listen=f"unix:{folder}/socket")
    ways["On the box, without a run"] = functools.partial(
        near.python, JAX_BACKEND_TARGET=server.target
    )
    with in_turns(near.python, folder) as take_turn:
        print(f"From the laptop, 40 ms: {take_turn(0) * 1e3:.1f} ms a step beyond its work")
    rounds, size = [], 500
    for _ in range(ROUNDS):
        with contextlib.ExitStack() as stack:
            programs, turns = [stack.enter_context(in_turns(w, folder)) for w in ways.values()], []
            for _ in range(1 + TURNS):
                turns.append([take_turn(size) for take_turn in programs])
                size = round(size * (0.020 / turns[-1][0]) ** 0.5)  # Keeps a step near 20 ms.
        rounds.append([statistics.mean(times) for times in zip(*turns[1:], strict=True)])
    for place, name in enumerate(ways):
        times, ratios = [r[place] for r in rounds], [100 * r[place] / r[0] for r in rounds]
        print(f"{name}: {spread(times, 1e3)} ms a step, {spread(ratios)}% of embedded")


@contextlib.contextmanager
def in_turns(start_program, folder):
    """Gives the function that has it take ten steps. Short turns cancel this machine's drift."""
    pipes = [pathlib.Path(tempfile.mkdtemp(dir=folder), "pipe") for _ in range(2)]
    for pipe in pipes:
        os.mkfifo(pipe)
    program = start_program("steps.py", *pipes)
    with open(pipes[0], "w", buffering=1) as turns, open(pipes[1]) as times:

        def take_turn(size):
            print(size, file=turns)
            return float(times.readline())

        yield take_turn
    program.succeeds()


def checkpoints(launch, folder):
    write((box := Box(launch, folder)).laptop, {"save.py": CHECKPOINTS})
    program = box.python("save.py")

    def on_the_link():
        return box.network.bytes_sent() + box.network.bytes_received()

    for _ in range(4):
        program.read_line()
        before = on_the_link()
        program.resume()
        blocked, written, restored = json.loads(program.read_line())
        print(
            f"save() returned in {blocked:.2f} s and ended {written:.1f} s later; the restore took "
            f"{restored:.1f} s; {(on_the_link() - before) / 2**10:.0f} KiB on the link"
        )
        program.resume()
    program.succeeds()


if __name__ == "__main__":
    run_parts({"start": start, "steps": steps, "checkpoints": checkpoints}, __doc__)
