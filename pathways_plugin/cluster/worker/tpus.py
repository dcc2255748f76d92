"""Refuses TPUs that span hosts.

libtpu opens a slice only when all its hosts do so together, and numbers their processes itself. A
worker opens its devices alone to describe them, and again in jobs whose members and order vary.
"""

from collections.abc import Mapping

from pathways_plugin.common.errors import SetupError

_HOST_LISTS = ("TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES")


def refusal(finding: str) -> SetupError:
    return SetupError(
        f"TPUs on several hosts are not supported, and {finding}. Run `pathways serve` on a TPU "
        "of one host, or confine this host to its own chips with TPU_PROCESS_BOUNDS=1,1,1 and "
        "TPU_CHIPS_PER_PROCESS_BOUNDS."
    )


def check_before_opening(platform: str | None, environment: Mapping[str, str]) -> None:
    """Opening such a TPU would wait for its other hosts."""
    platforms = platform or environment.get("JAX_PLATFORMS", "")
    if platforms and "tpu" not in platforms and "proxy" not in platforms:
        return
    if environment.get("TPU_PROCESS_BOUNDS") != "1,1,1":
        for name in _HOST_LISTS:
            if (hosts := len(environment.get(name, "").strip(",").split(","))) > 1:
                raise refusal(f"{name} names {hosts} hosts")
