"""Why a link has ended, as sentences for the user.

The near end leaves the reason in a file beside its socket, where client/monitor.py finds it.
"""

import os
import pathlib

from pathways_plugin.common import config
from pathways_plugin.common.address import Endpoint, UnixAddress

_FILE = "ending"

RESTARTED = "The server was restarted, so this session and its arrays are gone."
STOPPED = (
    "The server has stopped, so this session and its arrays are gone. It crashed or was killed, or "
    "its machine was restarted."
)
UNKNOWN = "The server no longer has this session."
GIVEN_UP = "This session was given up with Ctrl-C while its link was down."


def timed_out(seconds: float, problem: str = "") -> str:
    return (
        f"This session timed out: its link was down for {duration(seconds)}"
        + f" ({problem})" * bool(problem)
        + f". To wait longer, raise {config.LINK_TIMEOUT} and the server's --link-timeout."
    )


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{round(seconds / 3600, 1):g} h"


def write(folder: pathlib.Path, reason: str) -> None:
    (draft := folder / f"{_FILE}.new").write_text(reason, errors="replace")
    draft.rename(folder / _FILE)


def read(server: Endpoint) -> str:
    """Why the link has ended. Empty while it lasts, or if there is none."""
    if server.has_link and isinstance(server.address, UnixAddress):
        try:
            return pathlib.Path(os.path.dirname(server.address.path), _FILE).read_text()
        except OSError:
            pass
    return ""
