"""A heartbeat to the server, which shows its slow work and notices when it is gone.

jaxlib's client has no keepalive and no deadlines, so by itself it would wait for ever.
"""

import contextlib
import json
import math
import os
import threading
from collections.abc import Mapping, Sequence

from pathways_plugin.client.servers import ConnectedServer
from pathways_plugin.common import config, sizes, threads
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.logs import logger
from pathways_plugin.link import endings
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc import client as rpc

_TICK_SECONDS = 1.0
_FIRST_REPORT_SECONDS, _REPORT_EVERY_SECONDS = 3.0, 5.0
_REASON_SECONDS = 1.5
_VERBS = {"compile": "compiling", "upload": "uploading", "download": "downloading"}


_latest: "_Monitor | None" = None


def start(server: ConnectedServer) -> None:
    global _latest
    on_terminal, is_embedded = os.isatty(2), server.is_embedded
    _latest = None
    if on_terminal or not is_embedded:  # An embedded server cannot die without closing its socket.
        timeout = config.link_timeout() or config.TIMEOUT_WITHOUT_RESUMING
        # A link has a heartbeat of its own.
        _latest = _Monitor(server, math.inf if is_embedded or server.endpoint.has_link else timeout)
        threads.start("pathways-monitor", _latest.run, on_terminal, on_failure=server.sockets.cut)


def wait_for_ending() -> str:
    """Why the session is over, for an error that suggests that it is. Empty if it is not."""
    monitor = _latest
    return monitor.ending if monitor and monitor.has_ended.wait(_REASON_SECONDS) else ""


class _Monitor:
    def __init__(self, server: ConnectedServer, timeout: float) -> None:
        self._server, self._timeout = server, timeout
        session = {extensions.SESSION_HEADER: str(server.session_id)}
        self._stream = rpc.Stream(server.endpoint, extensions.WATCH_METHOD, session)
        self._reported: dict[str, float] = {}  # For each kind of work, its age when last shown.
        self._note = ""  # Its place in the queue, after it has given way.
        self.ending, self.has_ended = "", threading.Event()

    def run(self, shows_progress: bool) -> None:
        server, is_gone = self._server, True
        with contextlib.closing(self._stream):
            try:
                while (answer := self._ask()) is not None:
                    progress = json.loads(answer)
                    note = progress.pop(extensions.WAITING_KEY)
                    if note and note != self._note:
                        logger.warning("%s", note)
                    self._note = note
                    if shows_progress:
                        self._show(progress)
                    self._listen()  # Sleeps for a tick, but notices the session's end.
                self.ending = (
                    f"The server at {server.endpoint} has not answered for {self._timeout:g} s "
                    f"({config.LINK_TIMEOUT}), so this session is over."
                )
            except StatusError as error:
                self.ending = self._explain(error)
                is_gone = error.code == Code.UNAVAILABLE  # If not, it tells jaxlib itself.
        # At exit, a server that has gone is no news.
        if self.ending and threading.main_thread().is_alive():
            logger.error("%s", self.ending)
        self.has_ended.set()
        if is_gone:
            server.sockets.cut()
        if self.ending and server.endpoint.has_link:
            server.endpoint.close()  # Or the link would try to resume when the server stops.

    def _explain(self, error: StatusError) -> str:
        """Empty if this program has ended the session itself."""
        server = self._server
        if server.is_closed:
            return ""
        if error.code == Code.ABORTED and error.message != extensions.ENDED_BY_CLIENT:
            return error.message
        if server.endpoint.is_behind_proxy:  # jaxlib ends the session at a refused upload.
            return (
                f"The connection to {server.endpoint} was cut, so this session is over. The likely "
                "cause is the HTTP/2 proxy before the server."
            )
        if error.code != Code.UNAVAILABLE:
            return ""
        return endings.read(server.endpoint) or (
            f"The connection to the server at {server.endpoint} has closed, so this session is "
            "over. The server may have crashed or been killed."
        )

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
        if reason := endings.read(self._server.endpoint):
            raise StatusError(Code.UNAVAILABLE, reason)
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
