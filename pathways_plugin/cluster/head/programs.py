"""Programs and colocated functions, as the head holds them."""

import dataclasses
import threading
from typing import TYPE_CHECKING, Any

from pathways_plugin.callbacks.stubs import ClientFunctions, Values
from pathways_plugin.cluster.head.sequencer import Order
from pathways_plugin.cluster.head.values import Remote
from pathways_plugin.colocated.functions import Differences, FunctionSource
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.common.specs import Attributes, ProgramFacts
from pathways_plugin.runtime.interface import Source
from pathways_plugin.runtime.tasks import TaskContext

if TYPE_CHECKING:
    from pathways_plugin.cluster.head.cluster import Cluster


class RemoteProgram(Remote):
    """A worker that was replaced is sent it again, and compiles it when it is first needed."""

    def __init__(self, cluster: "Cluster", source: Source, client: ClientFunctions) -> None:
        super().__init__(cluster.sequencer, 0, cluster.layout.ranks(source.devices), -1)
        self._cluster, self._source, self._client = cluster, source, client
        self._hook_answers: dict[tuple[str, bytes], bytes] = {}
        self._hook_lock = threading.Lock()
        cluster.callees[self.id] = self
        self.facts = self._compile()
        self.signature = self.facts.signature
        self._hook_answers.clear()

    def load(self, stamp: int) -> None:
        if self.stamp != stamp:
            self.sequencer.send(Order([(self.ranks, ("load", self.id, self._source, self.facts))]))
            self.stamp = stamp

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
                    if not (stubs := self._cluster.devices_like(devices)):
                        raise error
                    source = dataclasses.replace(self._source, devices=stubs)
                    return RemoteProgram(self._cluster, source, self._client).facts.moved_to(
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

    def _describe(self, method: str) -> Any:
        self.sequencer.check(self.ranks, stamp := self.sequencer.clock)
        self.load(stamp)
        return self.ask(self.ranks[:1], "describe", method).result()[self.ranks[0]]


class RemoteFunction(Remote):
    def __init__(self, cluster: "Cluster", session: int, source: FunctionSource) -> None:
        sequencer, ranks = cluster.sequencer, cluster.layout.ranks(source.devices)
        super().__init__(sequencer, session, ranks, -1)
        self._source, self.differences = source, Differences()
        if not sequencer.loss(ranks, stamp := sequencer.clock):
            self.load(stamp)
            found = self.ask(ranks, "check_function").result().values()
            self.differences = Differences(
                sorted({package for each in found for package in each.packages}),
                sorted({setting for each in found for setting in each.settings}),
            )

    def load(self, stamp: int) -> None:
        if self.stamp != stamp:
            message = "load_function", self.session, self.id, self._source
            self.sequencer.send(Order([(self.ranks, message)]))
            self.stamp = stamp

    def __call__(self, context: TaskContext, values: list[Any]) -> list[Any]:
        raise TypeError("It runs on the workers.")
