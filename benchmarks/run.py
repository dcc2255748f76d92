"""Times plain JAX, the proxy, a Ray actor and the floor, taking turns within one run.

python benchmarks/run.py [--plot docs/throughput.png] [ROW ...]
"""

import argparse
import contextlib
import pathlib
import statistics
import subprocess
import sys
import threading
import time

import psutil
from contenders import HERE, PLAIN, Driver, environment, listening, server

ROUNDS = 9
OURS = ("embedded", "tcp")
ROUND_TRIP_SECONDS = 0.020
STEP_MILLISECONDS = (0.1, 0.3, 0.8, 2, 6, 20)


def take_turns(contenders, measure, rounds=ROUNDS):
    """Each contender's median. The order rotates, so that none always follows the same one."""
    samples = {name: [] for name in contenders}
    for turn in range(rounds):
        for index in range(len(contenders)):
            name = contenders[(index + turn) % len(contenders)]
            samples[name].append(measure(name))
    for name, values in samples.items():
        low, median, high = statistics.quantiles(values, n=4)
        print(
            f"  {name:9}{median * 1e6:12,.0f} us  (quartiles {low * 1e6:,.0f} to {high * 1e6:,.0f})"
        )
    return {name: statistics.median(values) for name, values in samples.items()}


def verdict(what, figures, at_least=None, at_most=None):
    met = min(figures) >= at_least if at_most is None else max(figures) <= at_most
    target = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    shown = " and ".join(f"{figure:.2f}" for figure in figures)
    print(f"  => {what}: {shown} (target: {target}) {'met' if met else 'MISSED'}", flush=True)


class Benchmark:
    def __init__(self, stack, random_weights, without_ray):
        self.random_weights = random_weights
        with python("import jax; print(jax.default_backend())", PLAIN) as process:
            self.platform = process.stdout.readline().strip()
        print(f"Platform: {self.platform}")
        self.stack, self.server = stack, stack.enter_context(server())
        floor = stack.enter_context(server(HERE / "floor_server.py", flags=["--single-process"]))
        self.drivers, self.curve = {}, []
        self.add_driver("plain", PLAIN)
        self.add_driver("embedded", "proxy")
        self.add_driver("tcp", "proxy", self.server.target)
        if not without_ray:
            self.add_driver("ray", PLAIN)
        self.add_driver("floor", "proxy", floor.target)

    def add_driver(self, name, *settings):
        self.drivers[name] = self.stack.enter_context(contextlib.closing(Driver(name, *settings)))

    def time(
        self, title, workload, arguments, count, others=("plain", "ray", "floor"), rounds=ROUNDS
    ):
        print(title, flush=True)
        return take_turns(
            [name for name in (*OURS, *others) if name in self.drivers],
            lambda name: self.drivers[name].measure(workload, arguments, count),
            rounds,
        )

    def against_ray(self, title, workload, count, targets, *more):
        seconds = self.time(title, workload, [], count, ["plain", "ray", "floor", *more])
        for name, target in zip(OURS, targets if "ray" in seconds else (), strict=False):
            verdict(f"{name}, times Ray's rate", [seconds["ray"] / seconds[name]], target)

    def chain(self):
        self.against_ray("A chain of tiny calls", "Chain", 3000, (5, 5))

    def fetch(self):
        self.against_ray("Execute and fetch a scalar", "Fetch", 400, (1.6, 1.3))
        self.against_ray("Put, execute and fetch", "PutAndFetch", 400, (1.6, 1.3))

    def steps(self):
        for milliseconds in STEP_MILLISECONDS:
            arguments = self._size_step(milliseconds)
            target = {2: 1.15, 20: 1.03}.get(milliseconds)
            count = min(round(200 / milliseconds), 500)
            seconds = self.time(
                f"A {milliseconds} ms step",
                "Step",
                arguments,
                count,
                ["plain", "ray"],
                41 if target else ROUNDS,
            )
            self.curve.append(seconds)
            if target:
                ratios = [seconds[name] / seconds["plain"] for name in OURS]
                verdict("times plain JAX's time", ratios, at_most=target)

    def _size_step(self, milliseconds):
        """The width and depth at which plain JAX takes that long. Time is not linear in depth."""
        narrow, wide = (64, 128) if self.platform == "cpu" else (1024, 2048)
        width, layers = narrow if milliseconds < 2 else wide, 20
        for _ in range(3):
            times = [self.drivers["plain"].measure("Step", [width, layers], 10) for _ in range(7)]
            layers = max(round(layers * milliseconds / 1000 / statistics.median(times)), 1)
        return [width, layers]

    def leaves(self):
        few = self.time("A step with 1,000 leaves over all devices", "Leaves", [1000], 30)
        verdict("times plain JAX's time", [few[name] / few["plain"] for name in OURS], at_most=2)
        many = self.time("A step with 10,000 leaves", "Leaves", [10000], 6, ["plain"])
        growth = {name: many[name] / few[name] / 10 for name in many}
        print(f"  plain JAX's time per leaf grows {growth['plain']:.2f} times")
        verdict("growth of the time per leaf", [growth[name] for name in OURS], at_most=1.25)

    def transfers(self):
        self.add_driver("socket", "proxy", self.server.target)
        secure = self.stack.enter_context(server(flags=["--tls-self-signed", "localhost"]))
        self.add_driver("tls", "proxy", secure.target)
        self.against_ray("Uploading 128 MiB", "Upload", 3, (2, 2), "socket", "tls")
        self.against_ray("Downloading 128 MiB", "Download", 3, (1, 1), "socket", "tls")

    def reads(self):
        for title, workload, arguments, count, target in (
            ("jax.device_get of 1,000 small leaves", "GetTree", [1000], 10, 3),
            ("A 2 ms step, and float() of its 20 metrics", "Metrics", self._size_step(2), 50, 1.5),
        ):
            seconds = self.time(title, workload, arguments, count, ["plain"], 15)
            ratios = [seconds[name] / seconds["plain"] for name in OURS]
            verdict("times plain JAX's time", ratios, at_most=target)

    def split(self):
        flags = ["--local-workers", "2", "--platform", "cpu", "--cpu-devices", "1"]
        with server(flags=flags) as head, contextlib.ExitStack() as stack:
            drivers = {
                name: stack.enter_context(contextlib.closing(Driver(name, "proxy", at.target)))
                for name, at in (("whole", self.server), ("split", self.server), ("workers", head))
            }
            for workload in ("Upload", "Download"):
                print(f"{workload}ing 256 MiB: whole, split over two devices, and over two workers")
                seconds = take_turns(
                    list(drivers),
                    lambda name, w=workload: drivers[name].measure(w, [2**28, name != "whole"], 2),
                )
                for name, target in (("split", 0.9), ("workers", 0.5)):
                    share = seconds["whole"] / seconds[name]
                    verdict(f"{name}, of a whole one's rate", [share], target)

    def moves(self):
        flags = ["--local-workers", "4", "--platform", "cpu", "--cpu-devices", "1"]
        with (
            server(flags=flags) as head,
            contextlib.closing(Driver("workers", "proxy", head.target)) as driver,
        ):
            print("1,000 small leaves from two workers to two others, split by rows or by columns")
            seconds = take_turns(
                ["rows", "columns"],
                lambda name: driver.measure("Move", [1000, 16, name == "columns"], 1) / 1000,
            )
            verdict("ms a leaf", [each * 1000 for each in seconds.values()], at_most=0.5)
            print("512 MiB of weights moved the same ways, and on a bare TCP stream")
            weights = [32, 2048]
            seconds = take_turns(
                ["rows", "columns", "bare"],
                lambda name: (
                    self.drivers["plain"].measure("BareStream", weights, 1)
                    if name == "bare"
                    else driver.measure("Move", [*weights, name == "columns"], 1)
                ),
            )
            bare = seconds.pop("bare")
            verdict("of the stream's rate", [bare / each for each in seconds.values()], 0.8)

    def single(self):
        with server(flags=["--single-process"]) as single, server() as default:
            targets = {"single": single.target, "default": default.target}
            self._against_single(
                "",
                targets,
                ("A chain of tiny calls", "Chain", [], 3000),
                ("A 2 ms step", "Step", self._size_step(2), 100),
                ("A step with 1,000 leaves", "Leaves", [1000], 30),
                ("Execute and fetch a scalar", "Fetch", [], 400),
                ("Put, execute and fetch", "PutAndFetch", [], 400),
                ("A 2 ms step, and its 20 metrics", "Metrics", self._size_step(2), 50),
                ("Uploading 2 MiB", "Upload", [2**21], 30),
                ("Downloading 2 MiB", "Download", [2**21], 30),
                ("Uploading 128 MiB", "Upload", [], 3),
                ("Downloading 128 MiB", "Download", [], 3),
            )
            up, _ = self._against_single(
                "socket",
                targets,
                ("Uploading 128 MiB through a socket", "Upload", [], 3),
                ("Downloading 128 MiB through a socket", "Download", [], 3),
            )
            verdict("up through a socket, times a single process's", [up], at_most=1.1)

    def _against_single(self, kind, targets, *cases):
        """Gives, for each case, the default server's time over that of --single-process."""
        ratios = []
        with contextlib.ExitStack() as stack:
            drivers = {
                name: stack.enter_context(contextlib.closing(Driver(kind or name, "proxy", at)))
                for name, at in targets.items()
            }
            for title, *work in cases:
                print(f"{title}: --single-process, and the default server")
                seconds = take_turns(list(drivers), lambda name, w=work: drivers[name].measure(*w))
                ratios.append(seconds["default"] / seconds["single"])
                print(f"  => times a single process's: {ratios[-1]:.2f}", flush=True)
        return ratios

    def _ask(self, target, code):
        with python(f"import jax; {code}", "proxy", target) as process:
            return process.stdout.read()

    def spill(self):
        print("An idle session with 2 GiB gives way, and comes back")
        code = (
            "import jax, time\n"
            "x = jax.block_until_ready([jax.numpy.full(2**24, i, 'int32') for i in range(32)])\n"
            "while print() or input():\n"
            "    t = time.perf_counter(); assert x[31][0] == 31; print(time.perf_counter() - t)"
        )
        wait = "import time; t = time.perf_counter(); jax.devices(); print(time.perf_counter() - t)"
        with server(flags=["--idle-timeout", "1"]) as lab:
            count = len(self._ask(lab.target, "print(*jax.devices(), sep='#')").split("#"))
            with python(code, "proxy", lab.target, 1, count) as idle:
                for _ in range(3):
                    idle.stdout.readline()
                    time.sleep(2)
                    with (
                        watching_memory(lab.pid) as peak,
                        python(f"import jax; {wait}", "proxy", lab.target, 1, 1) as new,
                    ):
                        print(
                            f"  the next has its devices after {float(new.stdout.read()):.1f} s",
                            end="",
                        )
                        print("go", file=idle.stdin, flush=True)
                        print(
                            f", and this one is back after {float(idle.stdout.readline()):.1f} s",
                            end="",
                        )
                    print(
                        f"; the server used {peak[0] / 2**30:.1f} GiB more at the peak", flush=True
                    )
                print(file=idle.stdin, flush=True)

    def decode(self):
        title = "Decoding a token with distilgpt2" + " (random weights)" * self.random_weights
        seconds = self.time(title, "Decode", [self.random_weights], 40, ["plain", "ray"], 21)
        verdict("of plain JAX's rate", [seconds["plain"] / seconds[name] for name in OURS], 0.92)

    def latency(self):
        print("1,000 chained steps, on loopback and over a 20 ms round trip")
        port = self.server.target.rpartition(":")[2]
        link = listening(HERE / "slow_link.py", port, str(ROUND_TRIP_SECONDS))
        self.add_driver("20 ms", "proxy", self.stack.enter_context(link).target)
        seconds = take_turns(
            ["tcp", "20 ms"], lambda name: 1000 * self.drivers[name].measure("Chain", [], 1000)
        )
        extra = (seconds["20 ms"] - seconds["tcp"]) / ROUND_TRIP_SECONDS
        verdict("round trips more", [extra], at_most=3)

    def trips(self):
        print(
            "Round trips of everyday code: its time over a 100 ms link, less that over a 0 ms one"
        )
        targets = {"device_get": 3, "asarray": 12, "metrics": 25, "callbacks": 4}
        seconds = {}
        for delay in (0, 0.1):  # Each has a new server, which has compiled nothing.
            with server() as fresh:
                port = fresh.target.rpartition(":")[2]
                with listening(HERE / "slow_link.py", port, str(delay)) as link:
                    runs = [everyday(link.target, *c) for c in (["flax"], ["flax"], targets)]
            seconds[delay] = [figures for run in runs for figures in run]
        programs = seconds[0][0][1]
        targets = {f"flax, {programs:g} programs": programs + 16, "flax again": 15, **targets}
        for (case, most), near, far in zip(targets.items(), *seconds.values(), strict=True):
            verdict(case, [(far[0] - near[0]) / 0.1], at_most=most)

    def sharing(self):
        print("Two busy clients, with weights 1 and 4 and steps of 6 and 3 ms")
        with server() as shared, contextlib.ExitStack() as stack:
            clients = {}
            for share, milliseconds in ((1, 6), (4, 3)):
                driver = Driver(f"share {share}", "proxy", shared.target, share)
                clients[stack.enter_context(contextlib.closing(driver))] = self._size_step(
                    milliseconds
                )
            portions = []
            for _ in range(15):
                alone = [driver.measure("Busy", step, 1) for driver, step in clients.items()]
                for driver, step in clients.items():
                    driver.begin("Busy", step, 6)
                together = [driver.result() for driver in clients]
                portions.append([a / b for a, b in zip(alone, together, strict=True)])
        print("  of its rate alone: " + ", ".join(f"{a:.2f} + {b:.2f}" for a, b in portions))
        ratio = statistics.median(heavy / light for light, heavy in portions)
        verdict(f"% by which {ratio:.2f} misses 4", [abs(ratio / 4 - 1) * 100], at_most=15)
        verdict("total, times one client's", [statistics.median(map(sum, portions))], at_least=0.9)

    def start(self):
        print("From a process's start to its first result")
        settings = {"plain": [PLAIN], "embedded": ["proxy"], "tcp": ["proxy", self.server.target]}
        lab = self.stack.enter_context(server(flags=["--default-devices", "1"]))
        settings["own"] = ["proxy", lab.target]

        def first_result(name):
            start = time.perf_counter()
            # A new constant each time, so that the server's cache cannot help.
            code = f"import jax; print(jax.jit(lambda x: x + {start})(1.0), flush=True)"
            with python(code, *settings[name]) as process:
                float(process.stdout.readline())
                return time.perf_counter() - start

        seconds = take_turns(list(settings), first_result)
        verdict("embedded, times plain JAX's", [seconds["embedded"] / seconds["plain"]], at_most=2)
        verdict("a running server, seconds more", [seconds["tcp"] - seconds["plain"]], at_most=0.5)
        verdict("own devices, times embedded", [seconds["own"] / seconds["embedded"]], at_most=1.25)

    def checkpoints(self):
        print("Saving and restoring 2 GiB with Orbax")
        peaks = []

        def save_and_restore(name):
            seconds, grown = self._checkpoints(name, 2**31, 1)
            peaks.extend([grown] if name == "embedded" else [])
            return seconds

        seconds = take_turns(["plain", "embedded"], save_and_restore, 5)
        verdict("times plain JAX's time", [seconds["embedded"] / seconds["plain"]], at_most=1.2)
        verdict("MiB more in the client at the peak", [max(peaks)], at_most=150)
        growth = self._checkpoints("embedded", 2**26, 100)[1:]
        verdict("MiB gained from the 20th save to the 100th, client and server", growth, at_most=32)

    def _checkpoints(self, name, size, saves):
        command = [sys.executable, HERE / "checkpoints.py", str(size), str(saves)]
        settings = environment(PLAIN if name == "plain" else "proxy")
        settings["ENABLE_PATHWAYS_PERSISTENCE"] = "1"
        return list(map(float, subprocess.check_output(command, env=settings).split()))

    def memory(self):
        print("A new server's memory while 1 GiB goes up and comes back, and its idle CPU")
        code = (
            "import jax, numpy as np; jax.device_put(1).block_until_ready(); print(); input();"
            "np.asarray(jax.device_put(np.ones(2**30, np.uint8))); print(); input()"
        )
        with server() as fresh, python(code, "proxy", fresh.target) as client:
            client.stdout.readline()
            processes = [head := psutil.Process(fresh.pid), *head.children(recursive=True)]
            idle = sum(process.memory_info().rss for process in processes)
            print(file=client.stdin, flush=True)
            client.stdout.readline()
            time.sleep(2)
            peak = sum(peak_memory(process.pid) for process in processes)
            after = sum(process.memory_info().rss for process in processes)
            verdict("GiB over idle at the peak", [(peak - idle) / 2**30], at_most=2.2)
            verdict("GiB over idle after", [(after - idle) / 2**30], at_most=0.1)
            verdict("% of a core, idle", [sum(p.cpu_percent(10) for p in processes)], at_most=1)
            print(file=client.stdin, flush=True)


def python(code, *settings):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-u", "-c", code]
    return subprocess.Popen(command, env=environment(*settings), text=True, **pipes)


def everyday(target, *cases):
    """For each case, its seconds and the number of programs that it compiled."""
    command, settings = [sys.executable, HERE / "everyday.py", *cases], environment("proxy", target)
    output = subprocess.check_output(command, input="\n\n" * len(cases), env=settings, text=True)
    return [list(map(float, line.split())) for line in output.splitlines() if line]


def peak_memory(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def memory_of(parents):
    """Of those processes and their descendants, with their spill files."""
    total, files = 0, {}
    for parent in map(psutil.Process, parents):
        for process in (parent, *parent.children(recursive=True)):
            with contextlib.suppress(psutil.Error, OSError):
                total += (info := process.memory_info()).rss - info.shared
                for link in pathlib.Path(f"/proc/{process.pid}/fd").iterdir():
                    if "pathways-spill" in str(link.readlink()):
                        files[link.stat().st_ino] = link.stat().st_blocks * 512
    return total + sum(files.values())


@contextlib.contextmanager
def watching_memory(*parents):
    """Gives a list whose one item is the most by which their memory has grown."""
    before, peak, is_over = memory_of(parents), [0], threading.Event()

    def watch():
        while not is_over.wait(0.05):
            peak[0] = max(peak[0], memory_of(parents) - before)

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    is_over.set()


def plot(curve, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 4.2), layout="constrained").subplots()
    lengths = [seconds["plain"] * 1000 for seconds in curve]
    labels = {
        "plain": "plain JAX",
        "embedded": "proxy, embedded",
        "tcp": "proxy, TCP",
        "ray": "Ray actor",
    }
    for (name, label), style in zip(labels.items(), ["k--", "o-", "s-", "^-"], strict=True):
        axes.loglog(lengths, [1 / seconds[name] for seconds in curve], style, label=label)
    axes.set(xlabel="step length on plain JAX (ms)", ylabel="steps a second")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    axes.figure.savefig(path, dpi=110)


def main():
    rows = [
        "chain",
        "fetch",
        "steps",
        "leaves",
        "transfers",
        "reads",
        "split",
        "moves",
        "single",
        "spill",
        "decode",
        "latency",
        "trips",
        "sharing",
        "start",
        "memory",
        "checkpoints",
    ]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {' '.join(rows)}")
    parser.add_argument("--plot", metavar="FILE", help="draw throughput against step length")
    parser.add_argument(
        "--random-weights", action="store_true", help="decode without downloading the model"
    )
    parser.add_argument("--without-ray", action="store_true", help="leave Ray out")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"there is no row {' or '.join(sorted(unknown))}")
    chosen = arguments.rows or rows
    if arguments.plot and ("steps" not in chosen or arguments.without_ray):
        parser.error("--plot needs the row 'steps', and Ray")
    if "decode" in chosen and not arguments.random_weights:
        import gpt2

        gpt2.weights_file()  # Downloaded once, here.
    with contextlib.ExitStack() as stack:
        benchmark = Benchmark(stack, arguments.random_weights, arguments.without_ray)
        for row in chosen:
            getattr(benchmark, row)()
    if arguments.plot:
        plot(benchmark.curve, arguments.plot)


if __name__ == "__main__":
    main()
