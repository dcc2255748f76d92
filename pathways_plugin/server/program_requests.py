"""Requests that compile and describe programs."""

import base64
import re
from collections.abc import Callable
from typing import Any

from pathways_plugin.colocated import server as python
from pathways_plugin.common import versions
from pathways_plugin.common.errors import Code, StatusError, as_status, invalid
from pathways_plugin.protocol import arrays, extensions, handshake, messages, plugin_text, programs
from pathways_plugin.runtime.interface import Executable, Source
from pathways_plugin.runtime.operations import Operation
from pathways_plugin.server import plugin_table
from pathways_plugin.server.plugins import Plugin
from pathways_plugin.server.replies import body, status
from pathways_plugin.server.session import READY_FUTURE, Session

_DESTRUCTED = body(loaded_executable_destruct_response={})
_FUTURE_READY = body(check_future_response={})

_NAMES_A_FILE = re.compile("_(to|from|dir|directory|file|path)$")  # Of XLA's options.
_CPU_COLLECTIVE_TIMEOUT = "xla_cpu_collective_call_terminate_timeout_seconds"


def compile_program(session: Session, op_id: int, request: Any) -> None:
    kind = request.program.type_name
    if kind == plugin_text.TYPE_NAME:
        plugin = plugin_table.load(session, request.program.data)
        session.replies.succeed(op_id, _admit_plugin(session, plugin))
        return
    if kind == python.TYPE_NAME:
        load = python.prepare(session, request.program.data)
        session.reply_later(op_id, lambda: _admit_plugin(session, load()))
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
    functions = session.callbacks.functions(
        _take_option(options, extensions.CALLBACKS_OPTION).int_field
    )
    overrides = options.env_option_overrides
    devices = session.host.specs.checked_devices(ids)
    _confine_files(session, options)
    on_cpu = machine.platform.all_devices[devices[0]].platform == "cpu"
    if on_cpu and len(ids) > 1 and _CPU_COLLECTIVE_TIMEOUT not in overrides:
        # Or XLA would abort the server when a slow shard or a callback holds up a collective.
        overrides[_CPU_COLLECTIVE_TIMEOUT].int_field = 10**8
    exact = _take_option(options, extensions.PROGRAM_OPTION).string_field
    source = Source(
        base64.b64decode(exact) or request.program.data,
        programs.for_this_server(options, machine.default_options),
        devices,
    )
    session.callbacks.report_released()

    def compile_now() -> bytes:
        try:
            with session.compiling.running():
                return body(compile_response=_admit(session, machine.compile(source, functions)))
        except Exception as error:
            raise _with_both_versions(session, as_status(error)) from None

    session.reply_later(op_id, compile_now)


def _with_both_versions(session: Session, error: StatusError) -> StatusError:
    theirs, ours = session.identity.jax, versions.installed()["jax"]
    if theirs in ("", ours):
        return error
    note = f"The client has jax {theirs} and the server has jax {ours}, which may be the cause."
    return StatusError(error.code, f"{error.message}\n{note}")


def _confine_files(session: Session, options: Any) -> None:
    for name, value in options.env_option_overrides.items():
        if _NAMES_A_FILE.search(name) and value.string_field not in ("", "-"):
            session.host.machine.roots.admit_for_xla(value.string_field)


def _take_option(options: Any, name: str) -> Any:
    """Removes one of our own. If it was not there, its fields are zero."""
    overrides = options.env_option_overrides
    value = overrides[name]
    del overrides[name]
    return value


def _admit_plugin(session: Session, plugin: Plugin) -> bytes:
    (handle,) = session.new_handles(1)
    session.plugins[handle] = plugin
    response = messages.CompileResponse(
        loaded_executable_handle=handle,
        ready_future_handle=READY_FUTURE,
        device_ids=plugin.devices,
        addressable_device_ids=plugin.devices,
    )
    return body(compile_response=response)


def deserialize(session: Session, op_id: int, request: Any) -> None:
    upload = session.host_buffers.claim(request.serialized_executable_handle)
    machine, options = session.host.machine, b""
    devices = session.host.specs.checked_devices(request.device_ids)
    if request.HasField("compile_options"):
        parsed = programs.read_options(request.compile_options)
        _confine_files(session, parsed)
        options = programs.for_this_server(parsed, machine.default_options)

    def load() -> bytes:
        source = Source(bytes(upload.data), options, devices, is_compiled=True)
        program = machine.compile(source, session.callbacks.functions(0))
        response = {"compile_response": _admit(session, program)}
        return body(deserialize_loaded_executable_response=response)

    def on_upload(error: StatusError | None) -> None:
        if error:
            session.replies.fail(op_id, error)
        else:
            session.reply_later(op_id, load)

    operation = Operation()
    operation.on_end = on_upload
    session.dispatcher.queue.submit(operation, [upload.operation])


def _admit(session: Session, program: Executable) -> Any:
    (handle,) = session.new_handles(1)
    session.programs[handle] = program
    return programs.compile_response(program.signature, handle, READY_FUTURE)


def find_program(session: Session, request: Any) -> Executable:
    handle = request.loaded_executable_handle
    try:
        return session.programs[handle]
    except KeyError:
        raise invalid(f"This session has no program with the handle {handle}.") from None


def metadata(session: Session, op_id: int, request: Any) -> None:
    if plugin := session.plugins.get(request.loaded_executable_handle):
        donated = None if plugin.donated is None else {"donated_input_indices": plugin.donated}
        response = messages.ExecutableMetadata(donated_input_indices=donated)
    else:
        response = programs.metadata(find_program(session, request).signature)
    session.replies.succeed(op_id, body(loaded_executable_metadata_response=response))


def cost_analysis(session: Session, op_id: int, request: Any) -> None:
    if plugin := session.plugins.get(request.loaded_executable_handle):
        response = {"attributes": handshake.attribute_map(plugin.figures)}
        session.replies.succeed(op_id, body(loaded_executable_cost_analysis_response=response))
        return

    def ask(program: Executable) -> dict[str, Any]:
        return {"attributes": handshake.attribute_map(program.cost_analysis())}

    _describe(session, op_id, request, "loaded_executable_cost_analysis_response", ask)


def text(session: Session, op_id: int, request: Any) -> None:
    def ask(program: Executable) -> dict[str, Any]:
        return {"human_readable_program_text": program.text()}

    _describe(
        session, op_id, request, "loaded_executable_human_readable_program_text_response", ask
    )


def _describe(
    session: Session,
    op_id: int,
    request: Any,
    field: str,
    ask: Callable[[Executable], dict[str, Any]],
) -> None:
    """Errors go inside the body: the client does not survive one in the envelope."""
    program = session.programs.get(request.loaded_executable_handle)

    def reply() -> bytes:
        try:
            return body(**{field: ask(program or find_program(session, request))})
        except Exception as error:
            return body(**{field: {"status": status(as_status(error))}})

    session.reply_later(op_id, reply)


def destruct(session: Session, op_id: int, request: Any) -> None:
    session.programs.pop(request.loaded_executable_handle, None)
    if plugin := session.plugins.pop(request.loaded_executable_handle, None):
        plugin.on_destruct()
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
