"""Sends plugin programs through jaxlib's client.

A plugin program is a request of ours, in JSON, that jaxlib "compiles" and "executes" like any other
program. So it keeps its place among the session's requests, and can take and give arrays.
"""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax._src import util
from jax._src.interpreters import pxla
from jax._src.lib import _jax

from pathways_plugin.compat import default_layouts


def cache_programs(function: Callable[..., Any]) -> Any:
    """An `lru_cache` that `jax.clear_caches()` empties, as a program keeps its client alive."""
    return util.cache(trace_context_in_key=False)(function)


class PluginExecutable:
    """Dropping it frees whatever the program holds on the server."""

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

    @default_layouts.fetched_for_results
    def start(self, *arguments: Any) -> list[Any]:
        """Does not wait. A failure reaches whoever reads the outputs."""
        results = self._executable.execute_sharded(arguments)
        return results.consume_with_handlers(self._handlers) if self._handlers else []

    @default_layouts.fetched_for_results
    def start_with_token(self, *arguments: Any) -> tuple[list[Any], Any]:
        """Also gives a token, which is ready when the program has ended."""
        results = self._executable.execute_sharded(arguments, with_tokens=True)
        return results.consume_with_handlers(self._handlers), results.consume_token()

    def run(self, *arguments: Any) -> list[Any]:
        """Waits for the program's end, and raises if it failed."""
        outputs, token = self.start_with_token(*arguments)
        token.block_until_ready()
        return outputs

    def cost_analysis(self) -> dict[str, Any]:
        """A query's answer comes back this way."""
        return dict(self._executable.cost_analysis())


def client_of(sharding: Any) -> Any:
    return sharding._device_assignment[0].client


def device_ids(sharding: Any) -> tuple[int, ...]:
    return tuple([device.id for device in sharding._device_assignment])


def distinct_tiles(sharding: Any, shape: Sequence[int]) -> tuple[list[Any], list[int], list[int]]:
    """The index of each distinct tile in the array; the position of the first device that has each;
    and for each device, the number of its tile."""
    by_device = sharding.devices_indices_map(shape)
    indices = [by_device[device] for device in sharding._device_assignment]
    numbers: dict[str, int] = {}  # Slices cannot be hashed before Python 3.12.
    tile_of_device = [numbers.setdefault(repr(index), len(numbers)) for index in indices]
    holders = [tile_of_device.index(number) for number in numbers.values()]
    return [indices[position] for position in holders], holders, tile_of_device


def describe_array(shape: Sequence[int], dtype: Any, sharding: Any) -> dict[str, Any]:
    tiling = sharding._to_xla_hlo_sharding(len(shape)).to_proto().SerializeToString()
    return {
        "shape": list(shape),
        "dtype": dtype.name,
        "devices": {"device_ids": device_ids(sharding)},
        "memory_kind": sharding.memory_kind,
        "tiling": base64.b64encode(tiling).decode(),
    }
