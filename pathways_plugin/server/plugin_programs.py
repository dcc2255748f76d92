"""Questions that our client layer asks as plugin programs.

They travel on the session's own stream, so the answer reflects every earlier request.
"""

import json

from pathways_plugin.errors import Code, StatusError
from pathways_plugin.server.session import Answer, Host
from pathways_plugin.wire import extensions

TYPE_NAME = "xla::ifrt::PluginProgram"
_PREFIX = b"__serialized_plugin_program "
_QUOTED_BYTES = 80


def answer(host: Host, data: bytes) -> Answer:
    text = data.removeprefix(_PREFIX)
    try:
        program = json.loads(text)
    except ValueError:
        program = None
    match program:
        case {extensions.MEMORY_STATS_REQUEST: {"device": int(device)}}:
            return Answer((), host.memory_stats(*host.specs.checked_devices([device])))
        case {extensions.LIVENESS_REQUEST: {"devices": list(devices)}}:
            return Answer(host.specs.checked_devices(devices), {})
    raise StatusError(
        Code.UNIMPLEMENTED,
        f"This server does not serve the plugin program {text[:_QUOTED_BYTES]!r}.",
    )
