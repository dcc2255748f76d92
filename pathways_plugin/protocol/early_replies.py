"""How a link's near end saves round trips, by replying to jaxlib before the server can.

For a new program jaxlib waits four times: for the compiler, its metadata, its arguments' default
layouts, and its first execution's output shapes. The server sends all that with the first reply,
and the near end gives out the rest. For a program that the same user has compiled on that server
before, it has the first reply too. It still passes every request on, marked as `ANSWERED`.

Our own messages travel on the session's call, after a byte that no protobuf message starts with.
The server's is `EarlyReplies`. The near end's is the `digest` of the compile request that follows.
"""

import hashlib
import zlib
from typing import Any

from pathways_plugin.protocol import extensions, messages

HEADER = "pathways-early-replies"  # A near end that gives them sets it on the session's call.
OURS = b"\0"
# Added to an op_id. The server sends no reply, and takes a compile's op_id as the program's handle.
ANSWERED = 2**63
FIRST_HANDLE = 2**56  # The near end numbers results from here.


def pack(news: bytes) -> bytes:
    """Compressed, as a session's start waits for them all, and they are mostly repeats."""
    return OURS + zlib.compress(news, 1)


def unpack(message: bytes) -> Any:
    return messages.EarlyReplies.FromString(zlib.decompress(message[len(OURS) :]))


def digest(request: Any) -> bytes:
    """A digest of all that decides the replies to a request to compile for XLA."""
    options = messages.XlaCompileOptions.FromString(request.compile_options.data).compile_options
    build = options.executable_build_options
    # The rest of these has maps, whose order changes from run to run.
    (debug := messages.JaxDebugOptions.FromString(build.debug_options)).DiscardUnknownFields()
    build.debug_options = debug.SerializeToString()
    program, named = request.program.data, options.env_option_overrides
    if extensions.DIGEST_OPTION in named:
        program = b""
        named.pop(extensions.PROGRAM_OPTION, None)
    parts = program, options.SerializeToString(deterministic=True)
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
