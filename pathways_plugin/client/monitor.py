"""Keeps asking the server what it is doing: to show slow work, and to notice that it is gone.

jaxlib's client has no keepalive and no deadlines, so by itself it would wait for ever.
"""

import atexit
import contextlib
import json
import os
import sys
import threading
from collections.abc import Mapping, Sequence

from pathways_plugin.client.servers import Server
from pathways_plugin.client.sockets import Connections
from pathways_plugin.common import config, sizes
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.logs import logger
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc import client as rpc

_TICK_SECONDS = 1.0
_FIRST_REPORT_SECONDS, _REPORT_EVERY_SECONDS = 3.0, 5.0
_LAST_WORD_SECONDS = 2.0
_SESSION_IS_OVER = (Code.UNAVAILABLE.name, Code.UNAUTHENTICATED.name)
_VERBS = {"compile": "compiling", "upload": "uploading", "download": "downloading"}


def start(server: Server, sockets: Connections, is_embedded: bool) -> None:
    on_terminal = os.isatty(2)
    if on_terminal or not is_embedded:  # An embedded server cannot go without closing its socket.
        patience = float("inf") if is_embedded else config.link_timeout()
        monitor = _Monitor(server, sockets, patience, on_terminal)
        thread = threading.Thread(target=monitor.run, name="pathways-monitor", daemon=True)
        thread.start()
        atexit.register(_wait_for_the_reason, thread)


def _wait_for_the_reason(monitor: threading.Thread) -> None:
    """A program that dies of its session's end can be gone before the monitor has said why."""
    if str(getattr(sys, "last_value", "")).startswith(_SESSION_IS_OVER):
        monitor.join(_LAST_WORD_SECONDS)


class _Monitor:
    def __init__(self, server: Server, sockets: Connections, patience: float, shows: bool) -> None:
        self._server, self._sockets = server.endpoint, sockets
        self._patience, self._shows = patience, shows
        session = {extensions.SESSION_HEADER: str(server.session_id)}
        self._stream = rpc.Stream(server.endpoint, extensions.WATCH_METHOD, session)
        self._reported: dict[str, float] = {}

    def run(self) -> None:
        with contextlib.closing(self._stream):
            try:
                while (answer := self._ask()) is not None:
                    if self._shows:
                        self._show(json.loads(answer))
                    self._listen()
                logger.error(
                    "the server at %s has not answered for %g s (%s), so this session is over",
                    *(self._server, self._patience, config.LINK_TIMEOUT),
                )
            except StatusError as error:
                if error.code == Code.ABORTED and error.message != extensions.ENDED_BY_CLIENT:
                    logger.error("%s", error.message)  # jaxlib 0.10 may not pass it on.
                if error.code != Code.UNAVAILABLE:  # The server is there, and tells jaxlib itself.
                    return
            self._sockets.cut()

    def _ask(self) -> bytes | None:
        """Counts ticks, so that time for which this process was suspended does not count."""
        self._stream.send(b"")
        ticks = 0
        while (answer := self._listen()) is None and (ticks := ticks + 1) < self._patience:
            pass
        return answer

    def _listen(self) -> bytes | None:
        try:
            return bytes(self._stream.receive(_TICK_SECONDS))
        except StatusError as error:
            if error.code != Code.DEADLINE_EXCEEDED:
                raise
        return None

    def _show(self, progress: Mapping[str, Sequence[int]]) -> None:
        """Whole lines, which the program's own output cannot garble."""
        self._reported = {
            k: at for k, at in self._reported.items() if at <= progress.get(k, [0])[0]
        }
        for kind, (seconds, done, total) in progress.items():
            last = self._reported.get(kind)
            if seconds >= (_FIRST_REPORT_SECONDS if last is None else last + _REPORT_EVERY_SECONDS):
                self._reported[kind] = seconds
                amount = f": {sizes.show(done)} of {sizes.show(total)}" if total else ""
                logger.info("%s for %d s%s", _VERBS.get(kind, kind), seconds, amount)
