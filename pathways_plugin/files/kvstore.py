"""Lets TensorStore, in the program's process, read and write `pathways://` paths.

Orbax uses it there for metadata, scalars and numpy arrays. TensorStore takes no driver from Python,
but has one that calls a gRPC service. That cannot send a token, so this process serves it on a
private socket, and passes each request on.
"""

import atexit
import os
import pathlib
import posixpath
import shutil
import time
from collections.abc import Callable, Iterator
from typing import Any

from pathways_plugin.common import socket_folder, threads
from pathways_plugin.common.address import UnixAddress
from pathways_plugin.common.errors import Code, StatusError, not_as_slice_loss
from pathways_plugin.files import client
from pathways_plugin.protocol import messages
from pathways_plugin.rpc.connection import Call, Handler
from pathways_plugin.rpc.exchange import MAX_MESSAGE_BYTES, in_pieces
from pathways_plugin.rpc.handlers import Threaded
from pathways_plugin.rpc.listener import Listener

_KINDS = messages.classes_in(pathlib.Path(__file__).with_suffix(".binpb"))
_Reply = _KINDS["Reply"]
_UNMET, _MISSING, _VALUE = range(3)
_DEADLINE = "1000h"  # The default is a minute, and it is the link that decides when to give up.


def spec(path: str) -> dict[str, Any]:
    return {
        "driver": "tsgrpc_kvstore",
        "address": _address.get(),
        "timeout": _DEADLINE,
        "path": path,
    }


def _read(call: Threaded) -> Iterator[Any]:
    request, began = _KINDS["ReadRequest"].FromString(call.receive()), _now()
    start, stop = 0, None
    if request.HasField("byte_range"):
        start, stop = request.byte_range.start, request.byte_range.stop
    part = {"start": start, "stop": None if stop == -1 else stop}
    with client.for_program("read_value", os.fsdecode(request.key), **part) as answer:
        found, _ = answer.receive()
        generation = bytes.fromhex(found["generation"])
        stamp = {"generation": generation, "time": began}
        if generation == request.if_not_equal or request.if_equal not in (b"", generation):
            yield _Reply(stamp=stamp, state=_UNMET)
            return
        state, pieces = _VALUE if found["exists"] else _MISSING, answer.receive_pieces()
        yield _Reply(stamp=stamp, state=state, piece=next(pieces, b""))
        yield from (_Reply(piece=piece) for piece in pieces)


def _write(call: Threaded) -> Iterator[Any]:
    # All of it is taken first, so that a write which TensorStore cancels leaves no trace.
    requests = list(map(_KINDS["WriteRequest"].FromString, call.receive_all()))
    yield _change(requests[0].key, requests[0].if_equal, [request.piece for request in requests])


def _delete(call: Threaded) -> Iterator[Any]:
    request = _KINDS["DeleteRequest"].FromString(call.receive())
    if not request.HasField("range"):
        yield _change(request.key, request.if_equal, None)
        return
    for key in _keys_in(request.range):
        _change(key, b"", None)
    yield _Reply(stamp={"time": _now()})


def _list(call: Threaded) -> Iterator[Any]:
    request = _KINDS["ListRequest"].FromString(call.receive())
    for key in _keys_in(request.range):
        entry = {"key": key[request.strip_prefix_length :], "size": -1}
        yield _KINDS["ListReply"](entries=[entry])


def _change(key: bytes, if_equal: bytes, value: list[bytes] | None) -> Any:
    began, condition = _now(), {"if_equal": if_equal.hex(), "delete": value is None}
    with client.for_program("write_value", os.fsdecode(key), **condition) as answer:
        if value is not None:
            answer.send_pieces(piece for part in value for piece in in_pieces(part))
        generation = bytes.fromhex(answer.receive()[0]["generation"])
    return _Reply(stamp={"generation": generation, "time": began})


def _keys_in(keys: Any) -> list[bytes]:
    # The keys below a folder run from "folder/" to "folder0".
    stop = keys.stop[:-1] + b"/" if keys.stop.endswith(b"0") else keys.stop
    folder = posixpath.commonprefix([keys.start, stop]).rpartition(b"/")[0] + b"/"
    with client.for_program("list_keys", os.fsdecode(folder)) as answer:
        found = (folder + os.fsencode(name) for name in answer.receive()[0]["keys"])
    return [key for key in found if keys.start <= key < keys.stop]


def _now() -> dict[str, int]:
    """TensorStore compares a stamp's time with this machine's clock, not the server's."""
    seconds, nanos = divmod(time.time_ns(), 10**9)
    return {"seconds": seconds, "nanos": nanos}


_METHODS: dict[str, Callable[[Threaded], Iterator[Any]]] = {
    "Read": _read,
    "Write": _write,
    "Delete": _delete,
    "List": _list,
}


def _route(call: Call) -> Handler:
    call.connection.admit()
    method = _METHODS[posixpath.basename(call.method)]

    def serve(threaded: Threaded) -> None:
        try:
            for reply in method(threaded):
                threaded.send(reply.SerializeToString())
        except (OSError, RuntimeError) as error:
            is_denied = isinstance(error, PermissionError)
            code = Code.PERMISSION_DENIED if is_denied else Code.FAILED_PRECONDITION
            raise StatusError(code, not_as_slice_loss(str(error))) from None

    return Threaded(call, serve, MAX_MESSAGE_BYTES)


def _start() -> str:
    folder, owner = socket_folder.make("pathways-files-"), os.getpid()
    address = UnixAddress(os.path.join(folder, "socket"))

    def listen() -> None:
        (listener := Listener(address, keepalive_seconds=0)).listen()
        listener.start(_route)

    listen()
    stop_keeping = socket_folder.keep(address.path, listen)

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            stop_keeping()
            shutil.rmtree(folder, ignore_errors=True)

    return str(address)


_address = threads.Lazy(_start)
