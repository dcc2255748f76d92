"""The program's end of a link: a child process that serves a Unix socket, and dials the server.

A thread would not do, as jaxlib's client can wait for the server while it holds the GIL. The
argument is JSON, from routes.py.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import pathlib
import secrets
import signal
import socket
import threading
import time

from pathways_plugin.common import address, config, threads
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.logs import logger
from pathways_plugin.common.parent_watch import ParentWatch
from pathways_plugin.link import endings, goodbye, routes, session_relay
from pathways_plugin.link.channel import Channel
from pathways_plugin.link.dialing import LoginRefused, Route, TcpRoute
from pathways_plugin.link.multiplexer import Multiplexer
from pathways_plugin.link.transport import Transport
from pathways_plugin.link.wire_format import Intent, Kind, LinkReply, LinkRequest, ProtocolError

# The time for each try to reach the server. Most are short, to resume soon after the network does.
_DIAL_SECONDS = 3, 3, 3, 20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
_PAUSE_AFTER_REFUSED_LOGIN = 30.0  # Hosts ban an address that keeps failing to log in.
# A server that closed its connection, and whose port then stays closed for this long, has stopped.
_REFUSED_SECONDS = 10.0
_DOUBLE_CTRL_C_SECONDS = 3.0
_GOODBYE_SECONDS = 2.0
_NOTICE_SECONDS = 2.0  # For the program to find the reason for the end, before its sockets close.


class NearEnd(Multiplexer):
    def __init__(
        self, parent: ParentWatch, name: str, route: Route, request: LinkRequest, first: LinkReply
    ) -> None:
        self._parent, self._name, self._route = parent, name, route
        self._request = dataclasses.replace(request, instance=first.instance)
        self._preface = bytes.fromhex(first.preface)
        self._attempts, self._channel_numbers = itertools.count(1), itertools.count(1)
        self._listener: socket.socket | None = None
        self._last_ctrl_c = 0.0
        self._problem = ""  # Why the last attempt to resume failed.
        self._is_leaving, self._is_over = False, threading.Event()
        self._goodbye = goodbye.InCaseOfDeath(route, self._request, parent.folder)
        super().__init__(first.timeout)

    def listen(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self._parent.socket_path)
        listener.listen(socket.SOMAXCONN)
        self.call(self._serve, listener)

    def leave(self) -> None:
        """The program has ended. If the server does not confirm that, goodbye.py tells it."""
        self._is_leaving = True
        self.call(self.send, Kind.END)
        if self.transport:
            self._is_over.wait(_GOODBYE_SECONDS)

    def on_ctrl_c(self) -> None:
        """The way out of those of jaxlib's waits that a signal does not end."""
        before, self._last_ctrl_c = self._last_ctrl_c, time.monotonic()
        if not self.transport and self._last_ctrl_c - before < _DOUBLE_CTRL_C_SECONDS:
            self.call(self.end, endings.GIVEN_UP)

    def on_down(self, problem: str, was_closed: bool) -> None:
        if self._is_leaving:
            self._is_over.set()
            return
        logger.warning(
            "the link to %s is down (%s). Waiting for up to %s; Ctrl-C twice ends the session.",
            *(self._name, problem, endings.duration(self.timeout)),
        )
        threads.start(
            "link-dialer", self._redial, was_closed, on_failure=lambda: self._parent.stop(1)
        )

    def on_tick(self) -> None:
        # The timeout is checked here and not in `_redial`, which may be waiting for a login.
        if not self.transport and time.time() - self.last_heard > self.timeout:
            self.end(endings.timed_out(self.timeout, self._problem))

    def on_end(self, reason: str) -> None:
        if reason != endings.GIVEN_UP:
            self._goodbye.cancel()
        if reason:
            with contextlib.suppress(OSError):
                endings.write(pathlib.Path(self._parent.folder), reason)
        self._is_over.set()
        if self._listener:
            self._listener.close()
        time.sleep(_NOTICE_SECONDS * bool(reason))

    def _serve(self, listener: socket.socket) -> None:
        if self._listener:  # A cleaner of temporary files has removed it.
            self.loop.remove_reader(self._listener)
            self._listener.close()
        self._listener = listener
        self.loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        sock, number = listener.accept()[0], next(self._channel_numbers)
        with contextlib.suppress(FileNotFoundError):
            os.remove(self._parent.socket_path + routes.SESSION_IS_NEXT)
            session_relay.start(sock, self._parent.socket_path)
            return
        # gRPC gives a new connection 20 s to hear from its server, and the link may be down for
        # longer. So it gets the server's first bytes from here, which also saves a round trip.
        with contextlib.suppress(OSError):
            sock.sendall(self._preface)
        Channel(self, number, sock, skip=len(self._preface))
        self.send(Kind.OPEN, number)

    def _redial(self, may_have_stopped: bool) -> None:
        """After a silence this may be another network, where a closed port proves nothing."""
        pause, since, self._problem = _FIRST_PAUSE_SECONDS, time.time(), ""
        for seconds in itertools.cycle(_DIAL_SECONDS):
            if self.has_ended or self._is_leaving:
                return
            request = dataclasses.replace(
                self._request,
                intent=Intent.RESUME.value,
                attempt=next(self._attempts),
                received=self.received,
            )
            try:
                self.call(self._resume, *self._route.dial(request, seconds))
                return
            except (OSError, ProtocolError, SetupError) as error:
                may_have_stopped &= isinstance(error, ConnectionError)  # A dying server resets.
                is_closed = may_have_stopped and self._route.means_server_has_stopped(error)
                if is_closed and time.time() - since > _REFUSED_SECONDS:
                    self.call(self.end, endings.STOPPED)
                    return
                is_refused_login = isinstance(error, LoginRefused)
                if is_refused_login and self._problem != str(error):
                    logger.warning("cannot log in to %s again: %s", self._name, error)
                self._problem = str(error)
                time.sleep(_PAUSE_AFTER_REFUSED_LOGIN if is_refused_login else pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _resume(self, transport: Transport, reply: LinkReply) -> None:
        if reply.refusal:
            transport.close()
            self.end(reply.refusal)
        else:
            down_for = endings.duration(time.time() - self.last_heard)
            logger.warning("the link to %s is back, after %s.", self._name, down_for)
            self.attach(transport, reply.received)


def _start(parent: ParentWatch) -> None:
    signal.signal(signal.SIGTSTP, signal.SIG_IGN)  # The link stays up through Ctrl-Z.
    plan = json.loads(parent.arguments[0])
    timeout = float(config.link_timeout() or config.TIMEOUT_TO_RESUME)
    request = LinkRequest(Intent.OPEN.value, config.token(), secrets.token_hex(16), timeout)
    on_stop = contextlib.ExitStack()
    parent.before_stopping = on_stop.close
    route: Route
    if isinstance(target := address.parse_target(plan["name"], ""), address.SshTarget):
        from pathways_plugin.link import ssh

        route = ssh.SshRoute(target, plan["cpu_devices"], parent.stderr)
        on_stop.callback(route.close)
        transport, reply = route.start(request)
    else:
        route = TcpRoute(**plan["tcp"])
        try:
            transport, reply = route.dial(request, config.connection_timeout())
        except (OSError, ProtocolError) as error:
            raise SetupError(f"The connection failed: {error}") from None
    if reply.refusal:
        raise SetupError(f"The server refused this client: {reply.refusal}")
    link = NearEnd(parent, plan["name"], route, request, reply)
    link.call(link.attach, transport, 0)
    link.listen()
    parent.listen_again = link.listen
    on_stop.callback(link.leave)
    signal.signal(signal.SIGINT, lambda *_: link.on_ctrl_c())


if __name__ == "__main__":
    ParentWatch().run(_start)
