"""The two gRPC methods that a worker calls on its head. See cluster/wire_format.py."""

from collections.abc import Callable

from pathways_plugin.cluster import wire_format
from pathways_plugin.cluster.head.cluster import Cluster
from pathways_plugin.cluster.head.hosts import Hosts
from pathways_plugin.cluster.head.worker_calls import WorkCall
from pathways_plugin.cluster.membership_pb2 import FromSupervisor, ToSupervisor
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import Call, Router
from pathways_plugin.rpc.handlers import Streaming

_MAX_JOIN_BYTES = 2**22


def table(hosts: Hosts, find: Callable[[int], Cluster]) -> dict[str, Router]:
    """`find` gives the cluster of the allotment with that number."""

    def work(call: Call) -> WorkCall:
        return WorkCall(find(int(call.header(wire_format.ALLOTMENT_HEADER))), call)

    return {wire_format.JOIN_METHOD: lambda call: _Join(hosts, call), wire_format.WORK_METHOD: work}


class _Join(Streaming):
    def __init__(self, hosts: Hosts, call: Call) -> None:
        def take(data: bytes) -> None:
            hosts.receive(self, FromSupervisor.FromString(data))

        super().__init__(call, framing.MessageReader(take, _MAX_JOIN_BYTES))
        self.cleanup.callback(hosts.leave, self, "its connection closed")
        if hosts.settings.workers > 1:
            call.connection.share_reader()

    def send(self, message: ToSupervisor) -> None:
        self._call.send(message.SerializeToString())

    def hang_up(self, reason: str) -> None:
        self._call.abort(StatusError(Code.UNAVAILABLE, reason))
