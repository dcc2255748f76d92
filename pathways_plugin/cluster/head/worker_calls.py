"""The head's end of the two gRPC calls that a worker makes. See cluster/wire_format.py."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence

from pathways_plugin.cluster import wire_format
from pathways_plugin.cluster.head.cluster import Cluster
from pathways_plugin.cluster.membership_pb2 import FromSupervisor, ToSupervisor
from pathways_plugin.cluster.wire_format import Bytes
from pathways_plugin.common import threads, versions
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.rpc import framing, sockets
from pathways_plugin.rpc.connection import BULK_WINDOW, Call, Handler, Router
from pathways_plugin.rpc.handlers import Streaming

_MAX_JOIN_BYTES = 2**22


def methods(find: Callable[[int], Cluster]) -> dict[str, Router]:
    """`find` gives the cluster of the allotment with that number."""

    def cluster_of(call: Call) -> Cluster:
        number = call.header(wire_format.ALLOTMENT_HEADER, required=False)
        return find(int(number) if number.isdigit() else 0)

    return {
        wire_format.JOIN_METHOD: lambda call: _JoinCall(cluster_of(call), call),
        wire_format.WORK_METHOD: lambda call: _WorkCall(cluster_of(call), call),
        wire_format.OLD_JOIN_METHOD: _refuse_old_worker,
    }


def _refuse_old_worker(call: Call) -> Handler:
    raise StatusError(
        Code.FAILED_PRECONDITION,
        f"This worker has an older pathways-plugin, but the head has {versions.with_python()}. "
        "Install the same.",
    )


class _JoinCall(Streaming):
    """From a supervisor."""

    def __init__(self, cluster: Cluster, call: Call) -> None:
        def take(data: bytes) -> None:
            cluster.membership.receive(self, FromSupervisor.FromString(data))

        super().__init__(call, framing.MessageReader(take, _MAX_JOIN_BYTES))
        self.cleanup.callback(cluster.membership.leave, self, "its connection closed")
        if cluster.has_many_workers:
            call.connection.share_reader()

    def send(self, message: ToSupervisor) -> None:
        self._call.send(message.SerializeToString())

    def hang_up(self, reason: str) -> None:
        self._call.abort(StatusError(Code.UNAVAILABLE, reason))


class _WorkCall(Streaming):
    """From a device process."""

    def __init__(self, cluster: Cluster, call: Call) -> None:
        self._call, self._pool = call, cluster.writers.owned_by(self.hang_up)
        self._lock, self._frames = threading.Lock(), list[Sequence[Bytes]]()
        self._is_writing = False  # Whether a thread of the pool is working through `_frames`.
        ticket = call.header(wire_format.TICKET_HEADER).decode(errors="replace")
        rank, job = cluster.membership.attach(ticket, self)
        frames = wire_format.FrameReader(functools.partial(cluster.receive, rank, job))
        volunteer = threads.Volunteer()

        def feed(data: Bytes) -> None:
            with volunteer:
                frames.feed(data)
            if volunteer.taken:
                call.connection.after_batch(volunteer.run)

        super().__init__(call, framing.ChunkReader(feed))
        self.cleanup.callback(cluster.membership.detach, rank, job, self)
        call.connection.widen(call, BULK_WINDOW)
        if cluster.has_many_workers:
            call.connection.share_reader()

    def send(self, frame: Sequence[Bytes]) -> None:
        is_small = sum(map(len, frame)) <= sockets.SMALL_WRITE_BYTES
        with self._lock:
            if is_small and not self._is_writing and self._call.connection.has_room():
                self._call.send(framing.as_chunk(b"".join(frame)))  # Quicker than waking a thread.
            elif not self._call.finished:
                self._frames.append(frame)
                if not self._is_writing:  # On a thread, so that a slow worker holds up no other.
                    self._is_writing = True
                    self._pool.submit(self._keep_writing)

    def hang_up(self) -> None:
        self._call.abort(StatusError(Code.UNAVAILABLE, "The head has given this worker up."))

    def _keep_writing(self) -> None:
        while self._write_batch():  # In a call of its own, so that sent frames are freed.
            pass

    def _write_batch(self) -> bool:
        with self._lock:
            frames, self._frames = self._frames, []
            self._is_writing = bool(frames)
        chunks = wire_format.chunks(itertools.chain.from_iterable(frames))
        self._call.send_framed((framing.chunk_prefix(len(chunk)), chunk) for chunk in chunks)
        return bool(frames)
