"""The server's end of links. It lets them in, keeps them while they are down, and gives the server
an ordinary connection for each channel."""

import contextlib
import secrets
import socket
import threading
import time
import weakref

from absl import logging

from pathways_plugin.common import config, threads
from pathways_plugin.common.address import TcpAddress
from pathways_plugin.common.credentials import Caller
from pathways_plugin.common.errors import StatusError
from pathways_plugin.common.users import Users, log_refusal, revoked
from pathways_plugin.link import endings, wire_format
from pathways_plugin.link.channel import Channel
from pathways_plugin.link.multiplexer import Multiplexer
from pathways_plugin.link.transport import Transport
from pathways_plugin.link.wire_format import Intent, Kind, LinkReply, LinkRequest, ProtocolError
from pathways_plugin.rpc import connection, sockets
from pathways_plugin.rpc.listener import Listener

_REMEMBERED_ENDINGS = 4096
_NO_SESSION_SECONDS = 30.0  # How long a link that is down is kept if it has no session.
_MIN_SECRET_CHARACTERS = 32
_MARGIN_SECONDS = 2.0  # The near end knows why the link is down, so it should time out first.
_NOTICE_SECONDS = 2.0  # The time that a revoked user has to hear of it through the channels.


class Links:
    def __init__(
        self, listener: Listener, users: Users, timeout: float, instance: str = ""
    ) -> None:
        self.listener, self.users, self._timeout = listener, users, timeout
        self._instance = instance or secrets.token_hex(8)
        self._lock = threading.Lock()
        self._links: dict[str, FarEnd] = {}  # By secret, as is the next.
        self._endings: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._links)

    def take(self, candidate: connection.Connection, first: bytes) -> bool:
        """Takes over a new connection if its first bytes are a link's."""
        if first[:1] != wire_format.MAGIC[:1]:
            return False
        transport = Transport(candidate.socket)
        transport.unread = first
        with contextlib.suppress(OSError, ProtocolError):
            if not (reply := self._answer(transport, transport.read_greeting(LinkRequest))):
                return True
            transport.stream.sendall(reply.encode())
        transport.close()
        return True

    def forget(self, secret: str, reason: str) -> None:
        with self._lock:
            del self._links[secret]
            self._endings[secret] = reason
            if len(self._endings) > _REMEMBERED_ENDINGS:
                del self._endings[next(iter(self._endings))]

    def _answer(self, transport: Transport, request: LinkRequest) -> LinkReply | None:
        """None if a link has taken the connection, and will reply itself."""
        if request.intent == Intent.ASK:
            peer = transport.socket.getpeername()
            return LinkReply(peer=str(TcpAddress(*sockets.host_and_port(peer))) if peer else "")
        if request.intent != Intent.OPEN and request.instance != self._instance:
            # This comes before the token, which a restart may change.
            return LinkReply(refusal=endings.RESTARTED)
        link = self._links.get(request.secret)
        origin = sockets.describe_peer(transport.socket.getpeername())
        try:
            token = request.token.encode(errors="replace")
            caller = self.users.identify(token, link.caller if link else None)
        except StatusError as error:
            log_refusal(origin, error)
            # Whoever knows the secret of a link that has ended may know why, whatever the token.
            return LinkReply(refusal=self._endings.get(request.secret) or error.message)
        with self._lock:
            link = self._links.get(request.secret)
            if request.intent == Intent.OPEN:
                lowest, highest = config.LINK_TIMEOUTS
                is_good = len(request.secret) >= _MIN_SECRET_CHARACTERS and not link
                if not (is_good and lowest <= request.timeout <= highest):
                    raise ProtocolError("its secret or its timeout is unfit")
                link = FarEnd(self, request.secret, min(self._timeout, request.timeout), caller)
                self._links[request.secret] = link
        if not link:
            return LinkReply(refusal=self._endings.get(request.secret) or endings.UNKNOWN)
        if not caller.is_same_user(link.caller):
            logging.info("Refused to let %s from %s use another user's link.", caller, origin)
            return LinkReply(refusal="This link is another user's.")
        if request.intent == Intent.END:
            link.call(link.end, "")
            return LinkReply()
        link.call(link.resume, transport, origin, request, self._instance)
        return None


class FarEnd(Multiplexer):
    def __init__(self, links: Links, secret: str, timeout: float, caller: Caller) -> None:
        self._links, self._secret, self.caller = links, secret, caller
        self.peer = ""  # Where its latest connection came from.
        self._attempt = -1
        self._session = 0  # Its number, while it lasts.
        self._ending = ""
        self._output = threads.Lazy(self._open_output)
        super().__init__(timeout)
        self._stop_watching = links.users.watch(caller, self._on_revoked)

    @property
    def detached_seconds(self) -> float | None:
        return None if self.transport else time.time() - self.last_heard

    def session_began(self, number: int) -> None:
        self._session = number

    def session_ended(self, reason: str) -> None:
        self._session, self._ending = 0, reason
        self.call(self._end_if_down)

    def show(self, output: bytes) -> None:
        """On the program's standard error. It waits while the link is far behind."""
        with contextlib.suppress(OSError):
            if not self.has_ended:
                self._output.get().sendall(output)

    def _open_output(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        weakref.finalize(self, theirs.close)
        self.call(Channel, self, wire_format.OUTPUT_CHANNEL, ours)
        return theirs

    def _on_revoked(self) -> None:
        """Meanwhile its channels are of no use, as each call on them is checked by itself."""
        self.call(self.loop.call_later, _NOTICE_SECONDS, self.end, revoked(self.caller))

    def _end_if_down(self) -> None:
        """If it is up, the client hears of the ending through its channels."""
        if not self.transport:
            self.end(self._ending)

    def resume(self, transport: Transport, peer: str, request: LinkRequest, instance: str) -> None:
        if self._ending:  # The near end dials again, and is then told why.
            self.end(self._ending)
        if self._ending or request.attempt <= self._attempt:
            transport.close()
            return
        if self._session:
            logging.info("Session %d has resumed, from %s.", self._session, peer)
        self._attempt, self.peer = request.attempt, peer
        reply = LinkReply(
            timeout=float(self.timeout),
            instance=instance,
            preface=connection.preface().hex(),
            received=self.received,
        )
        self.attach(transport, request.received, reply.encode())

    def on_open(self, channel: int) -> None:
        if channel in self.channels:
            raise ProtocolError("it opened a channel twice")
        if len(self.channels) < wire_format.MAX_CHANNELS:
            with contextlib.suppress(OSError, RuntimeError):  # Out of descriptors or threads.
                ours, theirs = socket.socketpair()
                self._links.listener.adopt(theirs, self)
                Channel(self, channel, ours)
                return
        self.send(Kind.CLOSE, channel)

    def on_down(self, problem: str, was_closed: bool) -> None:
        if self._session:
            logging.info("Session %d is detached: %s.", self._session, problem)

    def on_tick(self) -> None:
        limit = self.timeout if self._session else min(self.timeout, _NO_SESSION_SECONDS)
        if (self.detached_seconds or 0) > limit + _MARGIN_SECONDS:
            if self._session:
                logging.info("Session %d has timed out.", self._session)
            self.end(self._ending or endings.timed_out(limit))

    def on_end(self, reason: str) -> None:
        self._stop_watching()
        self._links.forget(self._secret, reason)
