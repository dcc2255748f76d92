"""Real supervisors, and the head's real hosts and jobs, with no sockets and no processes."""

import collections
import contextlib
import functools
import itertools
import pickle
import random

import pytest

from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster.head.hosts import Hosts, Settings
from pathways_plugin.cluster.head.jobs import Jobs, Plan
from pathways_plugin.cluster.wire_format import HEARTBEAT_SECONDS
from pathways_plugin.cluster.worker.supervisor import Devices, Supervisor, WorkerOptions
from pathways_plugin.common.errors import Code, SetupError, StatusError
from pathways_plugin.common.specs import Device, Platform
from pathways_plugin.common.storage import Roots

TIMEOUT_SECONDS, PATIENCE_SECONDS = 5, 20
TIMEOUT_TICKS = int(TIMEOUT_SECONDS / HEARTBEAT_SECONDS)
CPU = Platform("cpu", "", (Device(0, "cpu", "cpu", "cpu:0", "Cpu(id=0)", ("device",), {}),), {})
DEVICES = Devices("cpu", pickle.dumps((CPU, b"")), [0], 1)


class World:
    """Events wait in channels. Each keeps its order, and the seed picks which goes next."""

    def __init__(self, workers, slices, seed=0):
        self.rng, self.channels = random.Random(seed), collections.defaultdict(collections.deque)
        self.head = Hosts(Settings(workers, slices, TIMEOUT_SECONDS, "", Roots(), preload=["head"]))
        self.workers, self.everyone, self.programs = [], [], {}
        self.numbers = itertools.count(1)

    def add_worker(self, **options):
        self.workers.append(Worker(self, **options))
        self.everyone.append(self.workers[-1])
        return self.workers[-1]

    def add_program(self, hosts=None):
        program = Program(self, hosts or range(self.head.settings.workers))
        self.programs[program.number] = program
        return program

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


class Program:
    """An allotment, and its sequencer."""

    def __init__(self, world, hosts):
        self.world, self.number = world, next(world.numbers)
        self.job, self.has_arrays, self.errors, self.failure = {}, set(), [], None
        self.devices = {host: [0] for host in hosts}
        self.jobs = Jobs(world.head, Plan(self.number, self.devices), self)
        self.jobs._coordinator.restart = lambda processes: 1
        self.jobs.on_failure = functools.partial(setattr, self, "failure")
        self.resume()

    def resume(self):
        if not self.jobs._is_over:
            self.jobs.resume(self.devices)

    def open(self, job, processes):
        for rank in self.has_arrays:
            assert processes[rank].arrays == (self, rank), "a slice that stayed up lost its arrays"
        for rank, process in processes.items():
            assert rank in self.has_arrays or process.arrays is None, "lost arrays came back"
            process.arrays = self, rank
        self.job, self.has_arrays = processes, set(processes)

    def spill(self, ranks):
        for rank in ranks:
            self.world.channels[self.job[rank]].append(self.job[rank].spill)

    def settling(self, survivors):
        return contextlib.nullcontext()

    def lose(self, ranks, error):
        self.has_arrays -= set(ranks)
        self.errors.append(error.message)


class Process:
    def __init__(self, worker, job):
        self.worker, self.job, self.events = worker, job, worker.world.channels[self]
        self.is_alive, self.is_stopped = True, False
        self.file = worker.spill_files.setdefault(job.allotment, [None])
        (self.arrays,) = self.file
        self.events.append(self.attach)

    def attach(self):
        with contextlib.suppress(StatusError):  # A newer command is on its way to the supervisor.
            if self.is_alive and (program := self.worker.world.programs.get(self.job.allotment)):
                program.jobs.attach(pb.Form.FromString(self.job.form).process_key, self, 0)

    def spill(self):
        if self.is_alive:
            self.file[0] = self.arrays
            self.exit(0)

    def exit(self, status, complaint=""):
        if self.is_alive:
            self.is_alive, ending = False, (self.job.allotment, status, complaint)
            self.events.append(lambda: self.worker.tell(Supervisor.on_process_exit, *ending))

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
        self.world, self.processes, self.spill_files, self.described = world, [], {}, []
        self.ending, self.is_cut_off, self.is_warned = None, False, False
        options = WorkerOptions(None, "", "", "here", **options)
        self.supervisor = Supervisor(self, "HEAD", options, PATIENCE_SECONDS)
        self.tell(Supervisor.on_tick)

    def tell(self, event, *arguments):
        try:
            if not self.ending:
                event(self.supervisor, *arguments)
        except SetupError as error:
            self.stop(str(error))

    def warn(self):
        self.stop() if self.is_warned else self.tell(Supervisor.on_warning)
        self.is_warned = True

    def alive(self):
        return [process for process in self.processes if process.is_alive]

    def stop(self, reason="it was told to stop"):
        self.ending = self.ending or reason
        self.send(pb.FromSupervisor(goodbye=pb.Goodbye(reason=reason)))
        for process in self.processes:
            process.kill()

    def connect(self):
        self.call = Call(self)

    def send(self, message):
        if not self.is_cut_off:
            self.call.up.append(functools.partial(self.call.reach_head, message))

    def free_memory(self):
        return 2**30

    def describe(self, options):
        self.described.append(options)
        self.world.channels[self].append(lambda: self.tell(Supervisor.on_described, 1, DEVICES))

    def listen(self, allotment):
        return 7

    def start_process(self, job):
        assert job.allotment not in [process.job.allotment for process in self.alive()]
        self.processes.append(Process(self, job))
        return self.processes[-1]

    def forget(self, allotment):
        self.spill_files.pop(allotment, None)

    def offer_spill_files(self):
        return pb.Leaving(port=self.world.everyone.index(self))

    def fetch_spill_file(self, command):
        def fetch():
            other = self.world.everyone[command.fetch.offer.port]
            file[:] = other.spill_files.get(command.allotment, [None])
            report = pb.Report(allotment=command.allotment, fetched=other.ending or "")
            self.send(pb.FromSupervisor(report=report))

        self.spill_files[command.allotment] = file = [None]
        self.world.channels[self].append(fetch)


def formed(workers, slices=1, programs=1, seed=0):
    world = World(workers, slices, seed)
    for rank in range(workers):
        world.add_worker(rank=rank)
    world.run()
    started = [world.add_program() for _ in range(programs)]
    world.run()
    assert world.states() == ["ready"] * workers
    return world, *started


@pytest.mark.parametrize("seed", range(60))
def test_any_schedule_of_faults_keeps_survivors_arrays_and_ends_whole(seed):
    size, slices = [(1, 1), (2, 2), (4, 2), (3, 3), (6, 3)][seed % 5]
    (world, _), spares = formed(size, slices, seed=seed), seed % 3
    rng = world.rng

    def replace_the_dead():
        world.workers = [worker for worker in world.workers if not worker.ending]
        for _ in range(size + spares - len(world.workers)):
            world.add_worker()
        for number, program in list(world.programs.items()):
            if program.jobs._is_over and not program.jobs.has_processes():
                world.programs.pop(number).jobs.close()
        while len(world.programs) < 2:
            world.add_program(rng.sample(range(size), rng.randint(1, size)))

    for _ in range(40):
        replace_the_dead()
        world.run(steps=rng.randrange(25 * size) % 100)
        worker, program = rng.choice(world.workers), rng.choice(list(world.programs.values()))
        match rng.choice(["none", "stop", "crash", "stuck", "suspend", "resume", "end", "warn"]):
            case "stop":
                worker.stop()
            case "crash" if worker.alive():
                rng.choice(worker.alive()).exit(-11)
            case "warn":
                worker.warn()
            case "stuck":
                program.jobs.end_job(program.jobs._job, None)
            case "suspend":
                program.jobs.suspend()
            case "resume":
                program.resume()
            case "end":
                program.jobs.stop()
        if not program.jobs.has_processes():  # Then its devices would go to another allotment.
            hosts = [member.host.call.worker for member in program.jobs._members.values()]
            assert program.number not in [p.job.allotment for w in hosts for p in w.alive()]
        for worker in world.workers:
            worker.tell(Supervisor.on_tick) if rng.random() < 0.2 else None
    for _ in range(10):
        replace_the_dead()
        for program in world.programs.values():
            program.resume()
        world.tick()
    assert world.states() == ["ready"] * size
    wanted = sum(len(program.devices) for program in world.programs.values())
    assert sum(len(worker.alive()) for worker in world.workers) == wanted
    assert sum(len(worker.spill_files) for worker in world.workers) == wanted
    assert not any(worker.is_warned for worker in world.workers)


def test_a_workers_own_flags_win():
    world = World(1, 1)
    worker = world.add_worker(cpu_devices=1, preload=["own"])
    world.run()
    world.add_program()
    world.run()
    (options,) = worker.described
    assert (options.cpu_devices, options.platform, *options.preload) == (1, None, "head", "own")
    assert worker.processes[0].job.options == options


def test_a_crash_is_named_and_costs_only_its_own_program_that_slice():
    world, crasher, other = formed(4, slices=2, programs=2)
    processes = dict(other.job)
    crasher.job[3].exit(-11)
    world.run()
    (error,) = crasher.errors
    assert error.startswith("Slice 1 went down")
    assert error.endswith("Its device process ended with SIGSEGV.")
    assert len(crasher.job) == 4
    assert (other.errors, other.job) == ([], processes)
    assert all(process.is_alive for process in processes.values())


def test_a_worker_outlasts_an_unnamed_signal_and_a_lack_of_threads_or_descriptors():
    def fail(error, *arguments):
        raise error

    world, program, other = formed(1, programs=2)
    (worker,) = world.workers
    worker.start_process = functools.partial(fail, RuntimeError("can't start new thread"))
    worker.free_memory = functools.partial(fail, OSError("Too many open files"))
    program.job[0].exit(-35)
    world.tick()
    assert program.errors[0].endswith("ended with signal 35.")
    worker.listen = functools.partial(fail, OSError("Too many open files"))
    world.tick(8)
    assert (worker.ending, other.errors) == (None, [])
    assert world.head.losses[0] < 10, "it tried again without a pause"


def test_a_program_whose_first_process_fails_is_over():
    (world,) = formed(2, programs=0)
    program = world.add_program()
    while not world.workers[1].processes:
        world.run(1)
    world.workers[1].processes[0].exit(1, "Its XLA_FLAGS were refused.")
    world.run()
    assert program.failure == "Its XLA_FLAGS were refused"
    assert not program.jobs.has_processes()
    assert [row["losses"] for row in world.head.report()] == [0, 0]


def test_a_coordinator_that_cannot_start_fails_only_its_own_program():
    def restart(processes):
        raise OSError("no port is free")

    world, other = formed(2)
    program = world.add_program()
    program.jobs._coordinator.restart = restart
    world.run()
    assert program.failure.endswith("no port is free")
    assert (world.states(), other.errors) == (["ready"] * 2, [])


def test_a_program_starts_while_a_slice_is_down_and_gets_it_later():
    (world,) = formed(4, slices=2, programs=0)
    world.workers[0].stop()
    world.run()
    program = world.add_program()
    world.run()
    assert (list(program.job), world.states()) == ([2, 3], ["absent", "waiting", "ready", "ready"])
    world.add_worker()
    world.run()
    assert list(program.job) == [0, 1, 2, 3]


def test_a_frozen_device_process_is_killed_and_its_worker_stays():
    world, frozen, other = formed(2, slices=2, programs=2)
    frozen.job[0].is_stopped = True
    world.tick(TIMEOUT_TICKS - 1)
    assert not frozen.errors
    world.tick()
    assert frozen.errors[0].endswith("Its device process was frozen for 5 s.")
    assert (world.states(), other.errors) == (["ready", "ready"], [])


def test_a_silent_worker_and_a_silent_head_are_given_up():
    world, program = formed(1)
    (worker,) = world.workers
    worker.is_cut_off = True
    for _ in range(2 * TIMEOUT_TICKS):
        worker.tell(Supervisor.on_tick)
    assert not worker.ending
    worker.tell(Supervisor.on_tick)
    assert worker.ending == "The head at HEAD has been silent for 10 s."
    world.tick(TIMEOUT_TICKS)
    assert program.errors[0].endswith("is lost: it was silent for 5 s.")


def test_each_program_moves_to_a_spare_without_waiting_for_the_others():
    world, quick, slow = formed(2, programs=2)
    spare, leaving = world.add_worker(), world.workers[1]
    world.run()
    finish, slow.job[1].spill = slow.job[1].spill, lambda: None
    leaving.warn()
    world.run()
    assert (quick.job[1].worker, leaving.ending) == (spare, None)
    finish()
    world.run()
    assert (slow.job[1].worker, leaving.ending) == (spare, "it was told to stop")
    assert [row["losses"] for row in world.head.report()] == [0, 0]


def test_a_replacement_waits_for_its_rank_but_not_for_ever():
    (world := World(2, 1)).add_worker(rank=0)
    world.run()
    impatient = world.add_worker(rank=0)
    world.tick(int(PATIENCE_SECONDS / HEARTBEAT_SECONDS) + 1)
    assert impatient.ending == "The head at HEAD refused this worker: rank 0 is taken"
    assert len(impatient.described) == 1
    world, program = formed(1)
    replacement = world.add_worker(rank=0)
    world.workers[0].is_cut_off = True
    world.tick(TIMEOUT_TICKS + 2)
    assert (world.states(), program.job[0].worker) == (["ready"], replacement)
