"""Compiling on the server's own backend, and reading what the compiler made."""

import io
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax._src.lib import _jax, xla_client
from jax._src.lib import version as jaxlib_version
from jax._src.lib.mlir import passmanager

from pathways_plugin.common import layouts
from pathways_plugin.common.errors import invalid
from pathways_plugin.common.specs import TOKEN, ArraySpec, Signature
from pathways_plugin.compat import collectives, gpu_flags
from pathways_plugin.protocol.extensions import KEEP_SOURCE_LINES

Executable = Any
Callbacks = Sequence[Callable[..., Any]]

# In MLIR's locations: an argument's name, or an operation's with its scopes. A stack frame's name
# has no slash, and a file's is followed by a colon.
_NAMES = re.compile(rb'loc\("[^"]*"\)|loc\("[^"/]*/[^"]*"\(')
_ALIASES = re.compile(r"\{[\d, ]*\}: \((\d+), \{([\d, ]*)\}, m[a-z]+-alias\)")
_DONORS = re.compile(r"buffer_donor=\{ (.*?\)) \}")
_DONOR = re.compile(r"\((\d+), \{([\d, ]*)\}\)")
_MEMORY_STATS = (
    *(
        f"{where}{what}_size_in_bytes"
        for where in ("", "host_")
        for what in ("generated_code", "argument", "output", "alias", "temp")
    ),
    "peak_memory_in_bytes",
    "total_allocation_bytes",
    "indefinite_allocations",
    "peak_unpadded_heap_bytes",
)


def parse(artifact: bytes) -> Any:
    try:
        return _jax.mlir.deserialize_portable_artifact(artifact, mlir.make_ir_context())
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise invalid(
            f"The server's jaxlib {jax.lib.__version__} cannot read the program. If the client's "
            f"is newer, install the same version on both sides. {error}"
        ) from None


def without_source_lines(module: Any) -> bytes:
    """All of a program that a cached one has to match. As in JAX's own cache, that leaves out the
    files and lines that it came from. It keeps names, which users look for in profiles."""
    if KEEP_SOURCE_LINES in module.operation.attributes:
        return bytes(mlir.module_to_bytecode(module))
    text = module.operation.get_asm(binary=True, enable_debug_info=True, large_elements_limit=1)
    with module.context:
        copy = module.operation.clone(ip=False)
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(copy.operation)
    copy.operation.write_bytecode(output := io.BytesIO())
    return b"".join([*dict.fromkeys(_NAMES.findall(text)), output.getvalue()])


def compile_module(
    module: Any, options: bytes, devices: Sequence[Any], callbacks: Callbacks
) -> Executable:
    backend, device_list = devices[0].client, _jax.DeviceList(tuple(devices))
    return backend.compile_and_load(module, device_list, _options(options, devices), callbacks)


def deserialize(
    data: bytes, options: bytes | None, devices: Sequence[Any], callbacks: Callbacks
) -> Executable:
    backend, device_list = devices[0].client, _jax.DeviceList(tuple(devices))
    parsed = None if options is None else _options(options, devices)
    return backend.deserialize_executable(data, device_list, parsed, callbacks)


def overrides(options: bytes) -> list[tuple[str, Any]]:
    """The `compiler_options` among serialised compile options."""
    return (
        list(_jax.CompileOptions.ParseFromString(options).env_option_overrides) if options else []
    )


def _options(data: bytes, devices: Sequence[Any]) -> Any:
    options = _jax.CompileOptions.ParseFromString(data)
    ids = np.array([device.id for device in devices], np.int32)
    options.device_assignment = _jax.DeviceAssignment.create(ids.reshape(options.num_replicas, -1))
    if len(devices) > 1 and devices[0].platform == "gpu":
        gpu_flags.add_to(options)
    return options


class Compiled:
    """Facts about an executable, from its optimised HLO."""

    def __init__(self, executable: Executable, devices: tuple[int, ...]) -> None:
        (module,) = executable.hlo_modules()
        text = module.to_string()
        shapes = xla_client.XlaComputation(module.as_serialized_hlo_module_proto()).program_shape()
        parameters = [leaf for shape in shapes.parameter_shapes() for leaf in _leaves(shape)]
        output_shardings = _shardings(executable.get_output_shardings())

        self.text_bytes = len(text)
        self.has_collectives = len(devices) > 1 and collectives.may_be_in(text)
        self.groupings = collectives.groupings(text) if self.has_collectives else ()
        # Serialising such a program is a segfault in jaxlib 0.10. It is fixed by 0.12.
        takes_shared_token = len(devices) > 1 and any(shape.is_token() for shape in parameters)
        self.can_serialize = not takes_shared_token or jaxlib_version >= (0, 12)
        device = executable.local_devices()[0]
        results = _leaves(shapes.result_shape())
        parameter_layouts = _layouts(executable.get_parameter_layouts, parameters)
        output_layouts = _layouts(executable.get_output_layouts, results)
        self.signature = Signature(
            name=module.name,
            devices=devices,
            parameters=tuple(
                None if p.is_token() else (p.numpy_dtype(), tuple(p.dimensions()), layout)
                for p, layout in _with_layouts(parameters, parameter_layouts, device)
            ),
            outputs=_outputs(
                executable,
                _with_layouts(results, output_layouts, device),
                output_shardings,
                devices,
            ),
            donated=_consumed(text.partition("\n")[0]),
            parameter_shardings=_serialized(_shardings(executable.get_parameter_shardings())),
            output_shardings=_serialized(output_shardings),
            parameter_layouts=_layout_messages(parameter_layouts),
            output_layouts=_layout_messages(output_layouts),
            memory_stats=_memory_stats(executable),
            code_bytes=max(executable.size_of_generated_code_in_bytes(), 0),
            fingerprint=executable.fingerprint,
        )


def _consumed(header: str) -> tuple[int, ...]:
    """The arguments that a call deletes, from the first line of its HLO text. Before jaxlib 0.12.2,
    a donated argument survives unless XLA aliased it to an output."""
    found = _ALIASES.findall(header)
    if jaxlib_version >= (0, 12, 2):
        found += _DONOR.findall("".join(_DONORS.findall(header)))
    return tuple(sorted({int(in_tuple or number) for number, in_tuple in found}))


def _leaves(shape: Any) -> list[Any]:
    return shape.tuple_shapes() if shape.is_tuple() else [shape]


def _shardings(protos: list[Any] | None) -> list[Any] | None:
    if protos is None:
        return None
    sharding = xla_client.HloSharding
    return [sharding.v3_to_v2_sharding(sharding.from_proto(proto)) for proto in protos]


def _serialized(shardings: list[Any] | None) -> tuple[bytes, ...] | None:
    if shardings is None:
        return None
    return tuple(sharding.to_proto().SerializeToString() for sharding in shardings)


def _outputs(
    executable: Executable,
    shapes: list[tuple[Any, str]],
    shardings: list[Any] | None,
    devices: tuple[int, ...],
) -> tuple[ArraySpec, ...]:
    default_kind = executable.local_devices()[0].default_memory().kind
    kinds = _if_supported(executable.get_output_memory_kinds)
    tilings = _serialized(shardings)
    specs: dict[ArraySpec, ArraySpec] = {}
    outputs = []
    for index, (shard, layout) in enumerate(shapes):
        if shard.is_token():
            spec = ArraySpec(TOKEN, (), (), devices, default_kind, b"")
        else:
            shape = shard_shape = tuple(shard.dimensions())
            tiling = b"" if len(devices) == 1 else None
            if shardings and tilings:
                tiling = tilings[index]
                if shardings[index].is_tiled():
                    tiles = shardings[index].tile_assignment_dimensions()
                    shape = tuple(n * count for n, count in zip(shard_shape, tiles, strict=False))
            kind = kinds[0][index] if kinds else default_kind
            spec = ArraySpec(shard.numpy_dtype(), shape, shard_shape, devices, kind, tiling, layout)
        outputs.append(specs.setdefault(spec, spec))
    return tuple(outputs)


def _if_supported(query: Callable[[], Any]) -> Any:
    try:
        return query()
    except jax.errors.JaxRuntimeError as error:
        if str(error).startswith("UNIMPLEMENTED"):
            return None
        raise


def _layouts(query: Callable[[], Any], shapes: list[Any]) -> list[Any]:
    """jaxlib 0.10 gives none for a program with tokens, so then they are read from its HLO."""
    if (found := _if_supported(query)) is not None:
        return [layout._xla_layout() for layout in found]
    return [xla_client.Layout(()) if shape.is_token() else shape.layout() for shape in shapes]


def _with_layouts(shapes: list[Any], found: list[Any], device: Any) -> list[tuple[Any, str]]:
    """Pairs each shape with its layout's text, or `layouts.DEFAULT` for the device's default."""

    def relative(shape: Any, layout: Any) -> str:
        if shape.is_token():
            return layouts.DEFAULT
        default = device.client.get_default_layout(shape.numpy_dtype(), shape.dimensions(), device)
        return layouts.relative_to(str(default), layout.to_string())

    return [(shape, relative(shape, layout)) for shape, layout in zip(shapes, found, strict=True)]


def _layout_messages(found: list[Any]) -> tuple[bytes, ...]:
    return tuple(layout.__getstate__()[0] for layout in found)


def _memory_stats(executable: Executable) -> dict[str, int | bytes] | None:
    stats = _if_supported(executable.get_compiled_memory_stats)
    if stats is None:
        return None
    figures = {name: getattr(stats, name) for name in _MEMORY_STATS if hasattr(stats, name)}
    return {**figures, "serialized_buffer_assignment": stats.serialized_buffer_assignment_proto}


class Completion:
    """The end of one execution, with the two methods of an array that waiting needs."""

    def __init__(self, token: Any, outputs: list[Any]) -> None:
        self.posted: Any = None  # The future of the last callback that it has posted.
        self.block_until_ready = token.block_until_ready
        self._output = weakref.ref(outputs[0]) if outputs else lambda: None

    def is_ready(self) -> bool:
        """jaxlib cannot poll a token, so this polls the first output, if that still exists."""
        try:
            return (output := self._output()) is not None and bool(output.is_ready())
        except jax.errors.JaxRuntimeError:  # It was donated.
            return False


def execute(
    executable: Executable, arguments: list[Any], handlers: list[Any], with_completion: bool
) -> list[Any]:
    """The outputs, and after them the completion if it was asked for."""
    results = executable.execute_sharded(arguments, with_completion)
    outputs: list[Any] = results.consume_with_handlers(handlers)
    if with_completion:
        outputs.append(Completion(results.consume_token(), outputs))
    return outputs
