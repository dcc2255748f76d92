"""The format of the block stream, on which a link's near end sends only what the server lacks.

The near end cuts each of jaxlib's uploads, and each large program, into blocks. For a block
that the server's upload cache has, it sends a digest. It keeps the bytes until the server has found
them, so a block that has gone or is damaged costs a round trip and nothing else.

Each message is a `Kind`, a handle and contents. An upload's blocks come in order, though those of
several uploads may alternate. link/uploader.py and block_server.py are the two ends.
"""

import enum
import struct

from blake3 import blake3

METHOD = "/pathways_plugin.Server/Blocks"
# On the session's call, from a near end that would use the stream: its PATHWAYS_UPLOAD_CACHE in
# bytes, or nothing if that is unset.
LIMIT_HEADER = "pathways-upload-cache"

HEADER = struct.Struct("<BQ")
SIZE = struct.Struct("<Q")
# The handle of a large request. Once it is DONE, `NEXT_REQUEST` takes its place in the session.
REQUEST_HANDLE = 2**64 - 1
NEXT_REQUEST = b"\1"  # No protobuf message starts with this byte.

MAX_BYTES = 2**20
MIN_KEPT_BYTES = 2**11  # A smaller block is not worth a file.
PREFIX_BYTES = 4  # The server names what it has by so much of a digest. A false match is a miss.


class Kind(enum.IntEnum):
    # From the near end.
    BEGIN = 1  # The upload's SIZE.
    DATA = 2  # Its next block.
    DIGEST = 3  # Its next block's SIZE, then that block's digest.
    REFILL = 4  # The oldest block that was MISSING.
    CANCEL = 5
    # From the server.
    HAS = 6  # Digests' prefixes. The first message has all that it had as the session began.
    FOUND = 7  # Each DIGEST gets this or the next, in order.
    MISSING = 8
    DONE = 9  # The upload is whole, and there is room for another.


def message(kind: Kind, handle: int = 0, contents: bytes = b"") -> bytes:
    return HEADER.pack(kind, handle) + contents


def parse(data: bytes) -> tuple[int, int, memoryview]:
    kind, handle = HEADER.unpack_from(data)
    return kind, handle, memoryview(data)[HEADER.size :]


def digest(block: bytes | memoryview) -> bytes:
    return blake3(block).digest()
