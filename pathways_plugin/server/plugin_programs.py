"""Questions that our client layer asks as plugin programs.

They travel on the session's own stream, so the answer reflects every earlier request.
"""

import functools
import json

from pathways_plugin.errors import Code, StatusError
from pathways_plugin.server import read_streams
from pathways_plugin.server.session import Answer, Session
from pathways_plugin.wire import extensions

TYPE_NAME = "xla::ifrt::PluginProgram"
_PREFIX = b"__serialized_plugin_program "
_QUOTED_BYTES = 80


def answer(session: Session, data: bytes) -> Answer:
    host = session.host
    text = data.removeprefix(_PREFIX)
    try:
        program = json.loads(text)
    except ValueError:
        program = None
    match program:
        case {extensions.MEMORY_STATS_REQUEST: {"device": int(device)}}:
            return Answer((), host.memory_stats(*host.specs.checked_devices([device])))
        case {extensions.LIVENESS_REQUEST: {"devices": list(devices)}}:
            return Answer(host.specs.checked_devices(devices))
        case {extensions.READ_REQUEST: {"stream": int(stream), "devices": list(devices)}}:
            read = functools.partial(_read, session, stream)
            return Answer(host.specs.checked_devices(devices), run=read)
    raise StatusError(
        Code.UNIMPLEMENTED,
        f"This server does not serve the plugin program {text[:_QUOTED_BYTES]!r}.",
    )


def _read(session: Session, stream: int, handles: list[int]) -> None:
    if sink := session.read_streams.get(stream):  # The reader may have been interrupted.
        try:
            for array in session.arrays.get(handles):
                read_streams.send_array(session.stream, array, sink)
        except StatusError as error:
            read_streams.send_error(error, sink)
