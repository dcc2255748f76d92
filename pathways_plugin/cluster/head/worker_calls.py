"""The head's end of a device process's Work call. See cluster/wire_format.py."""

import functools
import itertools
import threading
from collections.abc import Sequence

from pathways_plugin.cluster import wire_format
from pathways_plugin.cluster.head.cluster import Cluster
from pathways_plugin.cluster.wire_format import Bytes
from pathways_plugin.common import threads
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import BULK_WINDOW, Call
from pathways_plugin.rpc.handlers import Streaming


class WorkCall(Streaming):
    """From a device process."""

    def __init__(self, cluster: Cluster, call: Call) -> None:
        self._call, self._pool = call, cluster.writers.owned_by(self.hang_up)
        self._lock, self._frames = threading.Lock(), list[Sequence[Bytes]]()
        self._is_writing = False  # Whether a thread of the pool is working through `_frames`.
        process_key = call.header(wire_format.PROCESS_KEY_HEADER).decode(errors="replace")
        pid = call.header(wire_format.PID_HEADER, required=False)[:9]
        rank, job = cluster.jobs.attach(process_key, self, int(pid) if pid.isdigit() else 0)
        frames = wire_format.FrameReader(functools.partial(cluster.receive, rank, job))
        volunteer = threads.Volunteer()

        def feed(data: Bytes) -> None:
            with volunteer:
                frames.feed(data)
            if volunteer.taken:
                call.connection.after_batch(volunteer.run)

        super().__init__(call, framing.MessageReader(feed, wire_format.CHUNK_BYTES))
        self.cleanup.callback(cluster.jobs.detach, rank, job, self)
        call.connection.widen(call, BULK_WINDOW)
        if cluster.has_many_workers:
            call.connection.share_reader()

    def send(self, frame: Sequence[Bytes]) -> None:
        with self._lock:
            if not self._is_writing and sum(map(len, frame)) <= wire_format.CHUNK_BYTES:
                self._call.send(b"".join(frame))
            elif not self._call.finished:
                self._frames.append(frame)
                if not self._is_writing:  # On a thread, as HTTP/2's queue would hold a copy.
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
        self._call.send_framed((framing.prefix(len(chunk)), chunk) for chunk in chunks)
        return bool(frames)
