"""`pathways cp`"""

import argparse
import contextlib
import os

import tqdm

from pathways_plugin.cli import targets
from pathways_plugin.common import config, sizes
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.user_folders import SCHEME
from pathways_plugin.files import client, copying

_NAMES_SHOWN = 5


class _Bar(copying.Progress):
    def __init__(self) -> None:
        self.files = self._size = self.sent = self.skipped = 0
        self._bar = tqdm.tqdm(
            unit="B", unit_scale=True, unit_divisor=1024, disable=None, leave=False
        )

    def begin(self, files: int, size: int) -> None:
        self.files, self._size = files, size
        self._bar.reset(size)

    def advance(self, size: int, was_there: bool) -> None:
        if was_there:  # Taken off the total, so as not to count in the rate.
            self.skipped += size
            self._bar.total = self._size - self.skipped
        else:
            self.sent += size
        self._bar.update(0 if was_there else size)

    def close(self) -> None:
        self._bar.close()


def run(arguments: argparse.Namespace) -> None:
    sources, destination = arguments.sources, arguments.destination
    for source in sources:
        if source.startswith(SCHEME) == destination.startswith(SCHEME) or "" in (
            source,
            destination,
        ):
            raise SetupError(
                f"One side has to be a {SCHEME} path, and the other a path on this machine, as in "
                f"`pathways cp data {SCHEME}data`. They are {source!r} and {destination!r}."
            )
    if not (target := os.environ.get(config.TARGET)):
        raise SetupError(f"Set {config.TARGET} to the server, as in ssh://gpubox.")
    if len(sources) > 1:
        destination = os.path.join(destination, "")
    try:
        for source in sources * destination.startswith(SCHEME):
            os.stat(source)  # A typo need not wait for a login.
        with targets.reach(target, resumes=True) as server:
            changed = [name for source in sources for name in _copy(server, source, destination)]
    except OSError as error:
        name = f": {error.filename}" if error.filename else ""
        raise SetupError(f"{error.strerror or error} (on this machine){name}") from None
    if changed:
        names = ", ".join(changed[:_NAMES_SHOWN]) + " and more" * (len(changed) > _NAMES_SHOWN)
        raise SetupError(f"Files changed or went as they were copied: {names}. Copy them again.")


def _copy(server: Endpoint, source: str, destination: str) -> list[str]:
    with contextlib.closing(_Bar()) as bar:
        if destination.startswith(SCHEME):
            described = copying.describe_source(source)
            with client.operation(server, "upload", path=destination, **described) as call:
                place = f"{call.receive()[0]['destination']} on {server}"
                changed = copying.send(call, os.path.realpath(source), progress=bar)
        else:
            with client.operation(server, "download", path=source) as call:
                place = copying.destination_for(destination, **call.receive()[0])
                changed = copying.receive(call, place, progress=bar)
    print(
        f"Copied {bar.files} file{'s' * (bar.files != 1)} to {place}: {sizes.show(bar.sent)} sent, "
        f"and {sizes.show(bar.skipped)} there already."
    )
    return changed
