"""A worker's programs and functions, which it can make again from their sources."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pathways_plugin.callbacks.stubs import Values
from pathways_plugin.cluster.worker.launch_vote import Gang, Gangs
from pathways_plugin.common.specs import Attributes, ProgramFacts
from pathways_plugin.runtime.interface import Source
from pathways_plugin.runtime.machine import Machine
from pathways_plugin.runtime.program import Program
from pathways_plugin.runtime.tasks import Done

T = TypeVar("T")


class Lazy(Generic[T]):
    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._made: T | None = None

    def get(self) -> T:
        if self._made is None:
            with self._lock:
                self._made = self._made or self._make()
        return self._made


class Client:
    """A program's functions in its client, which the head passes calls on to."""

    def __init__(self, call_head: Callable[..., Any]) -> None:
        self._call_head = call_head

    def call(self, index: int, arguments: Values) -> Values:
        return self._call_head("call", index, arguments)  # type: ignore[no-any-return]

    def call_compiler_hook(self, name: str, arguments: bytes) -> bytes:
        return bytes(self._call_head("call_compiler_hook", name, arguments))


class Loaded:
    """A program, with the signature of this worker's part of it."""

    def __init__(
        self,
        machine: Machine,
        gangs: Gangs,
        source: Source,
        facts: ProgramFacts,
        program: Lazy[Program],
        ranks: list[int],
    ) -> None:
        self.source, self.facts, self.program, self.ranks = source, facts, program, ranks
        self.signature = facts.moved_to(machine.shards.own(source.devices)).signature
        self.needs_gang = facts.has_collectives and len(ranks) > 1
        self._gangs = gangs

    def launch(self, arguments: list[Any], with_completion: bool, nested: bool) -> list[Any]:
        self._gangs.check_not_jammed(self.signature.devices)
        return self.program.get().launch(arguments, with_completion, nested)

    def cost_analysis(self) -> Attributes:
        return self.program.get().cost_analysis()

    def text(self) -> str:
        return self.program.get().text()


class InGang:
    """One launch of a program, together with other workers."""

    def __init__(self, loaded: Loaded, gang: Gang) -> None:
        self._loaded, self._gang, self.signature = loaded, gang, loaded.signature
        self.cost_analysis, self.text = loaded.cost_analysis, loaded.text

    def launch(self, arguments: list[Any], with_completion: bool, nested: bool) -> list[Any]:
        def prepare() -> Callable[[], list[Any]]:
            program = self._loaded.program.get()
            for argument in arguments:  # One that has failed would fail this launch after the vote.
                argument.block_until_ready()

            def run() -> list[Any]:
                outputs = program.launch(arguments, True, False)
                outputs.pop().block_until_ready()
                return [*outputs, Done()]

            return run

        return self._gang.launch(prepare, self._loaded.facts.has_callbacks)
