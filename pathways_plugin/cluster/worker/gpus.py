"""Divides one machine's GPUs among its local workers, as each would otherwise open them all."""

from collections.abc import Mapping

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
    variable, each = _VARIABLES[platform], count // workers
    names = environment[variable].split(",") if variable in environment else range(count)
    return {variable: ",".join(map(str, names[rank * each : (rank + 1) * each]))}
