"""Runs JAX's own checks on plain JAX and through the proxy, and compares the two.

    python tests/conformance/run.py                  every primitive harness in the jax wheel
    python tests/conformance/run.py --sample 300     a seeded sample of them
    python tests/conformance/run.py --jax-tree PATH  the tests of a JAX source tree
    python tests/conformance/run.py --workers 2 ...  through a cluster of 8 CPU devices

The tree has to match the installed jax. The exit status is 1 if anything that passes on plain JAX
fails through the proxy, other than the tests in exclusions.toml, or if one of those passes.
"""

import argparse
import concurrent.futures
import contextlib
import fnmatch
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import tomllib
from xml.etree import ElementTree

HERE = pathlib.Path(__file__).parent
TEST_FILES = [
    "array",
    "pjit",
    "layout",
    "memories",
    "mutable_array",
    "shard_alike",
    "shard_map",
    "pmap",
    "python_callback",
    "debugging_primitives",
]
SECONDS_PER_TEST = 300
CLUSTER_DEVICES = 8  # As many as the pjit and shard_map tests ask for.
PASSED = "passed"


@contextlib.contextmanager
def cluster(workers):
    serve = f"serve --listen localhost:0 --platform cpu --allow-python --local-workers {workers}"
    command = [sys.executable, "-m", "pathways_plugin", *serve.split()]
    command += ["--cpu-devices", str(CLUSTER_DEVICES // workers)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as head:
        try:
            yield head.stdout.readline().strip().partition("=")[2] or sys.exit("No cluster.")
        finally:
            head.terminate()


def environment(platform, target):
    # Harnesses are defined by walking sets, whose order has to be the same on both sides.
    settings = {"JAX_PLATFORMS": platform, "PYTHONHASHSEED": "0"}
    settings["JAX_BACKEND_TARGET"] = target if platform == "proxy" else ""
    return {**os.environ, **settings, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def run_harnesses(platform, arguments, work):
    """Each harness's outcome: "passed" and a digest of its results, or what went wrong."""
    outcomes = {}
    for bits in arguments.bits:
        log = work / f"harnesses-{bits}-{arguments.sample}-{arguments.seed}-{platform}.jsonl"
        if platform == "proxy" or not log.exists():
            log.write_text("")
        command = [sys.executable, HERE / "harnesses.py", log, arguments.sample, arguments.seed]
        variables = {**environment(platform, arguments.target), "JAX_ENABLE_X64": str(bits == 64)}
        size = log.stat().st_size
        # After a crash, the worker goes on behind the harness that it last began.
        while subprocess.run(list(map(str, command)), env=variables).returncode != 0:
            if size == (size := log.stat().st_size):
                sys.exit(f"The harnesses do not start with JAX_PLATFORMS={platform}.")
        outcomes.update(json.loads(line) for line in log.read_text().splitlines())
    return outcomes


def run_pytest(variables, file, report):
    # One xdist worker, which is replaced if a test kills it. Importing by path, from another
    # folder, keeps the tree's own copy of jax out of the way.
    command = [sys.executable, "-m", "pytest", file, "-q", "-n1", "--max-worker-restart=20"]
    command += ["--import-mode=importlib", "--noconftest", "-p", "no:cacheprovider"]
    command += [f"--timeout={SECONDS_PER_TEST}", "--timeout-method=thread", f"--junitxml={report}"]
    log = report.with_suffix(".log")
    with log.open("w") as output:
        options = {"cwd": report.parent, "stdout": output, "stderr": output}
        status = subprocess.run(command, env=variables, **options).returncode
    if status not in (0, 1):
        sys.exit(f"pytest could not run {file}:\n{log.read_text()[-3000:]}")


def run_tests(platform, arguments, work):
    outcomes = {}
    for name in arguments.files:
        report = work / f"{name.replace('/', '-')}-{platform}.xml"
        if platform == "proxy" or not report.exists():
            run_pytest(
                environment(platform, arguments.target),
                arguments.jax_tree.resolve() / "tests" / f"{name}_test.py",
                report,
            )
        for case in ElementTree.parse(report).iter("testcase"):
            test = f"{name}::{case.get('classname').rpartition('.')[2]}::{case.get('name')}"
            problems = [p for p in case if p.tag in ("failure", "error", "skipped")]
            if problems:
                outcomes[test] = f"{problems[0].tag}: {problems[0].get('message')}"
            else:
                outcomes.setdefault(test, PASSED)
    return outcomes


def compare(plain, proxy):
    """Prints the differences. True if there are only the expected ones."""
    groups = tomllib.loads((HERE / "exclusions.toml").read_text())["exclusion"]
    groups = [group for group in groups if sys.version_info < (*group.get("before_python", [99]),)]
    patterns = [pattern for group in groups for pattern in group["tests"]]
    passing = [name for name, outcome in plain.items() if outcome.startswith(PASSED)]
    failing = {name for name in passing if proxy.get(name) != plain[name]}
    excluded = {name for name in passing if any(fnmatch.fnmatchcase(name, p) for p in patterns)}
    for name in sorted(failing - excluded):
        print(f"DIFFERS {name}: {proxy.get(name, 'did not run')[:300]}")
    for name in sorted(excluded - failing):
        print(f"PASSES BUT IS EXCLUDED {name}")
    agreeing = len(passing) - len(failing)
    print(
        f"{len(plain)} ran, {len(passing)} pass on plain JAX, {agreeing} of those pass through the "
        f"proxy ({agreeing / max(len(passing), 1):.2%}); {len(failing & excluded)} excluded"
    )
    return bool(passing) and failing == excluded


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--sample", type=int, default=0, metavar="N", help="N of each width")
    parser.add_argument("--bits", type=int, nargs="+", choices=[32, 64], default=[32, 64])
    parser.add_argument("--platform", default="cpu", help="the one that JAX picks on this machine")
    parser.add_argument("--workers", type=int, choices=[1, 2, 4, 8])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jax-tree", type=pathlib.Path, metavar="PATH")
    parser.add_argument("--files", nargs="+", default=TEST_FILES, help="without _test.py")
    parser.add_argument(
        "--keep", type=pathlib.Path, metavar="DIR", help="keep logs; reuse plain JAX's"
    )
    arguments = parser.parse_args()
    run = run_tests if arguments.jax_tree else run_harnesses
    with (
        cluster(arguments.workers)
        if arguments.workers
        else contextlib.nullcontext("") as arguments.target,
        tempfile.TemporaryDirectory() as scratch,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        work = (arguments.keep or pathlib.Path(scratch)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        sides = [arguments.platform, "proxy"]
        plain, proxy = pool.map(lambda platform: run(platform, arguments, work), sides)
    sys.exit(0 if compare(plain, proxy) else 1)


if __name__ == "__main__":
    main()
