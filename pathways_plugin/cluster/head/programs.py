"""Compiling and launching programs on the workers, no faster than they can run them."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import threading
import time
import weakref
from collections.abc import Iterator

from pathways_plugin.callbacks.stubs import ClientFunctions, Posted, Values
from pathways_plugin.cluster import messages
from pathways_plugin.cluster.head.sequencer import Answers, Work
from pathways_plugin.cluster.head.workers import Remote, T, Workers, when_ready
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.common.specs import Attributes
from pathways_plugin.compat import executables
from pathways_plugin.runtime.interface import Source

_MARKERS_AHEAD = 8  # On one set of devices. It is also how many long steps can be in flight.
_MARKER_SECONDS = 0.1  # Of work from one marker to the next.
_SECONDS_PER_ANSWER = 0.003  # With many workers markers are rarer, or the head would only read.
_MAX_STRIDE = 128
_SMALL_PROGRAM_BYTES = 2**12


class RemoteProgram(Remote):
    """A compiled program. A new device process is sent it again, and compiles it when needed."""

    def __init__(
        self,
        workers: Workers,
        session: int,
        window: "LaunchWindow",
        source: Source,
        client: ClientFunctions | None,
    ) -> None:
        """`client` is None for a program of the head's own, which calls no function."""
        super().__init__(workers.sequencer, 0, workers.layout.ranks(source.devices), -1)
        self._workers, self._owner, self._window = workers, session, window
        self._source, self._client = source, client
        self._hook_answers: dict[tuple[str, bytes], bytes] = {}
        self._hook_lock = threading.Lock()
        workers.programs[self.id] = self
        self.facts = self._compile()
        self.signature = self.facts.signature

    def launch(self, arguments: list[Remote], with_completion: bool, nested: bool) -> list[Remote]:
        ranks, facts = self.ranks, self.facts
        if nested and facts.has_collectives and len(ranks) > 1:
            raise StatusError(
                Code.FAILED_PRECONDITION,
                "A callback started a program on several workers, which would have to wait for the "
                "program that called it. Compute with numpy there, or pass the value in.",
            )
        is_marker = not nested and self._window.before_launch(self, len(ranks))
        if not facts.has_callbacks:
            results = self._send(arguments, with_completion or is_marker, nested)
            if is_marker:
                self._window.add_marker(self, when_ready(results[-1:]))
            return results[:-1] if is_marker and not with_completion else results
        with contextlib.ExitStack() as until_it_ends:
            if not nested:
                until_it_ends.enter_context(self._window.callbacks.add())
                until_it_ends.enter_context(self.sequencer.delaying_spill())
            results = self._send(arguments, True, nested)
            ended = when_ready(results[-1:])
            if is_marker:
                self._window.add_marker(self, ended)
            until_it_ends.callback(lambda: self)  # Keeps this alive for its callbacks.
            self._window.hold(until_it_ends.pop_all(), ended)
        return results if with_completion else results[:-1]

    def cost_analysis(self) -> Attributes:
        return self._ask_one_worker(messages.GetCostAnalysis(self.id))

    def text(self) -> str:
        return self._ask_one_worker(messages.GetProgramText(self.id))

    def call(self, index: int, arguments: Values, execution: int) -> Values:
        assert self._client
        return self._client.call(index, arguments, execution)

    def post(self, index: int, arguments: Values, execution: int) -> Posted:
        assert self._client
        return self._client.post(index, arguments, execution)

    def call_compiler_hook(self, name: str, arguments: bytes) -> bytes:
        """Every worker's compiler asks the same, and asks again in a new device process. The
        client should hear it once, and may have dropped its hook since."""
        assert self._client
        with self._hook_lock:
            if (key := (name, arguments)) not in self._hook_answers:
                self._hook_answers[key] = self._client.call_compiler_hook(name, arguments)
            return self._hook_answers[key]

    def _send(self, arguments: list[Remote], with_completion: bool, nested: bool) -> list[Remote]:
        sequencer, session, ranks = self.sequencer, self._owner, self.ranks
        if epoch := sequencer.epoch:
            sequencer.check(ranks, min([a.epoch for a in arguments], default=epoch))
        self._load(epoch)
        count = len(self.signature.outputs) + with_completion
        results = [Remote(sequencer, session, ranks, epoch) for _ in range(count)]
        inputs, ids = [a.id for a in arguments], [result.id for result in results]
        launch = ids[0] if ids else next(sequencer.ids)
        message = messages.Execute(session, self.id, inputs, ids, launch, nested)
        sequencer.submit(Work([(ranks, message)], ranks, epoch, (ranks, session, ids)))
        return results

    def _load(self, epoch: int) -> None:
        if self.epoch != epoch:  # A worker may have been replaced since.
            message = messages.LoadProgram(self.id, self._source, self.facts)
            self.sequencer.submit(Work([(self.ranks, message)]))
            self.epoch = epoch

    def _compile(self) -> messages.ProgramFacts:
        """Tries again if a worker is lost meanwhile."""
        while True:
            epoch, reporter = self.sequencer.epoch, self.ranks[0]
            try:
                if error := self.sequencer.loss(self.ranks, epoch):
                    return self._compile_elsewhere(error)
                self.epoch = epoch
                compiled = self.ask(self.ranks, messages.Compile(self.id, self._source, reporter))
                answers = compiled.result()
            except StatusError as failure:
                if failure.code != Code.DATA_LOSS or epoch == self.sequencer.epoch:
                    raise as_status(failure) from None
            else:
                self._workers.compilations |= {rank: n for rank, (_, n) in answers.items()}
                facts, _ = answers[reporter]
                assert facts
                if len(self._source.module) < _SMALL_PROGRAM_BYTES and not self._source.is_compiled:
                    self._workers.recent.append((self._source, facts))
                return facts

    def _compile_elsewhere(self, loss: StatusError) -> messages.ProgramFacts:
        """Learns the facts on like devices of workers that are up. Compiling then succeeds while a
        slice is down, and the error comes where elastic code expects it: as a result is read."""
        workers, devices = self._workers, self._source.devices
        everything, rank_of = workers.layout.platform.all_devices, workers.layout.rank_of
        kind = everything[devices[0]].kind
        others = [d.id for d in everything if d.kind == kind and workers.is_up(rank_of[d.id])]
        if len(others) < len(devices):
            return self._recall_facts(loss)
        source = dataclasses.replace(self._source, devices=tuple(others[: len(devices)]))
        program = RemoteProgram(workers, self._owner, self._window, source, self._client)
        return program.facts.on(devices)

    def _recall_facts(self, loss: StatusError) -> messages.ProgramFacts:
        """Elastic code polls the slices with a small program, which it compiles anew after a loss.
        If that failed while all are down, it would retry at once instead of waiting."""

        def without_locations(source: Source) -> str:
            return str(executables.parse(source.module))

        ours, recent = self._source, list(self._workers.recent)
        if len(ours.module) < _SMALL_PROGRAM_BYTES and not ours.is_compiled:
            text = without_locations(ours)
            for source, facts in reversed(recent):
                is_alike = dataclasses.replace(source, module=ours.module) == ours
                if is_alike and without_locations(source) == text:
                    return facts
        raise loss

    def _ask_one_worker(self, message: messages.Call[T]) -> T:
        self.sequencer.check(self.ranks, epoch := self.sequencer.epoch)
        self._load(epoch)
        return self.ask(self.ranks[:1], message).result()[self.ranks[0]]


@dataclasses.dataclass
class _Markers:
    unfinished: collections.deque[Answers[None]] = dataclasses.field(
        default_factory=collections.deque
    )
    progress: float = 0.0  # Towards the next marker, which is due at 1.
    last_sent: float = 0.0


class _CallbackPrograms:
    """Counts a session's programs with callbacks, from before they are sent until they end."""

    def __init__(self) -> None:
        self._lock, self._running = threading.Lock(), set[object]()

    def add(self) -> contextlib.ExitStack:
        """Close the stack when the program has ended."""
        stack, entry = contextlib.ExitStack(), object()
        with self._lock:
            self._running.add(entry)
        stack.callback(self._running.remove, entry)
        return stack

    @contextlib.contextmanager
    def held_off(self) -> Iterator[bool]:
        """Keeps new ones from being sent, and gives whether none is under way."""
        with self._lock:
            yield not self._running


class LaunchWindow:
    """Flow control for one session's launches: a sliding window over progress markers.

    Work that has been sent cannot be overtaken, and a spill has to wait for it, so only a little
    may be. Now and then a launch is a marker, whose end the workers report. The stride between
    markers adapts to each program's speed.
    """

    def __init__(self) -> None:
        self._markers = collections.defaultdict[tuple[int, ...], _Markers](_Markers)  # By devices.
        self._strides = weakref.WeakKeyDictionary[RemoteProgram, int]()
        self._held: set[contextlib.ExitStack] = set()
        self.callbacks = _CallbackPrograms()

    def hold(self, stack: contextlib.ExitStack, ended: Answers[None]) -> None:
        """Closes the stack when the program or the session ends."""
        self._held.add(stack)
        ended.add_done_callback(lambda _: self._release(stack))

    def close(self) -> None:
        for stack in self._held.copy():
            self._release(stack)

    def _release(self, stack: contextlib.ExitStack) -> None:
        with contextlib.suppress(KeyError):  # Of two threads, only one gets past `remove`.
            self._held.remove(stack)
            stack.close()

    def before_launch(self, program: RemoteProgram, workers: int) -> bool:
        """Whether this launch should be a marker. It waits if the window is full."""
        markers, stride = self._markers[program.signature.devices], self._strides.get(program, 1)
        markers.progress += 1 / stride
        if markers.progress < 1:
            return False
        if len(markers.unfinished) >= _MARKERS_AHEAD:
            concurrent.futures.wait([markers.unfinished.popleft()])
            wanted = max(_MARKER_SECONDS, _SECONDS_PER_ANSWER * workers)
            if (seconds := time.monotonic() - markers.last_sent) > 2 * wanted:
                self._strides[program] = max(int(stride * wanted / seconds), 1)
            elif seconds < wanted / 2:
                self._strides[program] = min(stride + 1 + stride // 4, _MAX_STRIDE)
        markers.progress, markers.last_sent = 0.0, time.monotonic()
        return True

    def add_marker(self, program: RemoteProgram, ended: Answers[None]) -> None:
        self._markers[program.signature.devices].unfinished.append(ended)
