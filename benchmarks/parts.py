"""The command line of a benchmark that has several parts."""

import argparse
import contextlib
import pathlib
import tempfile

from processes import Launcher


def run_parts(parts, description):
    """Each part gets a launcher and a folder of its own."""
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("--part", choices=parts, action="append")
    for part in parser.parse_args().part or parts:
        with (
            tempfile.TemporaryDirectory() as name,
            contextlib.closing(Launcher(pathlib.Path(name))) as launcher,
        ):
            parts[part](launcher, pathlib.Path(name))
