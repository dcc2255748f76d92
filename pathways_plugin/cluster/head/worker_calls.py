"""The two calls by which a worker reaches its head. See cluster/frames.py."""

import functools
import itertools
import json
import queue
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from pathways_plugin.cluster import frames as cluster
from pathways_plugin.cluster.frames import Bytes
from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import Call, Handler
from pathways_plugin.server.session import Host
from pathways_plugin.server.session_call import UPLOAD_WINDOW_BYTES

if TYPE_CHECKING:
    from pathways_plugin.cluster.head.cluster import Cluster

_MAX_JOIN_BYTES = 2**22


class JoinCall(Handler):
    def __init__(self, host: Host, call: Call) -> None:
        self._roster, self._call = cast("Cluster", host.machine).roster, call
        self._reader = framing.MessageReader(self._take, _MAX_JOIN_BYTES)

    def send(self, message: Mapping[str, Any]) -> None:
        self._call.send(json.dumps(message).encode())

    def hang_up(self, reason: str) -> None:
        self._call.abort(StatusError(Code.UNAVAILABLE, reason))

    def on_data(self, data: bytes) -> None:
        self._reader.feed(data)

    def on_end(self) -> None:
        self._call.finish()

    def on_close(self) -> None:
        self._roster.leave(self, "its connection closed")

    def _take(self, data: bytes) -> None:
        try:
            message = json.loads(data)
        except ValueError:
            raise invalid("A worker's message is not JSON.") from None
        self._roster.hear(self, message)


class WorkCall(Handler):
    def __init__(self, host: Host, call: Call) -> None:
        self._cluster, self._call = cast("Cluster", host.machine), call
        self._outbox: queue.SimpleQueue[Sequence[Bytes] | None] = queue.SimpleQueue()
        ticket = call.header(cluster.TICKET_HEADER).decode(errors="replace")
        self._rank, self._job = self._cluster.roster.attach(ticket, self)
        frames = cluster.FrameReader(
            functools.partial(self._cluster.receive, self._rank, self._job)
        )
        self._reader = framing.ChunkReader(frames.feed)
        call.connection.widen(call, UPLOAD_WINDOW_BYTES)
        threading.Thread(target=self._write, name="worker", daemon=True).start()

    def send(self, parts: Sequence[Bytes]) -> None:
        if not self._call.finished:
            self._outbox.put(parts)

    def hang_up(self) -> None:
        self._call.abort(StatusError(Code.UNAVAILABLE, "The head has given this worker up."))

    def on_data(self, data: bytes) -> None:
        self._reader.feed(data)

    def on_end(self) -> None:
        self._call.finish()

    def on_close(self) -> None:
        self._outbox.put(None)
        self._cluster.roster.detach(self._rank, self._job, self)

    def _write(self) -> None:
        """On a thread of its own, so that a slow worker holds up no other."""
        while self._write_batch():
            pass

    def _write_batch(self) -> bool:
        frames = [self._outbox.get(), *(self._outbox.get() for _ in range(self._outbox.qsize()))]
        parts: Iterable[Bytes] = itertools.chain.from_iterable(filter(None, frames))
        self._call.send_framed((framing.chunk_prefix(len(c)), c) for c in cluster.chunks(parts))
        return None not in frames
