"""Programs and colocated functions, as the head holds them."""

import dataclasses
import threading
from typing import TYPE_CHECKING, Any

from pathways_plugin.cluster import values
from pathways_plugin.cluster.pacing import Pacer
from pathways_plugin.cluster.sequencer import Order
from pathways_plugin.cluster.values import Remote
from pathways_plugin.errors import Code, StatusError, as_status
from pathways_plugin.runtime.functions import FunctionSource
from pathways_plugin.runtime.interface import Source
from pathways_plugin.runtime.stand_ins import ClientFunctions, Values
from pathways_plugin.runtime.tasks import Workplace
from pathways_plugin.specs import Attributes, ProgramFacts

if TYPE_CHECKING:
    from pathways_plugin.cluster.cluster import Cluster

_current = threading.local()


def launch_as(session: int, pacer: Pacer) -> None:
    """Says whose programs this thread launches from now on."""
    _current.session, _current.pacer = session, pacer


class RemoteProgram(Remote):
    """A worker that was replaced is sent it again, and compiles it when it is first needed."""

    def __init__(self, cluster: "Cluster", source: Source, client: ClientFunctions) -> None:
        super().__init__(cluster.sequencer, 0, cluster.layout.ranks(source.devices), -1)
        self._cluster, self._source, self._client = cluster, source, client
        self._hook_answers: dict[tuple[str, bytes], bytes] = {}
        self._hook_lock = threading.Lock()
        cluster.programs[self.id] = self
        self._facts = self._compile()
        self.signature = self._facts.signature
        self._hook_answers.clear()

    def launch(self, arguments: list[Remote], with_completion: bool, nested: bool) -> list[Remote]:
        sequencer, ranks, facts = self.sequencer, self.ranks, self._facts
        if nested and facts.has_collectives and len(ranks) > 1:
            raise StatusError(
                Code.FAILED_PRECONDITION,
                "A callback started a program on several workers, which would have to wait for the "
                "program that called it. Compute with numpy there, or pass the value in.",
            )
        session, stamp = _current.session, sequencer.clock
        is_mark = not nested and _current.pacer.before_launch(self.signature.devices)
        if error := sequencer.loss(ranks, min([a.stamp for a in arguments], default=stamp)):
            raise error
        self._load(stamp)
        completes = with_completion or is_mark or facts.has_callbacks
        count = len(self.signature.outputs)
        results = [Remote(sequencer, session, ranks, stamp) for _ in range(count + completes)]
        ids = [result.id for result in results]
        key = ids[0] if ids else next(sequencer.ids)
        message = "execute", session, self.id, [a.id for a in arguments], ids, key, nested
        sequencer.send(Order([(ranks, message)], ranks, stamp, session, ids))
        if is_mark or facts.has_callbacks:
            ended = values.when_ready(results[-1:])
            ended.add_done_callback(lambda _: self)  # Its callbacks are needed until then.
            if is_mark:
                _current.pacer.mark(self.signature.devices, ended)
        return results if with_completion else results[:count]

    def cost_analysis(self) -> Attributes:
        return dict(self._describe("cost_analysis"))

    def text(self) -> str:
        return str(self._describe("text"))

    def call(self, index: int, arguments: Values) -> Values:
        return self._client.call(index, arguments)

    def call_compiler_hook(self, name: str, arguments: bytes) -> bytes:
        """Every worker's compiler asks the same, and the client should hear it once."""
        with self._hook_lock:
            if (name, arguments) not in self._hook_answers:
                self._hook_answers[name, arguments] = self._client.call_compiler_hook(
                    name, arguments
                )
            return self._hook_answers[name, arguments]

    def _compile(self) -> ProgramFacts:
        """While a slice is down others stand in, so that the error comes when a result is read."""
        devices = self._source.devices
        while True:
            stamp = self.sequencer.clock
            try:
                if error := self.sequencer.loss(self.ranks, stamp):
                    if not (stand_ins := self._cluster.devices_like(devices)):
                        raise error
                    source = dataclasses.replace(self._source, devices=stand_ins)
                    return RemoteProgram(self._cluster, source, self._client)._facts.moved_to(
                        devices
                    )
                self.stamp = stamp
                answers = self.ask(self.ranks, "compile", self._source, self.ranks[0]).result()
            except StatusError as failure:
                if failure.code != Code.DATA_LOSS or stamp == self.sequencer.clock:
                    raise as_status(failure) from None
            else:
                for rank, (_, counts) in answers.items():
                    self._cluster.note_compilations(rank, counts)
                facts: ProgramFacts = answers[self.ranks[0]][0]
                return facts

    def _load(self, stamp: int) -> None:
        if self.stamp != stamp:
            self.stamp, message = stamp, ("load", self.id, self._source, self._facts)
            self.sequencer.send(Order([(self.ranks, message)]))

    def _describe(self, method: str) -> Any:
        if not self.sequencer.loss(self.ranks, stamp := self.sequencer.clock):
            self._load(stamp)
        return self.ask(self.ranks[:1], "describe", method).result()[self.ranks[0]]


class RemoteFunction(Remote):
    def __init__(self, cluster: "Cluster", session: int, source: FunctionSource) -> None:
        sequencer, ranks = cluster.sequencer, cluster.layout.ranks(source.devices)
        super().__init__(sequencer, session, ranks, -1)
        self._source = source
        if not sequencer.loss(ranks, stamp := sequencer.clock):
            self.load(stamp)
            self.ask(ranks, "check_function").result()

    def load(self, stamp: int) -> None:
        if self.stamp != stamp:
            self.stamp, message = stamp, ("load_function", self.session, self.id, self._source)
            self.sequencer.send(Order([(self.ranks, message)]))

    def __call__(self, place: Workplace, values: list[Any]) -> list[Any]:
        raise TypeError("It runs on the workers.")
