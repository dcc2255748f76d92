"""Keeps a session's program in the head while another session's runs on the same devices.

The only way to stop a program is to replace its device process, and whatever is queued behind it
there would be lost, with the arrays that were donated to it. Work that waits in the head is safe.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import threading
import time

from pathways_plugin.cluster import messages
from pathways_plugin.cluster.head.layout import Layout
from pathways_plugin.cluster.head.sequencer import Answers, Sequencer, Work
from pathways_plugin.common.errors import StatusError, as_status
from pathways_plugin.compat.devices import launches_can_starve
from pathways_plugin.runtime.fair_share import CPU_PATIENCE_SECONDS
from pathways_plugin.runtime.operations import SESSION_ENDED

Devices = tuple[int, ...]

_UNSENT_SECONDS, _POLL_SECONDS = 0.001, 0.1
_REMEMBERED_DEVICE_LISTS = 4096


@dataclasses.dataclass(eq=False, slots=True)
class Launch:
    """A session's latest on some devices. Leave its `with` block once it has been sent."""

    session: int
    devices: Devices
    began: float
    is_sent: bool = False
    drained: Answers[None] | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.is_sent = True


class Handover:
    def __init__(self, sequencer: Sequencer, layout: Layout) -> None:
        self._sequencer, self._layout = sequencer, layout
        self._lock = threading.Lock()
        self._latest: dict[
            int, dict[Devices, Launch]
        ] = {}  # By session, until known to have ended.
        self._awaited: list[Launch] = []
        self._open: set[int] = set()
        self._occupied = functools.lru_cache(_REMEMBERED_DEVICE_LISTS)(self._find_occupied)

    def open(self, session: int) -> None:
        self._open.add(session)

    def close(self, session: int) -> None:
        self._open.discard(session)
        with self._lock:
            left = list(self._latest.get(session, {}).values())
        for launch in left:  # So that they are forgotten.
            if launch.is_sent:
                self._drain(launch)

    def is_awaited(self, session: int) -> bool:
        return any(launch.session == session for launch in self._awaited.copy())

    def launch(self, session: int, devices: Devices, nested: bool = False) -> Launch:
        """Waits until the other sessions' earlier programs on those devices have ended."""
        launch = Launch(session, devices, time.monotonic())
        with self._lock:
            self._latest.setdefault(session, {})[devices] = launch
            if len(self._latest) == 1 or nested:  # A nested one's caller has the devices already.
                return launch
            earlier = [
                other
                for theirs in self._latest.values()
                for other in theirs.values()
                if other.session != session and self._overlap(other.devices, devices)
            ]
        runs_beside = (
            len(devices) == 1 and self._layout.platform.all_devices[devices[0]].platform == "cpu"
        )
        patience = CPU_PATIENCE_SECONDS if runs_beside else math.inf
        try:
            for other in earlier:
                self._wait_for(other, session, other.began + patience)
        except StatusError:
            launch.is_sent = True
            raise
        return launch

    def _wait_for(self, launch: Launch, waiter: int, deadline: float) -> None:
        self._sequencer.submit(Work([]))  # A use, so that a spilled allotment joins the line.
        self._awaited.append(launch)
        try:
            while time.monotonic() < deadline:
                if waiter not in self._open:
                    raise as_status(SESSION_ENDED)
                if not launch.is_sent:
                    time.sleep(
                        _UNSENT_SECONDS if time.monotonic() < launch.began + 1 else _POLL_SECONDS
                    )
                elif concurrent.futures.wait([self._drain(launch)], _POLL_SECONDS).done:
                    return
        finally:
            self._awaited.remove(launch)

    def _drain(self, launch: Launch) -> Answers[None]:
        """It fails if the device process ends first, which is as good as an answer."""
        if not (drained := launch.drained):
            sequencer, drained = self._sequencer, Answers[None]()
            ranks = self._layout.ranks(launch.devices)
            try:
                message = messages.Drain(launch.session, launch.devices)
                drained = sequencer.ask([(ranks, message)], sequencer.epoch, is_use=False)
            except StatusError as error:
                drained.set_exception(error)
            launch.drained = drained
            drained.add_done_callback(lambda _: self._forget(launch))
        return drained

    def _forget(self, launch: Launch) -> None:
        with self._lock, contextlib.suppress(KeyError):
            if (latest := self._latest[launch.session])[launch.devices] is launch:
                del latest[launch.devices]
            if not latest:
                del self._latest[launch.session]

    def _overlap(self, some: Devices, others: Devices) -> bool:
        if len(some) > 1 and len(others) > 1:
            return not self._occupied(some).isdisjoint(self._occupied(others))
        return some[0] in others if len(some) == 1 else others[0] in some

    def _find_occupied(self, devices: Devices) -> frozenset[int]:
        """Programs on several devices may have to take turns on a whole worker (`LaunchLocks`)."""
        one_at_a_time = launches_can_starve(self._layout.platform.name)
        return frozenset(self._layout.ranks(devices) if one_at_a_time else devices)
