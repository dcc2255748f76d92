"""The format of a lane: a stream of ours that carries arrays beside the session's requests.

A plugin program says which array, and keeps the transfer in order with the other requests. Each
message from the client is a byte for its kind, then its contents. The data of the server's chunks,
end to end, is a series of answers: a header with a status code and a size, then that many bytes.
"""

import struct

METHOD = "/pathways_plugin.Server/Lane"
BEACON_HEADER = "pathways-beacon"  # See peer_memory.py.

READ_REQUEST = "laneReadRequest"  # Answers with its argument's first shard.
UPLOAD_REQUEST = "laneUploadRequest"  # Gives the lane's next upload as an array.

# The next upload, which gets no answer.
INLINE = b"I"
# The next upload, as SPANs of the client's memory. Answered once they are copied.
PULL = b"P"
# The client has copied what was lent to it. The answer confirms that it was still there.
RETURN = b"R"
# The next bytes of a relayed upload, from one of its parts. The upload's program is answered first,
# and then each piece once it has reached the workers.
PIECE = b"C"

HEADER = struct.Struct("<BQ")
SPAN = struct.Struct("<QQ")  # An address and a size.
# In place of a status code: a SPAN of the server's memory follows, instead of the data.
LENT = 255
# The first answer: the lane's number and whether the server can pull, then the server's beacon.
GREETING = struct.Struct("<Q?")

MAX_INLINE_BYTES = 2**15  # Nothing holds these back but the limit on queued requests.
MIN_DIRECT_BYTES = 2**19  # Below this, the extra answer costs more than the copies.
MIN_RELAYED_BYTES = 2**24  # Below this, a head has room, and two round trips would show.
PIECE_BYTES = 2**20
MAX_UNANSWERED_PIECES = 16  # Enough for 800 MB/s over a 20 ms round trip.
