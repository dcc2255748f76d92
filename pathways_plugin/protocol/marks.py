"""The format of a mark: a request to be told when a session's programs so far have ended.

It is a plugin program, so that it keeps its place among the other requests. The answer comes on a
lane.
"""

import struct

REQUEST = "markRequest"
LIMIT_ATTRIBUTE = "pathways_plugin_queued_steps"  # The server's --max-queued-steps.

# The mark's number on its lane, counting from 1; how many of the steps before it were timed; and
# the seconds that each of those took.
ANSWER = struct.Struct("<QQd")
