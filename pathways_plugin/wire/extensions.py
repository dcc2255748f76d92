"""What our client layer and our server add to the protocol, and how they recognise each other.

It imports nothing, so that a client that needs no messages of ours does not load protobuf.
"""

# Client attributes. The client's extras switch on only when the first is there.
VERSION_ATTRIBUTE = "pathways_plugin_extensions"
VERSION = 1
SESSION_ATTRIBUTE = "pathways_plugin_session"

# A compile option that names the program's host callbacks in the client.
CALLBACKS_OPTION = "pathways_plugin_callbacks"

# The execution stream of programs that a callback starts. They cannot queue behind their caller.
CALLBACK_STREAM_ID = 2**62

# The keys of our plugin programs. The first asks for a device's memory figures, which come as its
# cost analysis. The second does nothing, and does not say what it donates, so that the client asks
# the server whether its argument is still alive.
MEMORY_STATS_REQUEST = "memoryStatsRequest"
LIVENESS_REQUEST = "livenessRequest"
