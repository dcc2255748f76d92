"""The flags of `pathways serve` and `pathways worker`."""

import argparse
import os
import pathlib

from pathways_plugin.cli import values
from pathways_plugin.common import config, sizes
from pathways_plugin.server.limits import Limits

MAX_WORKERS = 4096
_DRAIN_SECONDS = 25  # Kubernetes kills a process 30 s after SIGTERM.


def add_to_serve(serve: argparse.ArgumentParser) -> None:
    serve.add_argument(
        "--listen",
        default="localhost:29000",
        metavar="ADDRESS",
        help="HOST:PORT (port 0 picks a free one) or unix:/PATH; default: %(default)s",
    )
    _add_devices(serve)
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
    serve.add_argument(
        "--upload-cache",
        type=values.size,
        metavar="SIZE",
        help="keep so much of each token's uploads on disk, for its later runs; default: none",
    )
    # `pathways relay` gives this flag to the server that it starts for a user.
    serve.add_argument("--own", action="store_true", help=argparse.SUPPRESS)
    _add_cluster(serve.add_argument_group("cluster"))
    _add_security(serve.add_argument_group("security"))
    _add_allotments(serve.add_argument_group("allotments"))
    _add_limits(serve.add_argument_group("limits"))


def add_to_worker(worker: argparse.ArgumentParser) -> None:
    worker.add_argument("--head", required=True, metavar="TARGET")
    worker.add_argument(
        "--rank",
        type=values.whole_number(0, MAX_WORKERS),
        metavar="N",
        help="default: from Slurm, Kubernetes or MPI, or else the first that is free",
    )
    worker.add_argument(
        "--address",
        type=values.host_name,
        metavar="HOST",
        help="where other workers reach this one; default: its address on the way to the head",
    )
    _add_devices(worker)


def _add_devices(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--platform", type=str.lower, help="cpu, cuda, tpu...; default: what plain JAX would pick"
    )
    command.add_argument(
        "--cpu-devices",
        type=values.whole_number(1, config.MAX_CPU_DEVICES),
        metavar="N",
        help="how many CPU devices",
    )
    command.add_argument(
        "--preload",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module that registers jax.ffi targets; can be repeated",
    )
    command.add_argument(
        "--cache-dir",
        type=_path,
        metavar="DIR",
        help="where compiled programs are kept; default: ~/.cache/pathways/programs",
    )
    command.add_argument("--log-format", choices=["text", "json"], default="text")


def _add_cluster(group: argparse._ArgumentGroup) -> None:
    count, either = values.whole_number(1, MAX_WORKERS), group.add_mutually_exclusive_group()
    either.add_argument("--workers", type=count, metavar="N", help="be the head of N workers")
    either.add_argument("--local-workers", type=count, metavar="N", help="also start them, here")
    either.add_argument(
        "--single-process",
        action="store_true",
        help="open the devices in this process: faster reads, no allotments, a crash ends it",
    )
    group.add_argument(
        "--slices", type=count, default=1, metavar="K", help="groups that fail together"
    )
    group.add_argument(
        "--worker-timeout",
        type=values.seconds(2),
        default=10,
        metavar="SECONDS",
        help="after which a silent worker is lost; default: %(default)s",
    )


def _add_allotments(group: argparse._ArgumentGroup) -> None:
    count = values.whole_number(1, 10**6)
    group.add_argument(
        "--default-devices",
        type=count,
        metavar="N",
        help=f"of its own, for a client that sets no ${config.DEVICES}; default: all",
    )
    group.add_argument(
        "--max-devices",
        type=count,
        metavar="N",
        help="that one user's sessions may have as their own",
    )
    for name, text in (
        ("idle_timeout", "after which an idle session gives its devices to one that waits"),
        (
            "callback_timeout",
            "for which a host callback may keep others waiting, with --single-process",
        ),
    ):
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=values.seconds(1),
            default=getattr(Limits, name),
            metavar="SECONDS",
            help=f"{text}; default: %(default)s",
        )


def _add_security(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--token-file",
        type=_path,
        metavar="FILE",
        help=f"default: ${config.TOKEN}, or else a new token",
    )
    group.add_argument(
        "--users-file",
        type=_path,
        metavar="FILE",
        help="where `pathways token` keeps users; default: in the state folder, one for each port",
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
        "--tls-from-token",
        nargs="*",
        type=values.host_name,
        metavar="NAME",
        help="use a certificate that whoever has the server's token trusts, with no file to copy",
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
    for name, (parse, metavar, show), text in (
        ("max_sessions", count, "clients at once"),
        ("max_message_size", size, "of a request"),
        ("max_program_size", size, "of a program"),
        ("max_transfer_size", size, "waiting in one client's uploads and downloads"),
        ("max_queued_steps", count, "by which a client may run ahead before it has to wait"),
        ("session_memory", size, "of one client's arrays"),
    ):
        default = getattr(Limits, name)
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=parse,
            default=default,
            metavar=metavar,
            help=f"{text}; default: {show(default) if default else 'no limit'}",
        )
    group.add_argument(
        "--max-share",
        type=values.number(1, config.SHARES[1]),  # Less would refuse a client that sets none.
        metavar="N",
        help=f"the highest ${config.SHARE} that a client may have; default: {config.SHARES[1]:g}",
    )
    group.add_argument(
        "--link-timeout",
        type=values.seconds(*config.LINK_TIMEOUTS),
        metavar="SECONDS",
        help=f"after which a client that has vanished is freed; default: {config.TIMEOUT_TO_RESUME}"
        f", or {config.TIMEOUT_WITHOUT_RESUMING} for one that cannot resume",
    )


def _path(text: str) -> pathlib.Path:
    return pathlib.Path(os.path.expanduser(text))
