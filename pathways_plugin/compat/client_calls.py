"""The custom calls by which a program reaches back into the Python process that lowered it.

Host callbacks run with the program. The other two are compiler hooks: they run while XLA partitions
it, and the client's program names them by an address that means nothing on the server.
"""

import functools
import itertools
import re
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from jax._src import xla_bridge
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir

from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.specs import DType, Shape
from pathways_plugin.compat import hook_codec

AskClient = Callable[[str, bytes], bytes]  # Calls a compiler hook in the client, by name.
ResultTypes = list[tuple[DType, Shape] | None]  # None stands for a token.

_HOST_CALLBACKS = tuple(
    f"xla_ffi_{partitioned}python_{platform}_callback"
    for partitioned in ("", "partitioned_")
    for platform in ("cpu", "gpu")
)
_INSPECT, _PARTITION = "InspectSharding", "CustomSPMDPartitioning"
# How jaxlib names every custom call that runs a Python function. Each holds an address in the
# client, or an index into its functions, so one that we do not serve would crash the server.
_CALLS_PYTHON = re.compile(rb"xla_\w{0,40}python\w{0,40}callback")
_REMOTE_PARTITION = "PathwaysClientPartitioning"

_partition_rules: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
_rule_numbers = itertools.count()


def may_be_in(artifact: bytes) -> bool:
    hooks = (name.encode() in artifact for name in (_INSPECT, _PARTITION))
    return any(hooks) or _CALLS_PYTHON.search(artifact) is not None


class ClientCalls:
    """Finds them in a module, and points the hooks at `ask`. Keep it until compiling ends."""

    def __init__(self, module: Any, ask: AskClient) -> None:
        self.callback_results: dict[int, ResultTypes] = {}
        self.hooks: list[Callable[..., Any]] = []
        self._ask, self._unknown = ask, set[str]()
        with module.context:
            module.operation.walk(self._visit)
        if self._unknown:
            raise StatusError(
                Code.UNIMPLEMENTED,
                f"The custom call {', '.join(sorted(self._unknown))} points into the client's "
                "process, and this server cannot forward it. Use jax.pure_callback or io_callback, "
                "or a newer pathways-plugin in the client.",
            )

    def _visit(self, op: Any) -> Any:
        if op.name == "stablehlo.custom_call":
            target = op.attributes["call_target_name"].value
            if target in _HOST_CALLBACKS:
                self._note_callback(op)
            elif target == _INSPECT:
                self._redirect_inspection(op)
            elif target == _PARTITION:
                self._redirect_partitioning(op)
            elif _CALLS_PYTHON.match(target.encode()):
                self._unknown.add(target)
        return ir.WalkResult.ADVANCE

    def _note_callback(self, op: Any) -> None:
        name = "mhlo.backend_config" if "mhlo.backend_config" in op.attributes else "backend_config"
        index = op.attributes[name]["index"].value
        self.callback_results[index] = [_result_type(result.type) for result in op.results]

    def _redirect_inspection(self, op: Any) -> None:
        inspect = functools.partial(self._forwarder(op), hook_codec.INSPECT)
        self.hooks.append(inspect)
        address = xla_client.encode_inspect_sharding_callback(inspect)
        op.attributes["backend_config"] = ir.StringAttr.get(address)

    def _redirect_partitioning(self, op: Any) -> None:
        _register_partitioner()
        number = str(next(_rule_numbers))
        _partition_rules[number.encode()] = rule = self._forwarder(op)
        self.hooks.append(rule)
        op.attributes["backend_config"] = ir.StringAttr.get(number)
        op.attributes["call_target_name"] = ir.StringAttr.get(_REMOTE_PARTITION)

    def _forwarder(self, op: Any) -> Callable[..., Any]:
        ask, key = self._ask, op.attributes["backend_config"].value_bytes
        return lambda hook, *values: hook_codec.load(ask(hook, hook_codec.dump([*values, key])))


def _result_type(kind: Any) -> tuple[DType, Shape] | None:
    if not isinstance(kind, ir.RankedTensorType):
        return None
    dtypes = (np.dtype(dtype) for dtype in mlir._dtype_to_ir_type)
    matches = (d for d in dtypes if mlir.dtype_to_ir_type(d) == kind.element_type and d.itemsize)
    return next(matches), tuple(kind.shape)


@functools.cache
def _register_partitioner() -> None:
    def forward(hook: str) -> Callable[..., Any]:
        return lambda *arguments: _partition_rules[arguments[-1]](hook, *arguments[:-1])

    register = functools.partial(
        xla_client.register_custom_call_partitioner,
        name=_REMOTE_PARTITION,
        prop_user_sharding=forward(hook_codec.PROPAGATE),
        partition=forward(hook_codec.PARTITION),
        infer_sharding_from_operands=forward(hook_codec.INFER),
        can_side_effecting_have_replicated_sharding=True,
    )
    register()
    xla_bridge.register_plugin_callbacks(register)  # GPU and TPU compilers have their own tables.
