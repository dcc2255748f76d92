"""Gathers many workers' answers to a `Wait` along a tree, so that the head reads only one."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from pathways_plugin.cluster import messages
from pathways_plugin.cluster.worker.peers import Network
from pathways_plugin.cluster.worker.session import WorkerSession
from pathways_plugin.common.errors import StatusError
from pathways_plugin.runtime.operations import Operation


class _Ready(NamedTuple):
    """The key of a peer message that holds an error of the sender or those below it, or None."""

    call: int
    sender: int
    kind: str = "ready"


def wait(
    session: WorkerSession,
    message: messages.Wait,
    network: Network,
    tell_head: Callable[[messages.ToHead], None],
) -> None:
    ranks, call, queue = message.ranks, message.call, session.dispatcher.queue
    place, width = ranks.index(network.rank), messages.FAN_IN
    children = ranks[place * width + 1 : (place + 1) * width + 1]

    def arrive(operation: Operation, error: StatusError | None) -> None:
        if error:  # At once, as the others may never be ready.
            tell_head(messages.Answer(call, error=error))
        queue.finish(operation, error)
        session.run_soon()

    def pass_on(error: StatusError | None) -> None:
        if place:
            network.send(ranks[(place - 1) // width], _Ready(call, network.rank), error)
        else:
            tell_head(messages.Answer(call, error=error, for_all=True))

    own, *theirs = arrivals = [Operation() for _ in range(1 + len(children))]
    gathered = Operation(cost=1)  # The cost makes a spill wait for it.
    gathered.on_end = pass_on
    queue.submit(gathered, arrivals)
    session.wait(message.arrays, functools.partial(arrive, own))
    for child, arrival in zip(children, theirs, strict=True):
        network.inbox.expect(_Ready(call, child), child, functools.partial(arrive, arrival))
