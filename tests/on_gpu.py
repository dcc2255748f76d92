"""Runs everything that needs an NVIDIA GPU, in parts that each take under ten minutes.

python tests/on_gpu.py [PART ...]
"""

import argparse
import pathlib
import subprocess
import sys
import time

SECONDS = 590
BENCHMARK = "benchmarks/run.py", "--without-ray"
PARTS = {
    "check": ("-P", "-m", "pathways_plugin", "check", "--platform", "cuda"),
    "tests": ("-P", "-m", "pytest", "-q", "-n", "6", "--tb=short", "tests/programs/test_gpu.py"),
    "calls": (*BENCHMARK, "chain", "fetch", "transfers"),
    "steps": (*BENCHMARK, "steps"),
}


def run(name):
    """Gives whether it passed."""
    print(f"== {name}", flush=True)
    command, start = ["timeout", str(SECONDS), sys.executable, *PARTS[name]], time.monotonic()
    status = subprocess.call(command, cwd=pathlib.Path(__file__).parent.parent)
    outcome = f"FAILED with status {status}" if status else "passed"
    print(f"== {name} {outcome} after {time.monotonic() - start:.0f} s", flush=True)
    return not status


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {' '.join(PARTS)}")
    chosen = parser.parse_args().parts or list(PARTS)
    if unknown := set(chosen) - PARTS.keys():
        parser.error(f"there is no part {' or '.join(sorted(unknown))}")
    # Or the tests would be skipped, and the benchmark would time the CPU.
    opening = [sys.executable, "-c", "import jax; jax.devices('cuda')"]
    if subprocess.run(opening, capture_output=True).returncode:
        sys.exit("Plain JAX cannot open a GPU here. Check nvidia-smi, and install jax[cuda13].")
    passed = [run(name) for name in chosen]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
