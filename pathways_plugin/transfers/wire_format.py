"""The format of a transfer stream: a gRPC call that carries arrays' bytes beside the requests.

A plugin program names the array, which keeps the transfer in order with the session's other
requests. The bytes then move in one of three ways:

  inline         A small array, in one message.
  streamed       In chunks, so that a head can pass them on without holding the whole.
  shared memory  On one machine, the receiver copies a large array out of the sender's memory.

What suits none of them, and everything from a client without the plugin, goes by jaxlib's own calls
(jaxlib_calls.py).

Each message from the client is a byte for its kind, then its contents. The data of the server's
messages, end to end, is a series of answers: a HEADER, then as many bytes as that says.
"""

import struct

METHOD = "/pathways_plugin.Server/Transfer"
CHALLENGE_HEADER = "pathways-challenge"  # The client's `shared_memory.challenge()`, or empty.

# Waits for its first argument, and downloads it and every other that is ready by then. The first
# answer has a byte for each argument, which is 1 if it comes, and then the `shards` of those whose
# shards are of at most MAX_INLINE_BYTES. Each larger shard follows as an answer of its own.
FETCH_REQUEST = "fetchRequest"
UPLOAD_REQUEST = "uploadRequest"  # Gives the stream's next upload as an array.

# The next upload, whole. It gets no answer.
INLINE = b"I"
# The next upload, as SPANs of the client's memory. It is answered once they are copied.
SHARED_UPLOAD = b"P"
# The client has copied every SHARED_DOWNLOAD. The answer confirms that the memory was still valid.
RELEASE = b"R"
# The next bytes of a streamed upload, all from one shard. The upload's program is answered first,
# and then each chunk once it has reached the workers.
CHUNK = b"C"
# In place of all those chunks, a SPAN for each shard, for workers on this machine to copy. The
# answer is a byte: 1 if they have, or 0 if the chunks have to come after all.
SHARED_SHARDS = b"S"

HEADER = struct.Struct("<BQ")  # A status code and a size.
SPAN = struct.Struct("<QQ")  # An address and a size.
# In place of a status code: a SPAN of the server's memory follows, instead of the data.
SHARED_DOWNLOAD = 255
# The same for the memory of a worker that the server started. Its process id comes first.
WORKER_DOWNLOAD, WORKER_SPAN = 254, struct.Struct("<QQQ")
# The first answer: the stream's number, whether the server can read the client's memory, and
# whether it wants large uploads streamed. The server's own challenge follows.
GREETING = struct.Struct("<Q??")

MAX_INLINE_BYTES = 2**15  # Nothing holds these back but the limit on queued requests.
MIN_SHARED_BYTES = 2**19  # Below this, the extra answer costs more than the copies that it saves.
MIN_STREAMED_BYTES = 2**24  # Below this, a head can hold it all, and two round trips would show.
CHUNK_BYTES = 2**20
MAX_UNANSWERED_CHUNKS = 16  # Enough for 800 MB/s over a 20 ms round trip.
