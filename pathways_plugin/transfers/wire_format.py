"""The format of a transfer stream: a gRPC call that carries arrays' bytes beside the requests.

A plugin program names the array, which keeps the transfer in order with the session's other
requests. A small array then travels in one message, and a large one in chunks, which a head passes
on as they come. On one machine, an address stands in for a large shard's chunks, and the process
that needs the bytes copies them from there.

What suits neither way, and everything from a client without the plugin, goes by jaxlib's own calls
(jaxlib_calls.py).

Each message from the client is a byte for its kind, then its contents. The data of the server's
messages, end to end, is a series of answers: a HEADER, then as many bytes as that says.
"""

import struct

METHOD = "/pathways_plugin.Server/Transfer"
CHALLENGE_HEADER = "pathways-challenge"  # The client's `shared_memory.challenge()`, or empty.

# Waits for its first argument, and downloads it and every other that is ready by then. The first
# answer has a byte for each argument, which is 1 if it comes, and then the `shards` of those whose
# shards are of at most MAX_SMALL_BYTES. Each larger shard follows as an answer of its own.
FETCH_REQUEST = "fetchRequest"
# Gives the stream's next upload as an array. An upload is the distinct shards, end to end. One of
# over MAX_SMALL_BYTES is answered with DONE once it has all come.
UPLOAD_REQUEST = "uploadRequest"

CHUNK = b"C"  # The next bytes of an upload, at most CHUNK_BYTES.
# In place of all of a large upload's chunks, the ADDRESS of each shard in the client's memory. The
# answer is DONE, or empty if the chunks have to come after all.
ADDRESSES = b"A"
# The client has copied every SHARED shard. The answer confirms that the memory was still valid.
RELEASE = b"R"

HEADER = struct.Struct("<BQ")  # A status code and a size.
DONE = b"\1"
ADDRESS = struct.Struct("<Q")
# In place of a status code: a SPAN follows, instead of a shard's bytes.
SHARED = 255
SPAN = struct.Struct("<QQQ")  # The id of the server or its device process, an address and a size.
# The first answer: the stream's number, whether the server can read the client's memory, and
# whether it wants huge uploads in chunks. The server's own challenge follows.
GREETING = struct.Struct("<Q??")

MAX_SMALL_BYTES = 2**15
# Below this, the answer that a copy from memory needs costs more than the copies that it saves.
MIN_SHARED_BYTES = 2**19
# From this size, a cluster's head has to know an upload's devices before its bytes come. It can
# hold a smaller one whole, and the round trip for the answer would show.
MIN_CLUSTER_BYTES = 2**24
CHUNK_BYTES = 2**20
WINDOW_BYTES = 2**24  # Of chunks on their way. Enough for 800 MB/s over a 20 ms round trip.
