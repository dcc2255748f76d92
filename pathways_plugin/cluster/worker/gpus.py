"""Divides one machine's GPUs among its processes, as each would otherwise open them all."""

from collections.abc import Mapping, Sequence

from pathways_plugin.common.errors import SetupError

_VARIABLES = {"cuda": "CUDA_VISIBLE_DEVICES", "rocm": "HIP_VISIBLE_DEVICES"}


def share(
    platform: str, count: int, rank: int, workers: int, environment: Mapping[str, str]
) -> dict[str, str]:
    """The variables that leave a worker its part of the `count` devices that it sees now."""
    if workers < 2 or platform not in _VARIABLES:
        return {}
    if count % workers:
        raise SetupError(
            f"--local-workers {workers} cannot have equal shares of this machine's GPUs, of which "
            f"it sees {count}. Choose a number that divides that, or add --platform cpu."
        )
    each = count // workers
    return only(platform, range(rank * each, (rank + 1) * each), environment)


def only(platform: str, indices: Sequence[int], environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that leave a process just those of the devices that it sees now."""
    if not indices or platform not in _VARIABLES:
        return {}
    variable = _VARIABLES[platform]
    names = environment[variable].split(",") if variable in environment else range(max(indices) + 1)
    return {variable: ",".join(str(names[index]) for index in indices)}


def can_divide(platform: str) -> bool:
    return platform == "cpu" or platform in _VARIABLES
