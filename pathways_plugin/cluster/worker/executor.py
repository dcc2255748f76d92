"""Does what the head says, on one thread that never waits."""

import concurrent.futures
import functools
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from pathways_plugin.cluster.frames import Bytes, Message
from pathways_plugin.cluster.worker.launch_vote import Gangs
from pathways_plugin.cluster.worker.programs import Client, Lazy, Loaded
from pathways_plugin.cluster.worker.session import Work
from pathways_plugin.common.errors import StatusError, as_status
from pathways_plugin.common.specs import HostArray, ProgramFacts
from pathways_plugin.compat import devices
from pathways_plugin.profiling.tracer import TraceOptions
from pathways_plugin.runtime import memory
from pathways_plugin.runtime.dispatcher import Dispatcher
from pathways_plugin.runtime.interface import OnEnd, Source
from pathways_plugin.runtime.machine import Machine
from pathways_plugin.runtime.program import Program

_THREADS = 1024  # They start as they are needed.
_OF_A_SESSION = ("put", "regroup", "copy", "reshard", "move", "load_function", "stage")


class Executor:
    def __init__(
        self,
        machine: Machine,
        gangs: Gangs,
        rank_of: Sequence[int],
        tell_head: Callable[[Message], None],
    ) -> None:
        self.machine, self.gangs, self.tell_head = machine, gangs, tell_head
        self.sessions: dict[int, Work] = {}
        self.programs: dict[int, Loaded] = {}
        self.busy: set[int] = set()  # Calls that are being answered outside any session's jobs.
        self.is_parked = False
        self._rank_of = rank_of
        self._threads = concurrent.futures.ThreadPoolExecutor(_THREADS, "work")
        self._touched: set[Dispatcher] = set()
        self._closed: set[int] = set()
        self._compiling: set[int] = set()  # Less those that the head has let go of since.
        self.handlers: dict[str, Callable[..., None]] = {
            **{name: functools.partial(self._in_session, name) for name in _OF_A_SESSION},
            "execute": self._execute,
            "free": self._free,
            "fail": self._fail,
            "close": self._close,
            "wait": lambda call, session, ids: self.work(session).wait(ids, self._end(call)),
            "fetch": self._fetch,
            "stage_shard": self._stage_shard,
            "read_staged": self._read_staged,
            "write_staged": self._write_staged,
            "perform": lambda call, session, *task: self.work(session).perform(
                *task, end=self._end(call)
            ),  # type: ignore[misc]
            "compile": self._compile,
            "load": self.load,
            "describe": lambda call, _, id, method: self._later(
                call, lambda: getattr(self.programs[id], method)()
            ),
            "check_function": self._check_function,
            "default_layout": lambda call, *what: self._later(
                call, lambda: machine.default_layout(*what)
            ),
            "memory_stats": lambda call, device: self._later(
                call, lambda: machine.memory_stats(device)
            ),
            "start_trace": self._start_trace,
            "stop_trace": self._stop_trace,
            "mail": gangs.mailbox.post,
            "lost": gangs.mailbox.lose,
        }

    def handle(self, batch: Sequence[Message]) -> None:
        for name, *arguments in batch:
            self.handlers[name](*arguments)
        self.run_touched()
        devices.release_host_memory()

    def run_touched(self) -> None:
        while self._touched:
            self.run_soon(self._touched.pop())

    def run_soon(self, stream: Dispatcher) -> None:
        self._threads.submit(stream.queue.run)

    def work(self, session: int) -> Work:
        if session not in self.sessions:
            claim = functools.partial(
                self._call_head, session, "claim_object", self.gangs.peers.rank
            )
            self.sessions[session] = Work(self.machine, self.gangs, self.run_soon, claim)
            if session in self._closed:
                self.sessions[session].close()
        self._touched.add((work := self.sessions[session]).dispatcher)
        return work

    def load(
        self, id: int, source: Source, facts: ProgramFacts, program: Lazy[Program] | None = None
    ) -> None:
        if id not in self.programs:
            ranks = sorted({self._rank_of[device] for device in source.devices})
            program = program or self._lazily(id, source)
            self.programs[id] = Loaded(self.machine, self.gangs, source, facts, program, ranks)

    def _in_session(self, name: str, session: int, *arguments: Any) -> None:
        getattr(self.work(session), name)(*arguments)

    def _execute(self, session: int, program: int, *launch: Any) -> None:
        self.work(session).execute(self.programs[program], *launch)

    def _free(self, session: int, id: int) -> None:
        self._compiling.discard(id)
        self.programs.pop(id, None)
        if work := self.sessions.get(session):
            work.free(id)
            self._forget_if_over(session, work)

    def _fail(self, session: int, ids: Sequence[int], error: StatusError) -> None:
        if ids:
            self.work(session).fail(ids, error)

    def _close(self, session: int) -> None:
        self._closed.add(session)
        if work := self.sessions.get(session):
            work.close()
            self._touched.add(work.dispatcher)
            self._forget_if_over(session, work)

    def _forget_if_over(self, session: int, work: Work) -> None:
        """Work that was under way in the head can still name a closed session's arrays."""
        if work.is_closed and not work.arrays and not work.functions:
            del self.sessions[session]
            memory.release_soon()

    def _fetch(self, call: int, session: int, id: int) -> None:
        def send(data: HostArray) -> None:
            self.tell_head(("answer", call, data, None))

        def end(error: StatusError | None) -> None:
            if error:
                self._end(call)(error)

        work = self.work(session)
        work.dispatcher.fetch(work.arrays[id], send, end)

    def _stage_shard(self, call: int, session: int, id: int, staged: int) -> None:
        work = self.work(session)
        work.dispatcher.fetch(
            work.arrays[id], functools.partial(work.staged.keep, staged), self._end(call)
        )

    def _read_staged(self, call: int, session: int, id: int, start: int, stop: int) -> None:
        staged = self.work(session).staged
        self._later(call, lambda: staged.get(id)[start:stop])

    def _write_staged(self, call: int, session: int, id: int, offset: int, data: Bytes) -> None:
        self.work(session).staged.write(id, offset, data)
        self._later(call, lambda: None)

    def _compile(self, call: int, _: int, id: int, source: Source, leader: int) -> None:
        def compile_now() -> tuple[ProgramFacts | None, dict[str, int]]:
            program = (lazy := self._lazily(id, source)).get()
            facts = ProgramFacts(program.signature, program.has_collectives, program.has_callbacks)
            self.load(id, source, facts, lazy)
            if id not in self._compiling:
                self.programs.pop(id, None)
            self._compiling.discard(id)
            return facts if leader == self.gangs.peers.rank else None, self.machine.compilations()

        self._compiling.add(id)
        self._later(call, compile_now)

    def _lazily(self, id: int, source: Source) -> Lazy[Program]:
        client = Client(functools.partial(self._call_head, id))
        return Lazy(lambda: self.machine.compile(source, client))

    def _call_head(self, callee: int, method: str, *arguments: Any) -> Any:
        number = uuid.uuid4().int  # A late answer to an earlier process must not match.
        self.tell_head(("call", number, callee, method, arguments))
        if isinstance(outcome := self.gangs.mailbox.wait(number), StatusError):
            raise outcome
        return outcome

    def _check_function(self, call: int, session: int, id: int) -> None:
        function: Lazy[Any] = self.work(session).function(id)
        self._later(call, lambda: function.get().differences)

    def _start_trace(self, call: int, options: TraceOptions) -> None:
        def start() -> None:
            self.machine.tracer.stop(self)  # One that began while another worker failed to.
            self.machine.tracer.start(self, options)

        self._later(call, start)

    def _stop_trace(self, call: int) -> None:
        asked = time.time_ns()
        self._later(call, lambda: (asked, self.machine.tracer.stop(self)))

    def _end(self, call: int) -> OnEnd:
        return lambda error: self.tell_head(("answer", call, None, error))

    def _later(self, call: int, answer: Callable[[], Any]) -> None:
        def work() -> None:
            try:
                answered = answer()
                if not self.is_parked:  # Or the head would count on what the next process lacks.
                    self.tell_head(("answer", call, answered, None))
            except Exception as error:
                self._end(call)(as_status(error))
            self.busy.discard(call)

        self.busy.add(call)
        self._threads.submit(work)
