"""Runs one host's supervisors: that of the shared allotment, and one for each session that has
devices of its own here. A crash of one's device process leaves the others alone."""

import contextlib
import dataclasses
import threading
import time

from absl import logging

from pathways_plugin.cluster.worker import spill_file
from pathways_plugin.cluster.worker.supervisor import Crash, Options
from pathways_plugin.cluster.worker.supervisor_io import SupervisorIo
from pathways_plugin.common import threads
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import SetupError

_RETRY_SECONDS = 2.0  # After a device process that did not even open its devices.
_STOP_SECONDS = 5.0
_REPLACING_SECONDS = 300.0  # For the other allotments, once the shared one has been replaced.


class Host:
    def __init__(self, head: Endpoint, options: Options, patience: float) -> None:
        self._head, self._options, self._patience = head, options, patience
        self._lock_file = spill_file.new()
        self._running: set[SupervisorIo] = set()
        self._lent: list[threads.Thread] = []
        self._is_stopping, self._is_warned = threading.Event(), False

    def run(self, rejoins_after: type[SetupError] = Crash) -> None:
        """Returns when told to stop. Raises if the devices have never worked, and after any error
        that is not of that class."""
        options, has_served = self._options, False
        try:
            while not (self._is_stopping.is_set() or self._is_warned):
                io = self._new_supervisor(options)
                try:
                    self._run(io)
                    if io.supervisor.was_replaced:
                        self._wait_for_the_others()
                    return
                except rejoins_after as error:
                    if not (has_served := has_served or io.supervisor.has_served):
                        raise
                    logging.warning("%s Starting another.", error)
                    self._is_stopping.wait(0 if io.supervisor.has_served else _RETRY_SECONDS)
                options = io.supervisor.options_to_rejoin()
        finally:
            self.stop()
            for thread in self._lent:
                thread.join(_STOP_SECONDS)

    def stop(self) -> None:
        self._is_stopping.set()
        for io in self._running.copy():
            io.stop()

    def warn(self) -> None:
        """Hands everything to a spare, if there is one. A second warning stops at once."""
        if self._is_warned:
            self.stop()
        self._is_warned = True
        for io in self._running.copy():
            io.warn()

    def _wait_for_the_others(self) -> None:
        deadline = time.monotonic() + _REPLACING_SECONDS
        for thread in self._lent:
            thread.join(deadline - time.monotonic())

    def _new_supervisor(self, options: Options) -> SupervisorIo:
        head = dataclasses.replace(self._head, token=options.token)
        return SupervisorIo(head, options, self._patience, self._lend, self._lock_file)

    def _run(self, io: SupervisorIo) -> None:
        self._running.add(io)
        if self._is_stopping.is_set() or self._is_warned:
            io.stop()
        try:
            io.run()
        finally:
            self._running.remove(io)

    def _lend(self, options: Options) -> None:
        def run() -> None:
            with contextlib.suppress(SetupError):  # Its goodbye has told the head.
                self._run(self._new_supervisor(options))

        self._lent = [thread for thread in self._lent if thread.is_alive()]
        self._lent.append(threads.start("supervisor", run, on_failure=threads.carry_on))
