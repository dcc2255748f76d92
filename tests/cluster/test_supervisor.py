"""Real supervisors and the real membership service, with no sockets and no processes."""

import collections
import contextlib
import functools
import pickle
import random

import pytest
from pathways_plugin.cluster.head.members import Settings
from pathways_plugin.cluster.head.membership_service import MembershipService

from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster.wire_format import HEARTBEAT_SECONDS
from pathways_plugin.cluster.worker.supervisor import Devices, Options, Ready, Supervisor
from pathways_plugin.common.errors import Code, SetupError, StatusError
from pathways_plugin.common.specs import Device, Platform
from pathways_plugin.common.storage import Roots

TIMEOUT_SECONDS, PATIENCE_SECONDS = 5, 20
CPU = Platform("cpu", "", (Device(0, "cpu", "cpu", "cpu:0", "Cpu(id=0)", ("device",), {}),), {})
DEVICES = Devices("cpu", 1, pickle.dumps((CPU, b"")), {})


class World:
    """Events wait in channels. Each keeps its order, and the seed picks which goes next."""

    def __init__(self, workers, slices, seed=0):
        self.rng, self.channels = random.Random(seed), collections.defaultdict(collections.deque)
        settings = Settings(workers, slices, TIMEOUT_SECONDS, "", Roots(), preload=["heads"])
        self.head = MembershipService(settings, self, lambda layout, options: None)
        self.head._coordinator.restart = lambda processes: 1
        self.workers, self.everyone, self.job, self.has_arrays = [], [], {}, set()

    def add_worker(self, **options):
        self.workers.append(Worker(self, **options))
        self.everyone.append(self.workers[-1])
        return self.workers[-1]

    def run(self, steps=10**4):
        for _ in range(steps):
            if waiting := [channel for channel in self.channels.values() if channel]:
                self.rng.choice(waiting).popleft()()
            elif steps > 100:
                return

    def tick(self, count=1):
        for _ in range(count):
            self.head.on_tick()
            for worker in self.workers:
                worker.tell(Supervisor.on_tick)
            self.run()

    def states(self):
        return [row["state"] for row in self.head.report()]

    # The sequencer's part:

    def open(self, job, processes):
        for rank in self.has_arrays:
            assert processes[rank].arrays == rank, "a worker whose slice stayed up lost its arrays"
        for rank, process in processes.items():
            assert rank in self.has_arrays or process.arrays is None, "lost arrays came back"
            process.arrays = rank
        self.job, self.has_arrays = processes, set(processes)

    def spill(self, ranks):
        for rank in ranks:
            self.channels[self.job[rank]].append(self.job[rank].spill)

    def settling(self, survivors):
        return contextlib.nullcontext()

    def lose(self, ranks, error, stay_down):
        self.has_arrays -= set(ranks)


class Process:
    def __init__(self, worker, options):
        self.worker, self.options, self.events = worker, options, worker.world.channels[self]
        self.is_alive, self.is_stopped, self.job, self.arrays = True, False, None, None
        for message in [DEVICES] * (not options.devices) + [Ready(7)]:
            self.later(Supervisor.on_process_message, message)

    def later(self, event, argument):
        self.events.append(lambda: self.worker.tell(event, self, argument))

    def start_job(self, job):
        assert not any(other.job and other.is_alive for other in self.worker.processes)
        self.job, self.arrays = job, self.worker.spill_file
        self.events.append(self.attach)

    def attach(self):
        try:
            if self.is_alive:
                self.worker.world.head.attach(pb.Form.FromString(self.job.form).ticket, self)
        except StatusError:  # A newer command is on its way to the supervisor.
            pass

    def spill(self):
        if self.is_alive:
            self.worker.spill_file = self.arrays
            self.exit(0)

    def exit(self, status):
        if self.is_alive:
            self.is_alive = False
            self.later(Supervisor.on_process_exit, status)

    def is_frozen(self):
        return self.is_stopped

    def kill(self):
        self.exit(-9)

    def hang_up(self):
        pass


class Call:
    """A Join call, as the head sees it."""

    def __init__(self, worker):
        self.worker, self.is_open = worker, True
        self.up, self.down = (worker.world.channels[self, way] for way in ("up", "down"))

    def send(self, message):
        self.down.append(functools.partial(self.worker.tell, Supervisor.on_head_message, message))

    def hang_up(self, reason):
        self.fail(StatusError(Code.UNAVAILABLE, reason))

    def fail(self, error):
        if self.is_open:
            self.is_open = False
            self.down.append(functools.partial(self.worker.tell, Supervisor.on_head_error, error))

    def reach_head(self, message):
        try:
            if self.is_open:
                self.worker.world.head.receive(self, message)
        except StatusError as error:
            self.fail(error)


class Worker:
    """A supervisor's `Io`."""

    def __init__(self, world, **options):
        self.world, self.processes, self.spill_file = world, [], None
        self.ending, self.is_cut_off = None, False
        options = Options(None, "", "", "here", **options)
        self.supervisor = Supervisor(self, "HEAD", options, PATIENCE_SECONDS)
        self.tell(Supervisor.on_tick)

    def tell(self, event, *arguments):
        try:
            if not self.ending:
                event(self.supervisor, *arguments)
        except SetupError as error:
            self.stop(str(error))

    def offer_spill_file(self, address):
        return pb.Leaving(port=self.world.everyone.index(self))

    def fetch_spill_file(self, source):
        def fetch():
            self.spill_file = (other := self.world.everyone[source.offer.port]).spill_file
            self.send(pb.FromSupervisor(fetched=pb.Fetched(error=other.ending)))

        self.world.channels[self].append(fetch)

    def stop(self, reason="it was told to stop"):
        self.ending = reason
        self.supervisor.stop(reason)
        assert not any(process.is_alive for process in self.processes)

    def connect(self):
        self.call = Call(self)

    def send(self, message):
        if not self.is_cut_off:
            self.call.up.append(functools.partial(self.call.reach_head, message))

    def start_process(self, options):
        self.processes.append(Process(self, options))
        return self.processes[-1]

    def clear_spill_file(self):
        self.spill_file = None


def formed(workers, slices=1):
    world = World(workers, slices)
    for rank in range(workers):
        world.add_worker(rank=rank)
    world.run()
    assert world.states() == ["ready"] * workers
    return world


@pytest.mark.parametrize("seed", range(60))
def test_any_schedule_of_faults_keeps_survivors_arrays_and_ends_whole(seed):
    size, slices = [(1, 1), (2, 2), (4, 2), (3, 3), (6, 3)][seed % 5]
    world, spares = World(size, slices, seed), seed % 3

    def replace_the_dead():
        world.workers = [worker for worker in world.workers if not worker.ending]
        for _ in range(size + spares - len(world.workers)):
            world.add_worker()

    for _ in range(40):
        replace_the_dead()
        world.run(steps=world.rng.randrange(25 * size) % 100)
        worker = world.rng.choice(world.workers)
        fault = world.rng.choice(
            ["none", "stop", "crash", "stuck", "suspend", "resume", "drop", "warn"]
        )
        if fault == "stop" and not worker.ending:
            worker.stop("it was told to stop")
        elif fault == "crash" and worker.processes:
            world.rng.choice(worker.processes[-2:]).exit(-11)
        elif fault == "warn":
            worker.tell(Supervisor.on_warning)
        elif fault == "stuck":
            world.head.end_job(world.head._job, None)
        elif fault in ("suspend", "resume"):
            getattr(world.head, fault)()
        elif fault == "drop" and world.head.is_suspended:
            world.head.drop_arrays()
        if not world.head.has_devices():  # Then the manager would give them to another allotment.
            members = [member.supervisor.worker for member in world.head._members.values()]
            assert not any(p.job and p.is_alive for w in members for p in w.processes)
        for worker in world.workers:
            worker.tell(Supervisor.on_tick) if world.rng.random() < 0.2 else None
    world.head.resume()
    for _ in range(4):
        replace_the_dead()
        world.tick()
    assert world.states() == ["ready"] * size
    assert [sum(p.is_alive for p in worker.processes) for worker in world.workers] == [1] * (
        size + spares
    )


def test_a_workers_own_flags_win_and_only_its_first_process_describes_the_devices():
    world = World(1, 1)
    worker = world.add_worker(cpu_devices=1, preload=["own"])
    world.run()
    world.head.end_job(1, None)
    world.run()
    options = [process.options for process in worker.processes]
    assert [o.devices for o in options] == [None, DEVICES]
    assert {(o.cpu_devices, o.platform, *o.preload) for o in options} == {(1, None, "heads", "own")}


def test_a_crash_is_named_and_takes_down_only_its_slice():
    world = formed(4, slices=2)
    world.workers[3].processes[0].exit(-11)
    world.run()
    assert world.workers[3].ending == "Its device process ended with SIGSEGV."
    assert world.states() == ["ready", "ready", "waiting", "absent"]


def test_a_frozen_device_process_stops_the_heartbeat():
    world = formed(2, slices=2)
    world.workers[0].processes[0].is_stopped = True
    world.tick(int(TIMEOUT_SECONDS / HEARTBEAT_SECONDS) - 1)
    assert world.states() == ["ready", "ready"]
    world.tick()
    assert world.states() == ["absent", "ready"]
    assert world.workers[0].ending.endswith("given this worker up: it was silent for 5 s.")


def test_a_worker_gives_up_a_silent_head():
    (worker,) = formed(1).workers
    worker.is_cut_off = True
    for _ in range(int(2 * TIMEOUT_SECONDS / HEARTBEAT_SECONDS)):
        worker.tell(Supervisor.on_tick)
    assert not worker.ending
    worker.tell(Supervisor.on_tick)
    assert worker.ending == "The head at HEAD has been silent for 10 s."


def test_a_warned_worker_hands_its_arrays_to_a_spare():
    world = formed(2)
    spare = world.add_worker()
    world.run()
    world.workers[1].tell(Supervisor.on_warning)
    world.run()
    assert (world.job[1].worker, world.workers[1].supervisor.was_replaced) == (spare, True)
    assert [row["losses"] for row in world.head.report()] == [0, 0]


def test_a_replacement_waits_for_its_rank_but_not_for_ever():
    (world := World(2, 1)).add_worker(rank=0)
    world.run()
    impatient = world.add_worker(rank=0)
    world.tick(int(PATIENCE_SECONDS / HEARTBEAT_SECONDS) + 1)
    assert impatient.ending == "The head at HEAD refused this worker: rank 0 is taken"
    world = formed(1)
    replacement = world.add_worker(rank=0)
    world.workers[0].is_cut_off = True
    world.tick(int(TIMEOUT_SECONDS / HEARTBEAT_SECONDS) + 2)
    assert (world.states(), world.job[0].worker) == (["ready"], replacement)
    assert len(replacement.processes) == 1


def test_a_head_without_the_membership_service_is_named_as_older():
    worker = World(1, 1).add_worker()
    worker.tell(Supervisor.on_head_error, StatusError(Code.UNIMPLEMENTED, "no such method"))
    assert "has an older pathways-plugin than this worker" in worker.ending
