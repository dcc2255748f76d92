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
from pathways_plugin.common.address import Address, Endpoint, UnixAddress
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.logs import logger
from pathways_plugin.common.parent_watch import ParentWatch
from pathways_plugin.link import endings, goodbye
from pathways_plugin.link.channel import READ_BYTES, Channel
from pathways_plugin.link.dialing import LoginRefused, Route, TcpRoute
from pathways_plugin.link.multiplexer import Multiplexer
from pathways_plugin.link.session_relay import SessionRelay
from pathways_plugin.link.transport import Transport
from pathways_plugin.link.wire_format import (
    OUTPUT_CHANNEL,
    Intent,
    Kind,
    LinkReply,
    LinkRequest,
    ProtocolError,
)

# The time for each try to reach the server. Most are short, to resume soon after the network does.
_DIAL_SECONDS = 3, 3, 3, 20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
_PAUSE_AFTER_REFUSED_LOGIN = 30.0  # Hosts ban an address that keeps failing to log in.
# A server that closed its connection, and whose port then stays closed for this long, has stopped.
_REFUSED_SECONDS = 10.0
_DOUBLE_CTRL_C_SECONDS = 3.0
_EXPLAIN_SECONDS = 10.0  # Once resuming has failed for this long, each new reason is shown.
_MAX_EXPLANATIONS = 8
_GOODBYE_SECONDS, _OUTPUT_SECONDS = 2.0, 0.2
_NOTICE_SECONDS = 2.0  # For the program to find the reason for the end, before its sockets close.


class NearEnd(Multiplexer):
    def __init__(
        self, parent: ParentWatch, name: str, route: Route, request: LinkRequest, first: LinkReply
    ) -> None:
        self._parent, self._name, self._route = parent, name, route
        self._request = dataclasses.replace(request, instance=first.instance)
        self._preface = bytes.fromhex(first.preface)
        self._attempts, self._channel_numbers = itertools.count(1), itertools.count(1)
        self._listeners: list[socket.socket] = []
        self._endpoint = Endpoint(UnixAddress(parent.socket_path), has_link=True)
        self._relay = SessionRelay(self._endpoint)
        self._last_ctrl_c = 0.0
        self._problem = ""  # Why the last attempt to resume failed.
        self._is_leaving, self._is_over = False, threading.Event()
        self._goodbye = goodbye.InCaseOfDeath(route, self._request, parent.folder)
        super().__init__(first.timeout)

    def show_output(self) -> threads.Thread:
        """Copies what the program's device processes print to its standard error."""
        ours, theirs = socket.socketpair()
        self.call(Channel, self, OUTPUT_CHANNEL, ours)

        def copy() -> None:
            with theirs, contextlib.suppress(OSError):
                while data := theirs.recv(READ_BYTES):
                    while data:
                        data = data[os.write(self._parent.stderr, data) :]

        return threads.start("output", copy, on_failure=threads.carry_on)

    def listen(self) -> None:
        for_jaxlib, for_us = map(_listen, (self._endpoint.for_jaxlib, self._endpoint.address))
        self.call(self._serve, for_jaxlib, for_us)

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
        for listener in self._listeners:
            listener.close()
        time.sleep(_NOTICE_SECONDS * bool(reason))

    def _serve(self, for_jaxlib: socket.socket, for_us: socket.socket) -> None:
        for old in self._listeners:  # A cleaner of temporary files has removed them.
            self.loop.remove_reader(old)
            old.close()
        self._listeners = [for_jaxlib, for_us]
        for listener in self._listeners:
            self.loop.add_reader(listener, self._accept, listener, listener is for_jaxlib)

    def _accept(self, listener: socket.socket, is_jaxlib: bool) -> None:
        sock, number = listener.accept()[0], next(self._channel_numbers)
        if is_jaxlib and self._relay.take(sock):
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
        shown = set[str]()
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
                is_refused_login, self._problem = isinstance(error, LoginRefused), str(error)
                is_due = is_refused_login or time.time() - since > _EXPLAIN_SECONDS
                if is_due and self._problem not in shown and len(shown) < _MAX_EXPLANATIONS:
                    shown.add(self._problem)
                    logger.warning("cannot reach %s again yet: %s", self._name, error)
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


def _listen(at: Address) -> socket.socket:
    assert isinstance(at, UnixAddress)
    with contextlib.suppress(FileNotFoundError):  # A cleaner may have left one of the two.
        os.unlink(at.path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(at.path)
    listener.listen(socket.SOMAXCONN)
    return listener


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

        route = ssh.SshRoute(target, parent.stderr)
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
    on_stop.callback(link.show_output().join, _OUTPUT_SECONDS)
    link.call(link.attach, transport, 0)
    link.listen()
    parent.listen_again = link.listen
    on_stop.callback(link.leave)
    signal.signal(signal.SIGINT, lambda *_: link.on_ctrl_c())


if __name__ == "__main__":
    ParentWatch().run(_start)
