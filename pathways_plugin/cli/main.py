"""The `pathways` command's arguments. Each command imports what it needs only when it runs."""

import argparse
import contextlib
import importlib
import pathlib
import sys
from typing import NoReturn

from pathways_plugin.errors import SetupError

_MAX_CPU_DEVICES = 2048  # XLA's limit for one process.
_MAX_SECONDS = 86400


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
    serve.add_argument(
        "--storage-root",
        action="append",
        default=[],
        metavar="DIR",
        help="confine checkpoints, profiles and dumps to a folder or bucket; can be repeated",
    )
    serve.add_argument(
        "--allow-python", action="store_true", help="run clients' colocated Python functions"
    )
    serve.add_argument("--log-format", choices=["text", "json"], default="text")

    status = commands.add_parser("status", help="show a server's devices and sessions")
    status.add_argument("target", nargs="?", metavar="TARGET", help="default: $JAX_BACKEND_TARGET")
    status.add_argument("--json", action="store_true", help="print JSON instead of a table")

    profile = commands.add_parser("profile", help="trace a running server's workers")
    profile.add_argument("target", nargs="?", metavar="TARGET", help="default: $JAX_BACKEND_TARGET")
    profile.add_argument("--seconds", type=_seconds, default=5, metavar="N", help="default: 5")
    profile.add_argument("--out", required=True, metavar="DIR", help="where to write the profile")
    return parser


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _MAX_SECONDS:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number up to {_MAX_SECONDS}")


def _device_count(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= _MAX_CPU_DEVICES:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {_MAX_CPU_DEVICES}")
    return int(text)
