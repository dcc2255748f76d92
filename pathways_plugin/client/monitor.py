"""A heartbeat to the server, which shows its slow work and notices when it is gone.

jaxlib's client has no keepalive and no deadlines, so by itself it would wait for ever.
"""

import contextlib
import json
import math
import threading
import time
from collections.abc import Mapping
from typing import Any

from pathways_plugin.client import progress
from pathways_plugin.client.servers import ConnectedServer
from pathways_plugin.common import config, threads
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.logs import logger
from pathways_plugin.link import endings
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc import client as rpc

_TICK_SECONDS, _TICK_SECONDS_ON_A_TERMINAL = 1.0, 0.25
_FIRST_REPORT_SECONDS, _REPORT_EVERY_SECONDS = 3.0, 5.0
_REASON_SECONDS = 1.5
_LONGEST_GAP_SECONDS = 2 * _TICK_SECONDS  # Between two answers, while a link is up.

_latest: "_Monitor | None" = None


def start(server: ConnectedServer) -> None:
    global _latest
    bar, is_embedded = progress.start(), server.is_embedded
    _latest = None
    if bar or not is_embedded:  # An embedded server cannot die without closing its socket.
        timeout = config.link_timeout() or config.TIMEOUT_WITHOUT_RESUMING
        # A link has a heartbeat of its own.
        timeout = math.inf if is_embedded or server.endpoint.has_link else timeout
        _latest = _Monitor(server, timeout, bar)
        threads.start("pathways-monitor", _latest.run, on_failure=server.sockets.cut)


def wait_for_ending() -> str:
    """Why the session is over, for an error that suggests that it is. Empty if it is not."""
    monitor = _latest
    return monitor.ending if monitor and monitor.has_ended.wait(_REASON_SECONDS) else ""


def time_connected() -> float:
    """Like `time.time`, but it stands still while the link is down or this machine sleeps."""
    return _clock.now()


class _Clock:
    def __init__(self) -> None:
        self._state = 0.0, math.inf  # The seconds lost, and when it next stands still.

    def now(self) -> float:
        lost, stops_at = self._state
        return min(time.time(), stops_at) - lost

    def run_for(self, seconds: float) -> None:
        self._state = (now := time.time()) - self.now(), now + seconds


_clock = _Clock()


class _Monitor:
    def __init__(self, server: ConnectedServer, timeout: float, bar: progress.Bar | None) -> None:
        self._server, self._timeout, self._bar = server, timeout, bar
        self._tick = _TICK_SECONDS_ON_A_TERMINAL if bar else _TICK_SECONDS
        session = {extensions.SESSION_HEADER: str(server.session_id)}
        self._stream = rpc.Stream(server.endpoint, extensions.WATCH_METHOD, session)
        self._reported = 0.0  # The age of the compile under way, when it was last shown.
        self._note = ""  # Its place in the queue, after it has given way.
        self.ending, self.has_ended = "", threading.Event()

    def run(self) -> None:
        server, is_gone = self._server, True
        with contextlib.closing(self._stream):
            try:
                while (answer := self._ask()) is not None:
                    if server.endpoint.has_link:
                        _clock.run_for(_LONGEST_GAP_SECONDS)
                    news = json.loads(answer)
                    note = news[extensions.WAITING_KEY]
                    if note and note != self._note:
                        logger.warning("%s", note)
                    self._note = note
                    if self._bar:
                        self._show(self._bar, news)
                    self._listen()  # Sleeps for a tick, but notices the session's end.
                self.ending = (
                    f"The server at {server.endpoint} has not answered for {self._timeout:g} s "
                    f"({config.LINK_TIMEOUT}), so this session is over."
                )
            except StatusError as error:
                self.ending = self._explain(error)
                is_gone = error.code == Code.UNAVAILABLE  # If not, it tells jaxlib itself.
        _clock.run_for(math.inf)
        progress.stop(self._bar)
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
        ticks, patience = 0, self._timeout / self._tick
        while (answer := self._listen()) is None and (ticks := ticks + 1) < patience:
            pass
        return answer

    def _listen(self) -> bytes | None:
        if self._bar:
            self._bar.redraw()
        try:
            return bytes(self._stream.receive(self._tick))
        except StatusError as error:
            if error.code != Code.DEADLINE_EXCEEDED:
                raise
        if reason := endings.read(self._server.endpoint):
            raise StatusError(Code.UNAVAILABLE, reason)
        return None

    def _show(self, bar: progress.Bar, answer: Mapping[str, Any]) -> None:
        bar.note_uploaded(answer[extensions.UPLOADED_KEY], answer[extensions.UPLOADING_KEY] > 0)
        seconds = answer[extensions.COMPILING_KEY]
        if seconds < self._reported:  # That compile has ended.
            self._reported = 0.0
        due = self._reported + _REPORT_EVERY_SECONDS if self._reported else _FIRST_REPORT_SECONDS
        if seconds >= due:
            self._reported = seconds
            logger.info("compiling for %d s", seconds)
