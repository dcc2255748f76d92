"""Sends plugin programs through jaxlib's client."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jax._src.interpreters import pxla
from jax._src.lib import _jax


class PluginExecutable:
    """The server lets go of whatever the program holds when this is dropped."""

    def __init__(
        self,
        client: Any,
        program: Mapping[str, Any],
        outputs: Sequence[tuple[Any, Any]] = (),
        committed: bool = True,
    ) -> None:
        """`outputs` has an abstract value and a sharding for each."""
        programs = _jax.ifrt_programs
        self._executable = client.compile_ifrt_program(
            programs.make_plugin_program(json.dumps(program)),
            programs.make_plugin_compile_options(),
        )
        self._handlers = [pxla.global_aval_to_result_handler(*o, committed) for o in outputs]

    def start(self, *arguments: Any) -> list[Any]:
        """A failure reaches whoever reads the outputs."""
        results = self._executable.execute_sharded(arguments)
        return results.consume_with_handlers(self._handlers) if self._handlers else []

    def start_with_token(self) -> Any:
        """For a program with no arguments and no outputs. The token is ready when it has ended."""
        return self._executable.execute_sharded([], with_tokens=True).consume_token()

    def run(self, *arguments: Any) -> list[Any]:
        """Waits for the program's end, and raises if it failed."""
        results = self._executable.execute_sharded(arguments, with_tokens=True)
        outputs: list[Any] = results.consume_with_handlers(self._handlers)
        results.consume_token().block_until_ready()
        return outputs

    def figures(self) -> dict[str, Any]:
        return dict(self._executable.cost_analysis())


def client_of(sharding: Any) -> Any:
    return sharding._device_assignment[0].client


def device_ids(sharding: Any) -> tuple[int, ...]:
    return tuple([device.id for device in sharding._device_assignment])


def describe_array(shape: Sequence[int], dtype: Any, sharding: Any) -> dict[str, Any]:
    tiling = sharding._to_xla_hlo_sharding(len(shape)).to_proto().SerializeToString()
    return {
        "shape": list(shape),
        "dtype": dtype.name,
        "devices": {"device_ids": device_ids(sharding)},
        "memory_kind": sharding.memory_kind,
        "tiling": base64.b64encode(tiling).decode(),
    }
