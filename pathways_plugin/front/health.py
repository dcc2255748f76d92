"""gRPC's health service. A server that is draining, or still forming, is not serving."""

from typing import Any

from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.protocol import messages
from pathways_plugin.rpc.connection import Call
from pathways_plugin.rpc.handlers import Unary
from pathways_plugin.server.session import Server

CHECK, WATCH = messages.HEALTH_CHECK, "/grpc.health.v1.Health/Watch"

_SERVICES = ("", messages.SESSION.split("/")[1])


def _state(server: Server, service: str) -> bytes:
    known = messages.NOT_SERVING if server.is_draining or server.is_starting else messages.SERVING
    status = known if service in _SERVICES else messages.SERVICE_UNKNOWN
    return bytes(messages.HealthResponse(status=status).SerializeToString())


def check(server: Server, call: Call, request: Any) -> None:
    if request.service not in _SERVICES:
        raise StatusError(Code.NOT_FOUND, "There is no such service.")
    call.reply(_state(server, request.service))


class Watch(Unary):
    def __init__(self, server: Server, call: Call) -> None:
        super().__init__(self._begin)
        self._server, self._call, self._service = server, call, ""

    def _begin(self, request: bytes) -> None:
        self._service = messages.HealthRequest.FromString(request).service
        self._server.on_health.add(self._tell)
        self._tell()

    def _tell(self) -> None:
        self._call.send(_state(self._server, self._service))

    def on_close(self) -> None:
        self._server.on_health.discard(self._tell)
