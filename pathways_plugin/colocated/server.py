"""`jax.experimental.colocated_python`, whose programs are pickled functions."""

import dataclasses
import json
import uuid
from collections.abc import Callable
from typing import Any

from pathways_plugin.colocated.functions import FunctionSource
from pathways_plugin.colocated.modules import ClientModules
from pathways_plugin.colocated.process_state import ProcessState
from pathways_plugin.common import versions
from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.common.user_folders import UserFolder
from pathways_plugin.compat.colocated_settings import JaxSettings
from pathways_plugin.protocol import extensions, messages
from pathways_plugin.protocol.plugin_text import Fields
from pathways_plugin.server.allotment import SingleProcess
from pathways_plugin.server.plugins import Outcome, PluginProgram, check_arguments
from pathways_plugin.server.session import Server, Session

TYPE_NAME = "xla::ifrt::CustomCallProgram"
_KIND = "jax_colocated_python_v0.0.1"


def prepare(session: Session, data: bytes) -> Callable[[], PluginProgram]:
    """Validates the program, and gives its loader. That unpickles the client's code, so it has to
    be called off the connection's thread."""
    server = session.server
    if not server.allows_python:
        raise StatusError(
            Code.PERMISSION_DENIED,
            "This server does not run its clients' Python, which colocated_python and "
            "ocp.pathways.register_type_handlers() need. Start it with `pathways serve "
            "--allow-python`. For checkpoints, ENABLE_PATHWAYS_PERSISTENCE=1 works without it.",
        )
    program = messages.CustomCallProgram.FromString(data)
    if program.type != _KIND:
        raise StatusError(Code.UNIMPLEMENTED, f"This server cannot run a {program.type[:80]!r}.")
    name, _, told = program.name.partition(extensions.PYTHON_SETTINGS_MARK)
    settings = _checked_settings(told)
    devices = session.allotment.specs.checked_devices(program.devices.device_ids)
    inputs = [session.allotment.specs.read_message(spec) for spec in program.input_specs]
    outputs = [
        session.allotment.specs.read(s.dtype, s.shape, s.sharding) for s in program.output_specs
    ]
    source = FunctionSource(
        name,
        settings.get("key", str, uuid.uuid4().hex),
        program.serialized_program_text,
        devices,
        outputs,
        JaxSettings(
            settings.get("config", dict, {"jax_enable_x64": False}),
            settings.get("thread_config", dict, {}),
        ),
        settings.get("placement", dict, {}),
        _read_modules(settings.child("modules", optional=True)),
        _read_process_state(settings, server),
        settings.get("seen_losses", list) if "seen_losses" in settings else None,
        None if _is_shared(server) else UserFolder.of(session.caller),
    )

    def load() -> PluginProgram:
        function: Any = session.dispatcher.driver.load_function(source)

        def run(handles: list[int], thread: int) -> Outcome:
            arguments = session.arrays.get(handles)
            check_arguments(name, arguments, inputs)
            for array, spec in zip(arguments, inputs, strict=True):
                if array.spec.dtype != spec.dtype:
                    raise invalid(f"{name} takes {spec}, but got {array.spec}.")
            *results, completion = session.dispatcher.run_task(function, arguments, outputs, thread)
            return results, [completion]

        answer = {
            "embedded": server.is_private,
            "jax": versions.installed()["jax"],
            **dataclasses.asdict(function.differences),
        }
        return PluginProgram(
            devices,
            run,
            figures=lambda: {extensions.PYTHON_ANSWER: json.dumps(answer)},
            on_destruct=lambda: session.dispatcher.keep_until_idle(function),
        )

    return load


def _is_shared(server: Server) -> bool:
    """Whether other users' functions run in the same process."""
    return isinstance(server.allotments, SingleProcess) and not server.is_private


def _read_modules(fields: Fields) -> ClientModules:
    own = frozenset(map(str, fields.get("own", list, [])))
    return ClientModules(fields.get("number", int, 0), fields.get("digests", dict, {}), own)


def _read_process_state(fields: Fields, server: Server) -> ProcessState | None:
    """Only an embedded server is sure to have the client's files and packages. Any other takes
    just the places that the client says are on its machine, unless others share the process."""
    if not server.is_private:
        if "on_server" not in fields or _is_shared(server):
            return None
        fields = fields.child("on_server")
    return ProcessState(
        list(map(str, fields.get("path", list, []))),
        fields.get("folder", str, ""),
        fields.get("environment", dict) if "environment" in fields else None,
        list(map(str, fields.get("arguments", list, []))),
        fields.get("files", dict, {}),
    )


def _checked_settings(text: str) -> Any:
    """The state that the client sent with a function. Without the plugin, it sends none."""
    try:
        settings = Fields("settings", json.loads(text or "{}"))
    except ValueError as error:
        raise invalid(f"The colocated function's settings are not JSON: {error}") from None
    ours = versions.PYTHON
    if (theirs := settings.get("python", str, ours)) != ours:
        raise StatusError(
            Code.FAILED_PRECONDITION,
            f"A colocated function from Python {theirs[:20]} cannot run on this server's Python "
            f"{ours}. Use the same version on both sides.",
        )
    return settings
