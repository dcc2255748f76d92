"""The server's end of the Queue call, in which a client waits for devices."""

from pathways_plugin.allotments.claim import Request, Setup
from pathways_plugin.allotments.manager import Manager
from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.protocol import extensions, handshake, messages
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import Call
from pathways_plugin.rpc.handlers import Streaming
from pathways_plugin.server.activity import as_name
from pathways_plugin.server.session import Server

_MAX_REQUEST_BYTES = 2**16


class QueueCall(Streaming):
    def __init__(self, server: Server, call: Call) -> None:
        if not isinstance(server.allotments, Manager):
            raise StatusError(Code.UNIMPLEMENTED, "This server has no queue.")
        super().__init__(call, framing.MessageReader(self._take, _MAX_REQUEST_BYTES))
        self._server, self._manager, self._has_asked = server, server.allotments, False
        self._note = ""
        server.on_health.add(self._leave_if_draining)
        self.cleanup.callback(server.on_health.discard, self._leave_if_draining)

    def tell(self, note: str) -> None:
        if note != self._note:
            self._note = note
            self._call.send(messages.QueueUpdate(note=note).SerializeToString())

    def give(self, ticket: str) -> None:
        self._call.send(messages.QueueUpdate(ticket=ticket).SerializeToString())

    def refuse(self, error: StatusError) -> None:
        self._call.abort(error)

    def _take(self, data: bytes) -> None:
        if self._has_asked:
            raise invalid("This method takes a single message.")
        self._has_asked = True
        asked, caller = messages.QueueRequest.FromString(data), self._call.caller
        handshake.check_protocol(client=asked.protocol)
        self._server.check_room()
        self._manager.roots.admit_xla_flags(asked.xla_flags)
        user, program = caller.name or as_name(asked.user), as_name(asked.program)
        setup, link = Setup(asked.xla_flags), self._call.connection.link
        if self._server.own_socket:
            variables, count = dict(asked.variables), asked.cpu_devices
            setup = Setup(asked.xla_flags, variables, asked.jax_settings, count)
        runs = self._server.runs
        show = link.show if link else runs.output_of(asked.lineage) if runs else None
        request = Request(user, program, caller, asked.lineage[:], asked.devices, setup, show)
        request = self._manager.adapt(request)
        self._manager.enqueue(request, asked.offers_to_share, self)
        self.cleanup.callback(self._manager.withdraw, request)

    def _leave_if_draining(self) -> None:
        if self._server.is_draining:
            self.refuse(StatusError(Code.UNAVAILABLE, extensions.DRAINING))
