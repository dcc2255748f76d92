"""A heartbeat to the server, which shows its slow work and notices when it is gone.

jaxlib's client has no keepalive and no deadlines, so by itself it would wait for ever.
"""

import atexit
import contextlib
import json
import os
import sys
from collections.abc import Mapping, Sequence

from pathways_plugin.client.servers import Server
from pathways_plugin.common import config, sizes, threads
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.logs import logger
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc import client as rpc

_TICK_SECONDS = 1.0
_FIRST_REPORT_SECONDS, _REPORT_EVERY_SECONDS = 3.0, 5.0
_EXIT_SECONDS = 2.0
_SESSION_IS_OVER = (Code.UNAVAILABLE.name, Code.UNAUTHENTICATED.name)
_VERBS = {"compile": "compiling", "upload": "uploading", "download": "downloading"}


def start(server: Server) -> None:
    on_terminal, is_embedded = os.isatty(2), server.embedded_cache is not None
    if on_terminal or not is_embedded:  # An embedded server cannot die without closing its socket.
        timeout = float("inf") if is_embedded else config.link_timeout()
        monitor = _Monitor(server, timeout, on_terminal)
        thread = threads.start("pathways-monitor", monitor.run, on_failure=server.sockets.cut)
        atexit.register(_wait_for_the_reason, thread)


def _wait_for_the_reason(monitor: threads.Thread) -> None:
    """If the program is dying because its session ended, gives the monitor time to log why."""
    if str(getattr(sys, "last_value", "")).startswith(_SESSION_IS_OVER):
        monitor.join(_EXIT_SECONDS)


class _Monitor:
    def __init__(self, server: Server, timeout: float, shows_progress: bool) -> None:
        self._server, self._sockets = server.endpoint, server.sockets
        self._timeout, self._shows_progress = timeout, shows_progress
        session = {extensions.SESSION_HEADER: str(server.session_id)}
        self._stream = rpc.Stream(server.endpoint, extensions.WATCH_METHOD, session)
        self._reported: dict[str, float] = {}  # For each kind of work, its age when last shown.

    def run(self) -> None:
        with contextlib.closing(self._stream):
            try:
                while (answer := self._ask()) is not None:
                    if self._shows_progress:
                        self._show(json.loads(answer))
                    self._listen()  # Sleeps for a tick, but notices the session's end.
                logger.error(
                    "the server at %s has not answered for %g s (%s), so this session is over",
                    *(self._server, self._timeout, config.LINK_TIMEOUT),
                )
            except StatusError as error:
                if error.code == Code.ABORTED and error.message != extensions.ENDED_BY_CLIENT:
                    logger.error("%s", error.message)  # jaxlib 0.10 may not pass it on.
                if error.code != Code.UNAVAILABLE:  # The server is alive, and tells jaxlib itself.
                    return
            self._sockets.cut()

    def _ask(self) -> bytes | None:
        """None after the timeout, which is counted in ticks so that Ctrl-Z does not use it up."""
        self._stream.send(b"")
        ticks = 0
        while (answer := self._listen()) is None and (ticks := ticks + 1) < self._timeout:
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
        """Logs whole lines and no progress bar, which the program's own output would garble."""
        self._reported = {
            k: at for k, at in self._reported.items() if at <= progress.get(k, [0])[0]
        }
        for kind, (seconds, done, total) in progress.items():
            last = self._reported.get(kind)
            if seconds >= (_FIRST_REPORT_SECONDS if last is None else last + _REPORT_EVERY_SECONDS):
                self._reported[kind] = seconds
                amount = f": {sizes.show(done)} of {sizes.show(total)}" if total else ""
                logger.info("%s for %d s%s", _VERBS.get(kind, kind), seconds, amount)
