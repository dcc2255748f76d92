"""The near end's part in protocol/early_replies.py. There is no I/O here."""

import itertools
from typing import Any

from pathways_plugin.common import layouts
from pathways_plugin.protocol import early_replies, messages
from pathways_plugin.protocol.early_replies import ANSWERED, OURS


class EarlyReplier:
    def __init__(self) -> None:
        self._by_digest: dict[bytes, Any] = {}
        # Replies that jaxlib has yet to ask for, by the program's handle.
        self._metadata: dict[int, Any] = {}
        self._first_executes: dict[int, Any] = {}
        self._row_major_dtypes = set[int]()
        self._handles = itertools.count(early_replies.FIRST_HANDLE)

    def learn(self, news: Any) -> None:
        """Takes in an `EarlyReplies` message."""
        self._row_major_dtypes.update(news.row_major_dtypes)
        for program in news.programs:
            if program.digest:
                self._by_digest[program.digest] = program
            if program.handle:
                self._expect(program.handle, program)

    def take(self, data: bytes) -> tuple[bytes | None, list[bytes]]:
        """For one of jaxlib's requests: the reply, if it is known, and what to send the server."""
        request, to_server = messages.Request.FromString(data), []
        op_id, kind, reply = request.request_metadata.op_id, request.WhichOneof("request"), None
        if kind == "loaded_executable_execute_request":
            reply = self._first_execute(request.loaded_executable_execute_request)
        elif kind == "loaded_executable_metadata_request":
            reply = self._metadata.pop(getattr(request, kind).loaded_executable_handle, None)
        elif kind == "get_default_layout_request":
            reply = self._default_layout(request.get_default_layout_request)
        elif kind == "loaded_executable_destruct_request":
            self._first_executes.pop(getattr(request, kind).loaded_executable_handle, None)
        elif request.compile_request.program.type_name == messages.XLA_PROGRAM:
            to_server.append(OURS + (digest := early_replies.digest(request.compile_request)))
            if program := self._by_digest.get(digest):
                reply = _copy(program.compile_response)
                reply.loaded_executable_handle = ANSWERED + op_id
                self._expect(reply.loaded_executable_handle, program)
        if reply is None:
            return None, [*to_server, data]
        request.request_metadata.op_id += ANSWERED
        response = messages.Response(
            response_metadata={"op_id": op_id, "seq_num": messages.UNCOUNTED},
            **{kind.removesuffix("request") + "response": reply},
        )
        return response.SerializeToString(), [*to_server, request.SerializeToString()]

    def _expect(self, handle: int, program: Any) -> None:
        self._metadata[handle] = program.metadata
        if program.HasField("first_execute"):
            self._first_executes[handle] = program.first_execute

    def _first_execute(self, request: Any) -> Any:
        """Names the results in the request too, as jaxlib does from the second execution on."""
        if (known := self._first_executes.pop(request.loaded_executable_handle, None)) is None:
            return None
        reply = _copy(known)
        for output in reply.outputs:
            output.array_handle = next(self._handles)
            request.result_array_handle.append(output.array_handle)
        if request.execute_options.fill_status:
            reply.status_handle = request.result_status_handle = next(self._handles)
        return reply

    def _default_layout(self, request: Any) -> Any:
        if messages.DType.FromString(request.dtype).kind not in self._row_major_dtypes:
            return None
        return {"serialized_pjrt_layout": layouts.row_major(len(request.dims)).encode()}


def _copy(message: Any) -> Any:
    return type(message).FromString(message.SerializeToString())
