"""Divides one machine's GPUs among its processes, as each would otherwise open them all."""

from collections.abc import Mapping, Sequence

from pathways_plugin.common.address import TcpAddress
from pathways_plugin.common.errors import SetupError

_VARIABLES = {"cuda": "CUDA_VISIBLE_DEVICES", "rocm": "HIP_VISIBLE_DEVICES"}
_INTERFACE = "NCCL_SOCKET_IFNAME"
WITHOUT_PREALLOCATION = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

# NCCL refuses two ranks on one GPU of one host. So each worker claims to be a host, and they talk
# through sockets, without the links that only distinct GPUs have.
_HOST_ID = "NCCL_HOSTID"
_ON_A_SHARED_GPU = {
    "NCCL_NET": "Socket",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    **WITHOUT_PREALLOCATION,
}


def share(
    platform: str, ordinals: Sequence[int], rank: int, workers: int, environment: Mapping[str, str]
) -> dict[str, str]:
    """The variables that leave a worker its part of the devices that it can open now."""
    count = len(ordinals)
    if workers < 2 or platform not in _VARIABLES:
        return {}
    if workers > count and workers % count == 0:
        own = only(platform, [ordinals[rank * count // workers]], environment)
        return {**own, **_ON_A_SHARED_GPU, _HOST_ID: f"pathways-worker-{rank}"}
    if count % workers:
        raise SetupError(
            f"--local-workers {workers} cannot have equal shares of this machine's GPUs, of which "
            f"it sees {count}. Choose a number that divides that, or a multiple of it, or add "
            "--platform cpu."
        )
    each = count // workers
    return only(platform, ordinals[rank * each : (rank + 1) * each], environment)


def only(platform: str, indices: Sequence[int], environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that leave a process just those of the devices that it sees now."""
    if not indices or platform not in _VARIABLES:
        return {}
    variable = _VARIABLES[platform]
    names = environment[variable].split(",") if variable in environment else range(max(indices) + 1)
    return {variable: ",".join(str(names[index]) for index in indices)}


def can_divide(platform: str) -> bool:
    return platform == "cpu" or platform in _VARIABLES


def is_shared(own_variables: Mapping[str, str]) -> bool:
    """Whether `share`, which gave these, put other workers on the same GPU."""
    return _HOST_ID in own_variables


def network(address: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Keeps NCCL on loopback if the worker is. By itself it would listen on another interface."""
    is_local = TcpAddress(address, 0).is_local
    return {_INTERFACE: "lo"} if is_local and _INTERFACE not in environment else {}
