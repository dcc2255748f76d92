"""The process that has a worker's devices for as long as one job lasts.

Its arguments are two descriptors: a socket on which it trades JSON lines with its supervisor, and
the memory in which arrays are parked. It exits with 0 only when it has parked them.
"""

import base64
import faulthandler
import gc
import json
import os
import pathlib
import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from absl import flags

from pathways_plugin.cluster import frames as cluster
from pathways_plugin.cluster.frames import Message
from pathways_plugin.cluster.worker import gpus, peers, spilling
from pathways_plugin.cluster.worker.executor import Executor
from pathways_plugin.cluster.worker.inbox import Mailbox
from pathways_plugin.cluster.worker.launch_vote import Gangs
from pathways_plugin.common import address, parent_watch
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import SetupError, StatusError
from pathways_plugin.common.storage import Roots
from pathways_plugin.compat import devices, distributed
from pathways_plugin.rpc import client as rpc
from pathways_plugin.rpc import framing
from pathways_plugin.runtime import opening
from pathways_plugin.runtime.machine import Machine


def main(control: socket.socket, parked: int) -> NoReturn:
    lines = control.makefile()

    def tell(**message: Any) -> None:
        control.sendall(json.dumps(message).encode() + b"\n")

    try:
        settings = json.loads(lines.readline())
        if settings["describe"]:
            tell(say="describe", **_describe_own_share(settings))
        try:
            listener = peers.listen(settings["address"])
        except OSError as error:
            raise SetupError(f"Cannot listen on --address {settings['address']}: {error}") from None
        tell(say="standby", port=listener.getsockname()[1])
        job = json.loads(lines.readline() or os._exit(1))
        _or_die(lambda: lines.readline() or os._exit(1))  # The supervisor is gone.
        _serve(settings, job, listener, parked)
    except SetupError as error:
        tell(say="failed", why=str(error))
    os._exit(1)


def _describe_own_share(settings: dict[str, Any]) -> dict[str, Any]:
    found = _describe(settings)
    rank, workers = settings["rank"], settings["local_workers"]
    if share := gpus.share(found["platform"], found["count"], rank, workers, os.environ):
        os.environ.update(share)
        found = _describe(settings)
    return {**found, "environment": share}


def _describe(settings: dict[str, Any]) -> dict[str, Any]:
    """In a fork, as this process can open its devices only as a member of a job."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
            backend = devices.open_backend(settings["platform"], settings["cpu_devices"])
            opening.preload(settings["preload"])
            platform = devices.describe(backend, devices.colocated_cpus(backend))
            pickled = pickle.dumps((platform, devices.default_compile_options()))
            found = {"platform": platform.name, "count": len(platform.devices)}
            found["devices"] = base64.b64encode(pickled).decode()
        except Exception as error:
            found = {"why": str(error)}
        with open(writer, "w") as pipe:
            json.dump(found, pipe)
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        found = json.loads(pipe.read() or '{"why": "Opening the devices crashed."}')
    os.waitpid(pid, 0)
    if "why" in found:
        raise SetupError(found["why"])
    return dict(found)


def _open_machine(settings: dict[str, Any], job: dict[str, Any]) -> tuple[Machine, list[int]]:
    """Also gives the rank of each device's worker."""
    ranks, count, name = [peer[0] for peer in job["peers"]], job["count"], job["platform"]
    os.environ.update(job["environment"])
    if name != "cpu":
        # Or a compile on some of the workers would wait for the others to share its autotuning.
        os.environ["XLA_FLAGS"] = os.getenv("XLA_FLAGS", "") + " --xla_gpu_shard_autotuning=false"
    coordinator = address.TcpAddress(settings["head_host"], job["coordinator_port"])
    distributed.join(str(coordinator), ranks.index(job["rank"]), len(ranks), settings["address"])
    platforms = [name] if name == "cpu" else [name, "cpu"]
    backend = devices.open_backend(",".join(platforms), count)
    opening.preload(settings["preload"])
    everything: list[Any] = []
    for platform in platforms:
        present = dict(
            zip(ranks, distributed.devices_by_process(platform, len(ranks)), strict=True)
        )
        everything += [
            d for rank in range(job["workers"]) for d in present.get(rank, [None] * count)
        ]
    cache = opening.new_cache(settings["cache_dir"] and pathlib.Path(settings["cache_dir"]))
    machine = Machine(
        backend, cache, Roots(job["roots"], are_checked=True), job["rank"], everything
    )
    return machine, [index // count % job["workers"] for index in range(len(everything))]


def _serve(
    settings: dict[str, Any], job: dict[str, Any], listener: socket.socket, parked: int
) -> NoReturn:
    machine, rank_of = _open_machine(settings, job)
    sending, has_parked = threading.Lock(), threading.Event()

    def tell_head(message: Message) -> None:
        parts = cluster.frame(message)
        with sending:
            for chunk in cluster.chunks(parts):
                head.send(framing.as_chunk(chunk))

    def cut_off(rank: int, error: StatusError) -> None:
        tell_head(("cut_off", rank, error))

    mailbox, addresses = Mailbox(), {rank: (host, port) for rank, host, port in job["peers"]}
    others = peers.Peers(job["rank"], listener, addresses, job["secret"].encode(), mailbox, cut_off)
    gangs = Gangs(others, mailbox, lambda: tell_head(("jammed",)))
    executor = Executor(machine, gangs, rank_of, tell_head)

    def park(plan: spilling.Parking) -> None:
        plan.finish(parked)
        others.close()
        has_parked.set()
        head.send(b"", last=True)  # The head ends the call once it has read everything.

    def start_parking() -> None:
        plan = spilling.Parking(executor)
        _or_die(lambda: park(plan))

    executor.handlers |= {"park": start_parking, "open": lambda: os.ftruncate(parked, 0)}
    spilling.restore(executor, parked)
    gc.freeze()
    gc.enable()
    endpoint = Endpoint(address.parse_listening(settings["head"], "The head"), settings["token"])
    frames = cluster.FrameReader(executor.handle)
    try:
        head = rpc.SharedStream(
            endpoint, cluster.WORK_METHOD, {cluster.TICKET_HEADER: job["ticket"]}, True
        )
        while True:
            frames.feed(head.receive())
    except StatusError:
        os._exit(0 if has_parked.is_set() else cluster.HEAD_IS_GONE)


def _or_die(work: Callable[[], object]) -> None:
    """On a thread. An error of ours ends the process, which the head reports, instead of a hang."""

    def run() -> None:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=run, daemon=True).start()


if __name__ == "__main__":
    parent_watch.end_with_parent()
    faulthandler.enable()
    flags.FLAGS.mark_as_parsed()
    try:
        main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
