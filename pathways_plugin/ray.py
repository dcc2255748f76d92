"""Starts a head and its workers on the Ray cluster that this process is connected to."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from pathways_plugin.common import config, credentials
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.logs import logger
from pathways_plugin.deploy import sealing
from pathways_plugin.deploy.head_process import HeadProcess
from pathways_plugin.deploy.restarts import Restarter

__all__ = ["Cluster", "start"]

_POLL_SECONDS = 0.5
_ROUNDING = 1e-6  # 0.3 / 0.1 is a little under 3.


class Cluster:
    """It lasts until `stop`, the end of a `with` block, or the end of the Ray job.

    Attributes:
        target: the value for JAX_BACKEND_TARGET.
        token: the value for PATHWAYS_TOKEN.
    """

    def __init__(self, group: Any) -> None:
        self.target = self.token = ""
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
                from pathways_plugin.client.patches import quiet

                quiet.from_now_on()
        for actor in self._actors:
            ray.kill(actor)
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
    cluster = Cluster(placement_group([bundle] * workers, strategy="SPREAD"))
    try:
        _wait_for_room(cluster._group, workers, bundle, timeout)
        # Losing this process's node ends the session in any case. Losing a worker's need not.
        # Ray ignores a soft affinity for an actor that reserves nothing.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        flags = ["--workers", str(workers), "--slices", str(slices)]
        if not (bundle.get("GPU") or bundle.get("TPU")):
            flags += ["--platform", "cpu"]  # Ray does not hide GPUs from an actor that has none.
        head = _actor(_Head, {}, scheduling_strategy=here).remote([*flags, *serve_flags])
        cluster._actors.append(head)
        cluster.target = ray.get(head.target.remote(), timeout=timeout)
        cluster.token = _token_of(head, timeout)
        for rank in range(workers):
            place = PlacementGroupSchedulingStrategy(cluster._group, rank)
            worker = _actor(_Worker, bundle, scheduling_strategy=place, max_restarts=-1)
            cluster._actors.append(worker.remote(head, cluster.target, rank, timeout))
        _wait_for_workers(head, cluster._actors[1:], timeout)
    except BaseException:
        cluster.stop()
        raise
    return cluster


def _actor(kind: type, needs: Mapping[str, float], **options: Any) -> Any:
    rest = dict(needs)
    options |= {"num_cpus": rest.pop("CPU", 0), "num_gpus": rest.pop("GPU", 0)}
    return ray.remote(kind).options(memory=rest.pop("memory", None), resources=rest, **options)


def _wait_for_room(group: Any, workers: int, bundle: Mapping[str, float], timeout: float) -> None:
    """Ray does not say whether it has an autoscaler, so too small a cluster may yet grow."""
    if shortage := _shortage(workers, bundle):
        logger.warning("%s Waiting up to %g s for more nodes.", shortage, timeout)
    if not ray.wait([group.ready()], timeout=timeout)[0]:
        free = ray.available_resources()
        reason = _shortage(workers, bundle) or (
            f"Other work holds what {workers} x {bundle} need: Ray has "
            f"{ {name: free.get(name, 0) for name in bundle} } free."
        )
        raise TimeoutError(f"{reason} Gave up after {timeout:g} s. Ask for less, or add nodes.")


def _shortage(workers: int, bundle: Mapping[str, float]) -> str:
    """Says why the nodes could not hold the workers even if they were idle, if that is so."""
    needs = {name: amount for name, amount in bundle.items() if amount}
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(
        int(min(node.get(name, 0) / amount for name, amount in needs.items()) + _ROUNDING)
        for node in nodes
    )
    if room >= workers:
        return ""
    total = {name: sum(node.get(name, 0) for node in nodes) for name in needs}
    return (
        f"The Ray cluster has room for {room} of the {workers} workers. Each needs {needs} on one "
        f"node, and its {len(nodes)} nodes have {total} in all."
    )


def _wait_for_workers(head: Any, workers: Sequence[Any], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    checks = {worker.has_exited.remote(): rank for rank, worker in enumerate(workers)}
    while not ray.get(head.is_ready.remote(_POLL_SECONDS), timeout=timeout):
        for check in ray.wait(list(checks), num_returns=len(checks), timeout=0)[0]:
            rank = checks.pop(check)
            if ray.get(check):
                raise SetupError(f"Worker {rank} could not start. Its message is in Ray's logs.")
            checks[workers[rank].has_exited.remote()] = rank
        if time.monotonic() > deadline:
            raise SetupError(
                f"The workers were not all ready in {timeout:g} s. See Ray's logs, or raise "
                "`timeout`."
            )


def _token_of(head: Any, timeout: float) -> str:
    """It is sealed, as Ray does not encrypt an actor's arguments or results."""
    keys = sealing.KeyPair()
    return keys.unseal(ray.get(head.sealed_token.remote(keys.public), timeout=timeout))


class _Head:
    def __init__(self, flags: Sequence[str]) -> None:
        self._token = credentials.new_token()
        environment = {**os.environ, config.TOKEN: self._token}
        self._head = HeadProcess(ray.util.get_node_ip_address(), flags, environment)

    def target(self) -> str:
        return self._head.target

    def sealed_token(self, public_key: str) -> str:
        return sealing.seal(self._token, public_key)

    def is_ready(self, seconds: float) -> bool:
        return self._head.is_ready(seconds)


class _Worker:
    def __init__(self, head: Any, target: str, rank: int, timeout: float) -> None:
        token = _token_of(head, timeout)
        arguments = ["--head", target, "--rank", str(rank)]
        arguments += ["--address", ray.util.get_node_ip_address()]
        self._restarter = Restarter(arguments, {**os.environ, config.TOKEN: token})

    def has_exited(self) -> bool:
        return self._restarter.exits > 0
