"""The flags of `pathways slurm` and `pathways kubernetes`."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from pathways_plugin.cli import serve_flags, values
from pathways_plugin.common.errors import SetupError

_COUNT = values.whole_number(1, serve_flags.MAX_WORKERS)
_NAME = values.matching("[a-z]([a-z0-9-]*[a-z0-9])?", "made of a-z, 0-9 and -")
_DOMAIN = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*"
_LABEL_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = f"({_DOMAIN}/)?{_LABEL_WORD}"
# Flags of `pathways serve` that would break a scheduler's cluster, and why.
_NOT_FOR_THE_HEAD = {
    "listen": "its address is chosen for it",
    "workers": "the number of workers is set for it",
    "local_workers": "the scheduler starts the workers",
    "single_process": "the scheduler starts the workers",
    "slices": "give that beside --serve-flags",
    "cache_dir": "give that in --worker-flags",
    **dict.fromkeys(("token_file", "no_auth"), "its token is in PATHWAYS_TOKEN"),
    **dict.fromkeys(
        ("tls_cert", "tls_key", "tls_self_signed", "tls_from_token"), "its TLS is set up for it"
    ),
}
_NOT_FOR_WORKERS = {
    "head": "the head's address is set for them",
    **dict.fromkeys(("rank", "address"), "each worker has its own"),
}


def add_to_slurm(slurm: argparse.ArgumentParser) -> None:
    _add_shared(slurm)
    slurm.add_argument(
        "--address",
        type=values.host_name,
        metavar="HOST",
        help="where the head listens; default: this node's address on the way to the others",
    )
    slurm.add_argument("program", nargs="+", metavar="COMMAND", help="after --, with its arguments")


def add_to_kubernetes(kubernetes: argparse.ArgumentParser) -> None:
    kubernetes.add_argument(
        "--image", required=True, type=values.matching(r"\w[\w./:@-]*", "an image")
    )
    kubernetes.add_argument("--workers", required=True, type=_COUNT, metavar="N")
    kubernetes.add_argument("--name", type=_NAME, default="pathways")
    _add_shared(kubernetes)
    key = values.matching(_LABEL_KEY, "a taint's key, such as nvidia.com/gpu")
    selector = values.pair(_LABEL_KEY, "=", f"({_LABEL_WORD})?", "like pool=h100")
    volume = values.pair(_DOMAIN, ":", "(/[^/:]+)+", "like my-claim:/data")
    variable = values.pair(r"[A-Za-z_]\w*", "=", ".*", "like NCCL_DEBUG=INFO")
    for name, parse, metavar, text in (
        ("resource", values.resource, "NAME=AMOUNT", "of each worker, such as nvidia.com/gpu=8"),
        ("head-resource", values.resource, "NAME=AMOUNT", "of the head, and of the program"),
        ("node-selector", selector, "LABEL=VALUE", "that the workers' nodes must have"),
        ("tolerate", key, "TAINT", "that the workers' nodes may have"),
        ("volume", volume, "CLAIM:PATH", "mount a PersistentVolumeClaim in every pod"),
        ("env", variable, "NAME=VALUE", "a variable for every pod"),
    ):
        kubernetes.add_argument(
            f"--{name}",
            action="append",
            type=parse,
            default=[],
            metavar=metavar,
            help=f"{text}; can be repeated",
        )
    kubernetes.add_argument(
        "--user",
        type=values.whole_number(0, 2**31 - 1),
        default=1000,
        metavar="UID",
        help="that the pods run as; 0 leaves it to the image; default: %(default)s",
    )
    kubernetes.add_argument(
        "program", nargs="*", default=[], metavar="COMMAND", help="after --, a program to run on it"
    )


def _add_shared(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--slices", type=_COUNT, default=1, metavar="K", help="groups of workers that fail together"
    )
    for name, example in (("serve", "--allow-python"), ("worker", "--cache-dir /data/cache")):
        command.add_argument(
            f"--{name}-flags",
            action="extend",
            type=values.words,
            default=[],
            metavar="FLAGS",
            help=f"for `pathways {name}`, as in --{name}-flags='{example}'",
        )


def check_passed_on(flags: argparse.Namespace) -> argparse.Namespace:
    """Finds a bad flag here, rather than on each node. Gives the head's flags."""
    serve, worker = _Parser("--serve-flags"), _Parser("--worker-flags")
    serve_flags.add_to_serve(serve)
    serve_flags.add_to_worker(worker)
    worker.check(["--head", ""], flags.worker_flags, _NOT_FOR_WORKERS)
    return serve.check([], flags.serve_flags, _NOT_FOR_THE_HEAD)


class _Parser(argparse.ArgumentParser):
    def __init__(self, name: str) -> None:
        super().__init__(name, add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"In {self.prog}: {message}.")

    def check(
        self, required: Sequence[str], given: Sequence[str], refused: dict[str, str]
    ) -> argparse.Namespace:
        names = {word.partition("=")[0] for word in given}
        for name, reason in refused.items():
            if (flag := f"--{name.replace('_', '-')}") in names:
                raise SetupError(f"{self.prog} cannot have {flag}: {reason}.")
        return self.parse_args([*required, *given])
