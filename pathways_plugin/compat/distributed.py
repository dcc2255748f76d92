"""Forms a `jax.distributed` job with XLA's failure detection off, since the head does that."""

from collections.abc import Sequence
from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax

# XLA would end every process once one had missed its heartbeats.
_NEVER_SECONDS = 10**8
_JOIN_SECONDS = 120


def start_coordinator(address: str, size: int) -> Any:
    """Gives the service, which has a `shutdown` method."""
    return _jax.get_distributed_runtime_service(
        address, size, heartbeat_timeout=_NEVER_SECONDS, shutdown_timeout=1, recoverable=True
    )


def join(coordinator: str, index: int, size: int, own_address: str) -> None:
    """Call it before any backend has started."""
    client = _jax.get_distributed_runtime_client(
        coordinator,
        index,
        init_timeout=_JOIN_SECONDS,
        heartbeat_timeout=_NEVER_SECONDS,
        shutdown_on_destruction=False,
    )
    client.connect()
    state = distributed.global_state
    state.client, state.process_id, state.num_processes = client, index, size
    state.coordinator_address = coordinator
    # JAX's own factory would let Gloo listen on whatever the host's name resolves to.
    gloo = _jax.make_gloo_tcp_collectives(client, hostname=own_address)
    xla_bridge.register_backend_factory(
        "cpu", lambda: xla_bridge.make_cpu_client(gloo), fail_quietly=False
    )


def count_as_a_host() -> None:
    """Call it after `join`, or XLA assumes NVLink between the GPUs of one machine's processes."""
    distributed.global_state.partition_index = distributed.global_state.process_id


def devices_by_process(platform: str | None, size: int) -> Sequence[list[Any]]:
    grouped: list[list[Any]] = [[] for _ in range(size)]
    for device in sorted(jax.devices(platform), key=lambda device: device.id):
        grouped[device.process_index].append(device)
    return grouped
