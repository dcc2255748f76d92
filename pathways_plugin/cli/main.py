"""The `pathways` command's arguments. Each command imports what it needs only when it runs."""

import argparse
import importlib
import pathlib
import sys
from typing import NoReturn

from pathways_plugin.errors import SetupError

_MAX_CPU_DEVICES = 2048  # XLA's limit for one process.


def main() -> NoReturn:
    arguments = _parser().parse_args()
    try:
        importlib.import_module(f"pathways_plugin.cli.{arguments.command}").run(arguments)
    except SetupError as error:
        sys.exit(f"pathways {arguments.command}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pathways", description="Serve this machine's devices to JAX programs."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    serve = commands.add_parser("serve", help="run a server", allow_abbrev=False)
    serve.add_argument(
        "--listen",
        default="localhost:29000",
        metavar="ADDRESS",
        help="a loopback HOST:PORT (port 0 picks a free one) or unix:/PATH; default: %(default)s",
    )
    serve.add_argument(
        "--platform", type=str.lower, help="cpu, cuda, tpu...; default: what plain JAX would pick"
    )
    serve.add_argument(
        "--cpu-devices", type=_device_count, metavar="N", help="how many CPU devices"
    )
    serve.add_argument(
        "--preload",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module that registers jax.ffi targets; can be repeated",
    )
    serve.add_argument(
        "--cache-dir",
        type=pathlib.Path,
        metavar="DIR",
        help="keep compiled programs across restarts",
    )

    status = commands.add_parser("status", help="show a server's devices and sessions")
    status.add_argument("target", nargs="?", metavar="TARGET", help="default: $JAX_BACKEND_TARGET")
    status.add_argument("--json", action="store_true", help="print JSON instead of a table")
    return parser


def _device_count(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= _MAX_CPU_DEVICES:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {_MAX_CPU_DEVICES}")
    return int(text)
