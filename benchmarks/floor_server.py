"""`pathways serve`, but it only acknowledges: what is left is jaxlib's client and the transport.

It still compiles, and answers each program's first call, because the client needs to learn the
outputs. Every download is zeros, of the size of the last program's first output.
"""

import functools

from pathways_plugin.cli.main import main
from pathways_plugin.server import requests
from pathways_plugin.server.replies import body
from pathways_plugin.wire import programs

zeros = functools.cache(bytes)
STARTED = body(loaded_executable_execute_response={})


def execute(session, op_id, request):
    session.last = signature = session.programs[request.loaded_executable_handle].signature
    if request.result_array_handle:
        session.replies.succeed(op_id, STARTED, awaited=False)
    else:
        handles = session.new_handles(len(signature.outputs))
        response = programs.execute_response(signature, handles, 0)
        session.replies.succeed(op_id, body(loaded_executable_execute_response=response))


def copy_to_host(session, op_id, request):
    size = session.last.outputs[0].shard_bytes
    session.host_buffers.downloads[request.host_buffer_handle] = zeros(size)
    session.replies.succeed(op_id, body(copy_to_host_buffer_response={}))


def acknowledge(kind, awaited=False):
    reply = body(**{f"{kind}_response": {}})

    def handler(session, op_id, request):
        if kind == "make_array_from_host_buffer":
            session.host_buffers.claim(request.host_buffer_handle)
        session.replies.succeed(op_id, reply, awaited)

    requests.HANDLERS[f"{kind}_request"] = handler


requests.HANDLERS["loaded_executable_execute_request"] = execute
requests.HANDLERS["copy_to_host_buffer_request"] = copy_to_host
acknowledge("check_value_ready", awaited=True)
acknowledge("make_array_from_host_buffer")
acknowledge("make_arrays_from_host_buffer_shards")
acknowledge("fully_replicated_shard")
acknowledge("copy_arrays")
main()
