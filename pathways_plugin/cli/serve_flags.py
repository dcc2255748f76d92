"""The flags of `pathways serve`."""

import argparse
import os
import pathlib

from pathways_plugin import config, sizes
from pathways_plugin.cli import values
from pathways_plugin.server.limits import Limits

_MAX_CPU_DEVICES = 2048  # XLA's limit for one process.
_DRAIN_SECONDS = 25  # Kubernetes kills a process 30 s after SIGTERM.


def add_to(serve: argparse.ArgumentParser) -> None:
    serve.add_argument(
        "--listen",
        default="localhost:29000",
        metavar="ADDRESS",
        help="HOST:PORT (port 0 picks a free one) or unix:/PATH; default: %(default)s",
    )
    serve.add_argument(
        "--platform", type=str.lower, help="cpu, cuda, tpu...; default: what plain JAX would pick"
    )
    serve.add_argument(
        "--cpu-devices",
        type=values.whole_number(1, _MAX_CPU_DEVICES),
        metavar="N",
        help="how many CPU devices",
    )
    serve.add_argument(
        "--preload",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module that registers jax.ffi targets; can be repeated",
    )
    serve.add_argument(
        "--cache-dir", type=_path, metavar="DIR", help="keep compiled programs across restarts"
    )
    serve.add_argument("--log-format", choices=["text", "json"], default="text")
    serve.add_argument(
        "--metrics-port",
        type=values.whole_number(0, 65535),
        metavar="PORT",
        help="serve Prometheus metrics",
    )
    serve.add_argument(
        "--drain-seconds",
        type=values.seconds(0),
        default=_DRAIN_SECONDS,
        metavar="N",
        help="how long sessions may go on after SIGTERM; default: %(default)s",
    )
    serve.add_argument("--attached", action="store_true", help=argparse.SUPPRESS)
    _add_security(serve.add_argument_group("security"))
    _add_limits(serve.add_argument_group("limits"))


def _add_security(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--token-file",
        type=_path,
        metavar="FILE",
        help=f"default: ${config.TOKEN}, or else a new token",
    )
    group.add_argument("--no-auth", action="store_true", help="let in anyone who can connect")
    group.add_argument("--tls-cert", type=_path, metavar="FILE", help="a PEM certificate chain")
    group.add_argument("--tls-key", type=_path, metavar="FILE", help="its PEM key")
    group.add_argument(
        "--tls-self-signed",
        nargs="*",
        type=values.host_name,
        metavar="NAME",
        help="make a certificate for this host, and for any other names that clients will use",
    )
    group.add_argument(
        "--insecure",
        action="store_true",
        help="listen beyond loopback without TLS or without a token",
    )
    group.add_argument(
        "--storage-root",
        action="append",
        default=[],
        metavar="DIR",
        help="confine checkpoints, profiles and dumps to a folder or bucket; can be repeated",
    )
    group.add_argument(
        "--allow-python", action="store_true", help="run clients' colocated Python functions"
    )


def _add_limits(group: argparse._ArgumentGroup) -> None:
    count = values.whole_number(1, 10**9), "N", str
    size = values.size, "SIZE", sizes.show
    seconds = values.seconds(*config.LINK_TIMEOUTS), "SECONDS", str
    for name, (parse, metavar, show), text in (
        ("max_sessions", count, "clients at once"),
        ("max_message_size", size, "of a request"),
        ("max_program_size", size, "of a program"),
        ("max_transfer_size", size, "waiting in one client's uploads and downloads"),
        ("max_queued_steps", count, "by which a client may run ahead before it has to wait"),
        ("session_memory", size, "of one client's arrays"),
        ("link_timeout", seconds, "after which a client that has vanished is freed"),
    ):
        default = getattr(Limits, name)
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=parse,
            default=default,
            metavar=metavar,
            help=f"{text}; default: {show(default) if default else 'no limit'}",
        )


def _path(text: str) -> pathlib.Path:
    return pathlib.Path(os.path.expanduser(text))
