"""`pathways serve`, but it only acknowledges: what is left is jaxlib's client and the transport.

It still compiles, and answers each program's first call, because the client needs to learn the
outputs, and waits for uploads. Every read is zeros, of the size of the last program's first output.
"""

import functools

from pathways_plugin.cli.main import main
from pathways_plugin.protocol import plugin_text, programs
from pathways_plugin.runtime.operations import Operation
from pathways_plugin.server import execute_requests, plugin_table, requests
from pathways_plugin.server.plugins import PluginProgram
from pathways_plugin.server.replies import body
from pathways_plugin.transfers import wire_format
from pathways_plugin.transfers.server import find_stream

zeros = functools.cache(bytes)
MADE = body(make_array_from_host_buffer_response={})
READY = body(check_value_ready_response={})
STARTED = body(loaded_executable_execute_response={})


def execute(session, op_id, request):
    if request.loaded_executable_handle in session.plugin_programs:
        execute_requests.execute(session, op_id, request)
        return
    session.last = signature = session.programs[request.loaded_executable_handle].signature
    if request.result_array_handle:
        session.replies.succeed(op_id, STARTED, awaited=False)
    else:
        handles = session.new_handles(len(signature.outputs))
        response = programs.execute_response(signature.outputs, handles, 0)
        session.replies.succeed(op_id, body(loaded_executable_execute_response=response))


def fetch_program(session, fields):
    stream = find_stream(session, fields)

    def run(handles, thread):
        data = zeros(session.last.outputs[0].shard_bytes)
        only_the_first = b"\1".ljust(len(handles), b"\0")
        if len(data) <= wire_format.MAX_SMALL_BYTES:
            stream.answer(only_the_first + data)
        else:
            stream.answer(only_the_first)
            stream.answer_download(data, may_share=True)
        return [], []

    return PluginProgram(fields.devices(session.allotment.specs), run)


def acknowledge(kind):
    reply = body(**{f"{kind}_response": {}})
    requests.HANDLERS[f"{kind}_request"] = lambda session, op_id, request: session.replies.succeed(
        op_id, reply, awaited=False
    )


def make_array(session, op_id, request):
    upload = session.host_buffers.claim(request.host_buffer_handle)
    session.uploading = upload.operation
    session.replies.succeed(op_id, MADE, awaited=False)


def check_ready(session, op_id, request):
    job = Operation()
    job.on_end = session.replies.when_done(op_id, READY)
    session.dispatcher.queue.submit(
        job, [session.uploading] if hasattr(session, "uploading") else []
    )


plugin_table._BY_PLAIN_KEY[plugin_text.plain(wire_format.FETCH_REQUEST)] = fetch_program
requests.HANDLERS["loaded_executable_execute_request"] = execute
requests.HANDLERS["make_array_from_host_buffer_request"] = make_array
requests.HANDLERS["check_value_ready_request"] = check_ready
acknowledge("make_arrays_from_host_buffer_shards")
acknowledge("copy_arrays")
main()
