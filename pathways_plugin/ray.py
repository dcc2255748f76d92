"""Starts a cluster in a placement group of the Ray cluster that this process is connected to."""

import contextlib
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pathways_plugin.client import probe
from pathways_plugin.common import config
from pathways_plugin.common.address import Endpoint, TcpAddress
from pathways_plugin.deploy import restarts

__all__ = ["Cluster", "start"]


class Cluster:
    """It lasts until `stop`, the end of a `with` block, or the end of the Ray job.

    Attributes:
        target: the value for JAX_BACKEND_TARGET.
        token: the value for PATHWAYS_TOKEN.
    """

    def __init__(self, group: Any, token: str) -> None:
        self.target, self.token = "", token
        self._group, self._actors = group, list[Any]()
        self._is_in_use = False

    def use(self) -> None:
        """Points this process's JAX at it. Call it before JAX first uses a device."""
        import jax

        os.environ[config.TOKEN] = self.token
        jax.config.update("jax_platforms", "proxy")
        jax.config.update("jax_backend_target", self.target)
        self._is_in_use = True

    def stop(self) -> None:
        if self._is_in_use:
            with contextlib.suppress(ImportError, AttributeError):  # A new JAX is only noisier.
                from pathways_plugin.compat.patches import quiet

                quiet.from_now_on()
        remove_placement_group(self._group)

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()


def start(
    workers: int,
    resources: Mapping[str, float] | None = None,
    *,
    slices: int = 1,
    serve_flags: Sequence[str] = (),
    timeout: float = 300,
) -> Cluster:
    """Returns once every worker is ready. A worker that dies is started again.

    Args:
        workers: how many.
        resources: what each reserves, such as {"GPU": 8}. The default is one CPU.
        slices: how many equal groups they form.
        serve_flags: more flags for `pathways serve`.
        timeout: the seconds to wait for the resources, and again for the workers.
    """
    if min(workers, slices) < 1 or workers % slices:
        raise ValueError(f"{workers} workers do not make {slices} equal slices.")
    bundle = dict(resources or {"CPU": 1})
    group = placement_group([bundle] * workers, strategy="SPREAD")
    cluster = Cluster(group, secrets.token_urlsafe(24))

    def actor(
        kind: type, index: int, needs: dict[str, float], *arguments: Any, **options: Any
    ) -> Any:
        strategy = PlacementGroupSchedulingStrategy(group, index)
        options |= {"num_cpus": needs.pop("CPU", 0), "num_gpus": needs.pop("GPU", 0)}
        options |= {"memory": needs.pop("memory", None), "resources": needs}
        made = ray.remote(kind).options(scheduling_strategy=strategy, **options)
        cluster._actors.append(made.remote(cluster.token, *arguments))
        return cluster._actors[-1]

    try:
        if not group.wait(timeout):
            raise TimeoutError(
                f"Ray found no room for {workers} x {bundle} in {timeout:g} s. It has "
                f"{ray.available_resources()} free."
            )
        flags = ["--workers", str(workers), "--slices", str(slices), *serve_flags]
        address = ray.get(actor(_Head, 0, {}, flags).address.remote(), timeout=timeout)
        cluster.target = f"grpc://{address}"
        for rank in range(workers):
            actor(_Worker, rank, dict(bundle), cluster.target, rank, max_restarts=-1)
        probe.check_welcome(Endpoint(address, cluster.token), time.monotonic() + timeout)
    except BaseException:
        cluster.stop()
        raise
    return cluster


class _Head:
    def __init__(self, token: str, flags: Sequence[str]) -> None:
        host = ray.util.get_node_ip_address()
        with socket.create_server((host, 0)) as free:
            self._address = TcpAddress(host, free.getsockname()[1])
        # The workers' own traffic is unencrypted in any case, as Ray's is by default.
        self._process = subprocess.Popen(
            restarts.command("serve", "--listen", str(self._address), "--insecure", *flags),
            env={**os.environ, config.TOKEN: token},
        )

    def address(self) -> TcpAddress:
        while self._process.poll() is None:
            with (
                contextlib.suppress(OSError),
                socket.create_connection((self._address.host, self._address.port)),
            ):
                return self._address
            time.sleep(0.1)
        raise RuntimeError("`pathways serve` could not start. Its message is in Ray's logs.")


class _Worker:
    def __init__(self, token: str, head: str, rank: int) -> None:
        arguments = [
            "--head",
            head,
            "--rank",
            str(rank),
            "--address",
            ray.util.get_node_ip_address(),
        ]
        self._restarter = restarts.Restarter(arguments, {**os.environ, config.TOKEN: token})
