"""A real head and real executors in one process. A seed picks whose message is delivered next."""

import collections
import concurrent.futures
import dataclasses
import random
import threading
import time
import types

import numpy as np
import raw
from processes import wait_until

from pathways_plugin.cluster import messages, wire_format
from pathways_plugin.cluster.head.driver import ClusterDriver
from pathways_plugin.cluster.head.layout import Layout
from pathways_plugin.cluster.head.sequencer import Sequencer
from pathways_plugin.cluster.head.workers import Workers
from pathways_plugin.cluster.worker import spill_file, spilling
from pathways_plugin.cluster.worker.executor import Executor
from pathways_plugin.cluster.worker.peers import Inbox
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.common.specs import ArraySpec
from pathways_plugin.runtime.cache import ProgramCache
from pathways_plugin.runtime.interface import Source
from pathways_plugin.runtime.machine import Machine

RANKS, RANK_OF, SIZE = (0, 1), (0, 0, 1, 1), 8
LOST = StatusError(Code.DATA_LOSS, "gone")


def spec(devices, is_split=False, size=SIZE):
    if not is_split or len(devices) == 1:
        return ArraySpec(raw.FLOAT, (size,), (size,), devices, "device", b"")
    shard = (size // len(devices),)
    return ArraySpec(raw.FLOAT, (size,), shard, devices, "device", raw.tiles(len(devices)))


def add_one(machine, device):
    program = raw.compile_fields(lambda x: x + 1, (SIZE,))["program"]["data"]
    return Source(program, machine.default_options, (device,))


def machines_of(devices):
    """Two workers with two of those CPU devices each."""

    def machine(rank):
        own = [d if RANK_OF[i] == rank else None for i, d in enumerate(devices)]
        return Machine(devices[0].client, ProgramCache(2**26), None, rank, own)

    return list(map(machine, RANKS))


class Worker:
    """One device process."""

    def __init__(self, cluster, rank):
        self.rank, self.is_dead, self.has_spilled = rank, False, threading.Event()
        self.told_head, self._cluster = [], cluster
        self._file, job = cluster.spill_files[rank].fileno(), cluster.processes

        def send(to, key, value):
            self._send(to, (key, value), lambda message: job[to].inbox.deliver(*message))

        self.inbox = Inbox()
        self.executor = Executor(
            cluster.machines[rank],
            types.SimpleNamespace(rank=rank, inbox=self.inbox, send=send),
            RANK_OF,
            lambda message: self._send("head", message, self._reach_head),
            self._spill,
            lambda: spilling.restore(self.executor, self._file),
        )

    def send(self, frame):
        """From the head."""
        self._cluster.post(("head", self.rank), frame, self._take)

    def _take(self, batch):
        if not self.is_dead:
            self.executor.handle(batch)

    def _send(self, to, value, deliver):
        if not self.is_dead:
            self._cluster.post((self.rank, to), wire_format.frame(value), deliver)

    def _reach_head(self, message):
        if isinstance(message, messages.Answer):
            self._cluster.sequencer.take_answer(self.rank, message)
        else:
            self.told_head.append(message)

    def _spill(self):
        spill = spilling.SpillWriter(self.executor)
        threading.Thread(
            target=lambda: (spill.write(self._file, lambda: None), self.has_spilled.set())
        ).start()


class Cluster:
    def __init__(self, machines, seed):
        self.machines, self._rng = machines, random.Random(seed)
        self.spill_files = [open(spill_file.new(), "r+b") for _ in RANKS]  # noqa: SIM115
        self.sequencer, self._job = Sequencer(), 0
        whole = machines[0].platform
        two = dataclasses.replace(whole, devices=whole.devices[:2])
        workers = Workers(self.sequencer, Layout([two, two], RANKS), machines[0].default_options)
        self._channels = collections.defaultdict(collections.deque)  # Each keeps its order.
        self._is_over = False
        self.open()
        self._network = threading.Thread(target=self._deliver)
        self._network.start()
        self.driver = ClusterDriver(workers, lambda: None)

    def post(self, channel, frame, deliver):
        self._channels[channel].append((b"".join(frame), deliver))

    def _deliver(self):
        while not self._is_over:
            self.sequencer.drain()
            if waiting := [queue for queue in self._channels.copy().values() if queue]:
                queue = self._rng.choice(waiting)
                wire_format.FrameReader(queue[0][1]).feed(queue[0][0])
                queue.popleft()
            else:
                time.sleep(0.0005)

    def open(self):
        self.processes, self._job = {}, self._job + 1
        self.processes.update({rank: Worker(self, rank) for rank in RANKS})
        self.sequencer.open(self._job, self.processes)

    def spill(self, lose=None):
        """Ends the job, with or without a loss."""
        if lose is not None:
            self.processes[lose].is_dead = True
            self.sequencer.lose((lose,), LOST)
        survivors = tuple(rank for rank in RANKS if rank != lose)
        self.sequencer.spill(survivors)
        for rank in survivors:
            assert self.processes[rank].has_spilled.wait(60), "a worker did not spill"
        wait_until(lambda: not any(self._channels.copy().values()))
        if lose is not None:
            self.spill_files[lose].truncate(0)

    def put(self, values, to):
        parts = np.split(values, len(to.devices)) if to.tiling else [values] * len(to.devices)
        return self.driver.put(to, parts)

    def read(self, array, of):
        fetched, ended = [], concurrent.futures.Future()
        self.driver.fetch(
            [(array, of)], 1, range(len(of.devices)), fetched.extend, ended.set_result
        )
        if error := ended.result(60):
            raise error
        shards = [np.frombuffer(shard, of.dtype) for shard in fetched[0]]
        if of.tiling:
            return np.concatenate(shards).tolist()
        assert len({shard.tobytes() for shard in shards}) == 1
        return shards[0].tolist()

    def close(self):
        self._is_over = True
        self._network.join()
        for file in self.spill_files:
            file.close()
