"""Requests that compile, describe and run programs."""

import base64
from collections.abc import Callable
from typing import Any

from pathways_plugin.errors import Code, StatusError, as_status, invalid
from pathways_plugin.runtime.arrays import Array
from pathways_plugin.runtime.jobs import Job
from pathways_plugin.runtime.machine import Source
from pathways_plugin.runtime.program import Program
from pathways_plugin.server import plugin_programs
from pathways_plugin.server.replies import body, status
from pathways_plugin.server.session import READY_FUTURE, Session
from pathways_plugin.specs import Signature
from pathways_plugin.wire import arrays, extensions, handshake, messages, programs

_STARTED = body(loaded_executable_execute_response={})
_COMPLETED = body(loaded_executable_fetch_execute_result_response={})
_DESTRUCTED = body(loaded_executable_destruct_response={})
_FUTURE_READY = body(check_future_response={})

_CPU_COLLECTIVE_TIMEOUT = "xla_cpu_collective_call_terminate_timeout_seconds"


def compile_program(session: Session, op_id: int, request: Any) -> None:
    kind = request.program.type_name
    if kind == plugin_programs.TYPE_NAME:
        (handle,) = session.new_handles(1)
        answer = session.answers[handle] = plugin_programs.answer(session, request.program.data)
        response = messages.CompileResponse(
            loaded_executable_handle=handle,
            ready_future_handle=READY_FUTURE,
            device_ids=answer.devices,
            addressable_device_ids=answer.devices,
        )
        session.replies.succeed(op_id, body(compile_response=response))
        return
    if kind != programs.XLA_PROGRAM:
        raise StatusError(Code.UNIMPLEMENTED, f"This server cannot run a program of type {kind!r}.")
    if request.host_callbacks:
        raise StatusError(
            Code.UNIMPLEMENTED,
            "Host callbacks do not work on a TPU server: jaxlib's proxy client cannot run them.",
        )
    machine = session.host.machine
    options = programs.read_options(request.compile_options)
    ids = programs.assigned_devices(options, len(machine.platform.devices))
    functions = session.callbacks.functions(_take_callbacks_key(options))
    overrides = options.env_option_overrides
    if machine.platform.name == "cpu" and len(ids) > 1 and _CPU_COLLECTIVE_TIMEOUT not in overrides:
        # Or XLA would abort the server when a slow shard or a callback holds up a collective.
        overrides[_CPU_COLLECTIVE_TIMEOUT].int_field = 10**8
    source = Source(
        _take_exact_program(options) or request.program.data,
        programs.for_this_server(options, machine.default_options),
        session.host.specs.checked_devices(ids),
    )
    session.callbacks.report_released()
    session.reply_later(
        op_id, lambda: body(compile_response=_admit(session, machine.compile(source, functions)))
    )


def _take_exact_program(options: Any) -> bytes | None:
    overrides = options.env_option_overrides
    if extensions.PROGRAM_OPTION not in overrides:
        return None
    program = base64.b64decode(overrides[extensions.PROGRAM_OPTION].string_field)
    del overrides[extensions.PROGRAM_OPTION]
    return program


def _take_callbacks_key(options: Any) -> int:
    overrides = options.env_option_overrides
    if extensions.CALLBACKS_OPTION not in overrides:
        return 0
    key: int = overrides[extensions.CALLBACKS_OPTION].int_field
    del overrides[extensions.CALLBACKS_OPTION]
    return key


def deserialize(session: Session, op_id: int, request: Any) -> None:
    upload = session.host_buffers.claim(request.serialized_executable_handle)
    machine, options = session.host.machine, None
    devices = session.host.specs.checked_devices(request.device_ids)
    if request.HasField("compile_options"):
        parsed = programs.read_options(request.compile_options)
        options = programs.for_this_server(parsed, machine.default_options)

    def load() -> bytes:
        program = machine.deserialize(bytes(upload.data), options, devices)
        response = {"compile_response": _admit(session, program)}
        return body(deserialize_loaded_executable_response=response)

    def on_upload(error: StatusError | None) -> None:
        if error:
            session.replies.fail(op_id, error)
        else:
            session.reply_later(op_id, load)

    job = Job()
    job.on_end = on_upload
    session.stream.jobs.submit(job, [upload.job])


def _admit(session: Session, program: Program) -> Any:
    (handle,) = session.new_handles(1)
    session.programs[handle] = program
    return programs.compile_response(program.signature, handle, READY_FUTURE)


def _program(session: Session, request: Any) -> Program:
    handle = request.loaded_executable_handle
    try:
        return session.programs[handle]
    except KeyError:
        raise invalid(f"This session has no program with the handle {handle}.") from None


def metadata(session: Session, op_id: int, request: Any) -> None:
    if answer := session.answers.get(request.loaded_executable_handle):
        response = messages.ExecutableMetadata(donated_input_indices={} if answer.run else None)
    else:
        response = programs.metadata(_program(session, request).signature)
    session.replies.succeed(op_id, body(loaded_executable_metadata_response=response))


def cost_analysis(session: Session, op_id: int, request: Any) -> None:
    answer = session.answers.get(request.loaded_executable_handle)
    if answer is not None:
        response = {"attributes": handshake.attribute_map(answer.figures)}
        session.replies.succeed(op_id, body(loaded_executable_cost_analysis_response=response))
        return

    def ask(program: Program) -> dict[str, Any]:
        return {"attributes": handshake.attribute_map(program.cost_analysis())}

    _describe(session, op_id, request, "loaded_executable_cost_analysis_response", ask)


def text(session: Session, op_id: int, request: Any) -> None:
    def ask(program: Program) -> dict[str, Any]:
        return {"human_readable_program_text": program.text()}

    _describe(
        session, op_id, request, "loaded_executable_human_readable_program_text_response", ask
    )


def _describe(
    session: Session, op_id: int, request: Any, field: str, ask: Callable[[Program], dict[str, Any]]
) -> None:
    """Errors go inside the body: the client does not survive one in the envelope."""
    program = session.programs.get(request.loaded_executable_handle)

    def reply() -> bytes:
        try:
            return body(**{field: ask(program or _program(session, request))})
        except Exception as error:
            return body(**{field: {"status": status(as_status(error))}})

    session.reply_later(op_id, reply)


def execute(session: Session, op_id: int, request: Any) -> None:
    if answer := session.answers.get(request.loaded_executable_handle):
        if answer.run:
            answer.run(request.args_handles[:])
        session.replies.succeed(op_id, _STARTED, awaited=not answer.has_run)
        answer.has_run = True
        return
    table, options = session.arrays, request.execute_options
    handles, status_handle = request.result_array_handle[:], request.result_status_handle
    argument_handles, with_status = request.args_handles[:], options.fill_status
    # Until one call has succeeded, the client waits to be told the outputs' handles and specs.
    first_call = not handles and not status_handle
    table.check_unused(handles)
    try:
        program = _program(session, request)
        signature = program.signature
        arguments = table.get(argument_handles)
        _check_arguments(signature, arguments)
        if not first_call and len(handles) != len(signature.outputs):
            raise invalid(
                f"{len(handles)} handles were given for {len(signature.outputs)} outputs."
            )
    except StatusError as error:
        table.fail(handles, as_status(error))
        if with_status and status_handle:
            session.completions[status_handle] = as_status(error)
        raise

    in_order = options.execution_stream_id != extensions.CALLBACK_STREAM_ID
    results = session.stream.execute(program, arguments, with_status, in_order)
    if signature.donated:
        table.delete([argument_handles[index] for index in signature.donated])
    reply = _STARTED
    if first_call:
        handles = session.new_handles(len(signature.outputs))
        # The client aborts on a status handle that it did not ask for.
        status_handle = session.new_handles(1)[0] if with_status else 0
        response = programs.execute_response(signature, handles, status_handle)
        reply = body(loaded_executable_execute_response=response)
    table.add_fresh(handles, results)
    if with_status:
        session.completions[status_handle] = results[-1]
    session.replies.succeed(op_id, reply, first_call)


def _check_arguments(signature: Signature, arguments: list[Array]) -> None:
    """XLA checks these too, but on several devices it may abort, or strand some in a collective."""
    devices, parameters = signature.devices, signature.parameters
    if len(arguments) != len(parameters):
        raise invalid(f"{signature.name} takes {len(parameters)} arguments, not {len(arguments)}.")
    for argument, wanted in zip(arguments, parameters):  # noqa: B905 (a keyword slows this down)
        spec = argument.spec
        if spec.devices != devices:
            raise invalid(f"{signature.name} runs on {list(devices)}, but got {spec}.")
        if wanted and (spec.shard_shape != wanted[1] or spec.dtype.itemsize != wanted[0].itemsize):
            shard = f"{wanted[0].name}{list(wanted[1])}"
            raise invalid(f"{signature.name} takes shards of {shard}, but got {spec}.")
    if signature.donated and len(devices) > 1:
        _check_donations(signature, arguments)


def _check_donations(signature: Signature, arguments: list[Array]) -> None:
    buffers = [buffer for argument in arguments for buffer in argument.buffers]
    if len(set(buffers)) == len(buffers):
        return
    for index in signature.donated:
        if any(buffers.count(buffer) > 1 for buffer in arguments[index].buffers):
            raise invalid(
                f"Attempt to donate a buffer which is used again in the same call to "
                f"{signature.name} (argument {index}). Donate a copy instead."
            )


def await_completion(session: Session, op_id: int, request: Any) -> None:
    completion = session.completions.pop(request.result_status_handle, None)
    if not isinstance(completion, Array):
        unknown = invalid(f"No execution has the handle {request.result_status_handle}.")
        raise completion or unknown
    session.stream.when_ready([completion], session.replies.when_done(op_id, _COMPLETED))


def destruct(session: Session, op_id: int, request: Any) -> None:
    session.programs.pop(request.loaded_executable_handle, None)
    session.answers.pop(request.loaded_executable_handle, None)
    session.callbacks.report_released()
    session.replies.succeed(op_id, _DESTRUCTED, awaited=False)


def check_future(session: Session, op_id: int, request: Any) -> None:
    if request.future_handle != READY_FUTURE:
        raise invalid(f"This session has no future with the handle {request.future_handle}.")
    session.replies.succeed_batched(op_id, _FUTURE_READY)


def default_assignment(session: Session, op_id: int, request: Any) -> None:
    count = len(session.host.machine.platform.devices)
    assignment = programs.default_assignment(request.num_replicas, request.num_partitions, count)
    response = {"device_assignment": assignment}
    session.replies.succeed(op_id, body(get_default_device_assignment_response=response))


def default_layout(session: Session, op_id: int, request: Any) -> None:
    (device,) = session.host.specs.checked_devices([request.device_id])
    dtype, shape = arrays.read_dtype(request.dtype), arrays.checked_shape(request.dims)
    response = {
        "serialized_pjrt_layout": session.host.machine.default_layout(device, dtype, shape).encode()
    }
    session.replies.succeed(op_id, body(get_default_layout_response=response))
