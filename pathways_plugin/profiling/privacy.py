"""Keeps one user's work out of another's trace. XLA traces a whole process, or none of it."""

import contextlib
import dataclasses
import threading

from absl import logging

from pathways_plugin.common import threads
from pathways_plugin.common.credentials import Caller
from pathways_plugin.common.errors import Code, StatusError, as_status
from pathways_plugin.profiling import traces
from pathways_plugin.profiling.tracer import TraceOptions
from pathways_plugin.server.allotment import Allotment
from pathways_plugin.server.owners import check_owner
from pathways_plugin.server.session import Server, Session

_ADVICE = "A trace shows all the work on its devices, so take one when you are alone on them."
_POLL_SECONDS = 0.05


class PrivateTrace:
    """One trace of the workers. It is withheld if it may show what its caller must not see."""

    def __init__(self, server: Server, caller: Caller, peer: str) -> None:
        self._server, self._caller, self._peer = server, caller, peer
        self._traced: list[Allotment] = []
        self._refusal = ""
        self._lock, self._stopped = threading.Lock(), threading.Event()

    def start(self, options: TraceOptions, session: Session | None) -> None:
        """Traces that session's allotment, or else each that runs the caller's work meanwhile."""
        server, caller = self._server, self._server.users.now(self._caller)
        self._caller, self._refusal, self._stopped = caller, "", threading.Event()
        if not caller.is_admin:
            # XLA would add every program that is loaded, and the compile cache has everyone's.
            fields = {**options.fields, "enable_hlo_proto": False}
            options = dataclasses.replace(options, fields=fields)
        server.on_session.add(self._notice)  # First, so that none can begin unseen.
        try:
            self._traced = []
            chosen = [session.allotment] if session else self._own() or server.allotments.running()
            for allotment in chosen:
                self._add(allotment, options)
        except Exception:
            with contextlib.suppress(StatusError):
                self.stop()
            logging.info("A trace was refused to %s from %s.", caller, self._peer)
            raise
        logging.info("A trace was started by %s from %s.", caller, self._peer)
        if not session:
            threads.start("trace", self._follow, options, on_failure=threads.carry_on)

    def stop(self) -> list[traces.Trace]:
        """Gives nothing unless it is tracing."""
        with self._lock:
            self._stopped.set()
        captured, failure = list[traces.Trace](), None
        for allotment in self._traced:
            prefix = f"allotment{allotment.number}_" * (len(self._traced) > 1)
            try:
                own = allotment.runtime.tracer.stop(self)
                captured += [dataclasses.replace(t, name=prefix + t.name) for t in own]
            except StatusError as error:  # That one has crashed. The others' are still of use.
                failure = as_status(error)
        self._server.on_session.discard(self._notice)
        if failure and not captured:
            raise failure
        if captured and self._refusal:
            raise StatusError(
                Code.PERMISSION_DENIED,
                f"The trace was dropped, as a session began meanwhile. {self._refusal}",
            )
        return captured

    def _own(self) -> list[Allotment]:
        caller, sessions = self._caller, self._server.sessions.copy().values()
        own = {s.allotment for s in sessions if caller.is_admin or caller.is_same_user(s.caller)}
        return [allotment for allotment in self._server.allotments.running() if allotment in own]

    def _add(self, allotment: Allotment, options: TraceOptions) -> None:
        self._traced.append(allotment)
        sessions = [s for s in self._server.sessions.copy().values() if s.allotment is allotment]
        check_owner(self._caller, sessions, "profile", _ADVICE)
        allotment.runtime.tracer.start(self, options)

    def _follow(self, options: TraceOptions) -> None:
        """Adds the allotments that start while the trace is under way."""
        while not self._stopped.wait(_POLL_SECONDS):
            with self._lock, contextlib.suppress(StatusError):
                for allotment in self._own():
                    if allotment not in self._traced and not self._stopped.is_set():
                        self._add(allotment, options)

    def _notice(self, session: Session) -> None:
        try:
            if session.allotment in self._traced:
                check_owner(self._caller, [session], "profile", _ADVICE)
        except StatusError as error:
            self._refusal = error.message
