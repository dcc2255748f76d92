"""gRPC's health service. A server that is draining, or still forming, is not serving."""

from typing import Any

from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.protocol import messages
from pathways_plugin.rpc.connection import Call
from pathways_plugin.rpc.unary import Unary
from pathways_plugin.server.session import Host

CHECK, WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"

_SERVICES = ("", messages.SESSION.split("/")[1])
_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3


def _state(host: Host, service: str) -> bytes:
    known = _NOT_SERVING if host.is_draining or host.is_starting else _SERVING
    status = known if service in _SERVICES else _SERVICE_UNKNOWN
    return bytes(messages.HealthResponse(status=status).SerializeToString())


def check(host: Host, call: Call, request: Any) -> None:
    if request.service not in _SERVICES:
        raise StatusError(Code.NOT_FOUND, "There is no such service.")
    call.reply(_state(host, request.service))


class Watch(Unary):
    def __init__(self, host: Host, call: Call) -> None:
        super().__init__(messages.HealthRequest, self._begin, host, call)
        self._host, self._call, self._service = host, call, ""

    def _begin(self, host: Host, call: Call, request: Any) -> None:
        self._service = request.service
        host.on_health.add(self._tell)
        self._tell()

    def _tell(self) -> None:
        self._call.send(_state(self._host, self._service))

    def on_close(self) -> None:
        self._host.on_health.discard(self._tell)
