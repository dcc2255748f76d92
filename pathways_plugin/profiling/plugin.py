"""pathwaysutils' way to trace the workers: a program that is run to start, and again to stop."""

import pathlib
import threading

import numpy as np

from pathways_plugin.common import permissions, storage, threads
from pathways_plugin.common.errors import StatusError, as_status, invalid
from pathways_plugin.common.specs import STRING, ArraySpec
from pathways_plugin.profiling import traces
from pathways_plugin.profiling.privacy import PrivateTrace
from pathways_plugin.profiling.tracer import TraceOptions
from pathways_plugin.protocol.plugin_text import Fields
from pathways_plugin.runtime.operations import run_on
from pathways_plugin.server.plugins import Outcome, PluginProgram
from pathways_plugin.server.session import Session

_VALUE_KINDS = {"boolValue": bool, "int64Value": int, "stringValue": str}


def profile(session: Session, fields: Fields) -> PluginProgram:
    trace = _Trace(session, fields)
    return PluginProgram(run=trace.toggle, on_destruct=trace.abandon)


def is_tracing(session: Session) -> bool:
    """Whether one of its plugin programs is tracing the workers now."""
    return bool(session.state(_Running))


class _Running(set["_Trace"]):
    """A session's traces that have started and not stopped."""


class _Trace:
    """Every worker is traced, whatever `maxNumHosts` says."""

    def __init__(self, session: Session, fields: Fields) -> None:
        xprof = fields.child("xprofTraceOptions", optional=True)
        self._session, self._location = session, fields.get("traceLocation", str)
        if not self._location.startswith("/"):
            fields.check("traceLocation", lambda: storage.resolve(self._location))
        self._run = xprof.get("traceSessionName", str, "")
        self._options = _read_options(xprof)
        self._seconds = fields.seconds("maxDurationSecs")
        self._names_its_folder = "xprofTraceOptions" in fields
        self._folder = self._last = ""  # The folders of the current trace and of the latest.
        self._timer: threads.Timer | None = None
        self._captured: list[traces.Trace] = []
        self._trace = PrivateTrace(session.server, session.caller, f"session {session.number}")
        self._failure: StatusError | None = None  # Why the current trace has been lost.
        self._lock = threading.Lock()
        self._in_order = threads.Pool("profile", 1, session.fail)

    def toggle(self, handles: list[int], thread: int) -> Outcome:
        session = self._session
        completion, end = session.dispatcher.promise()
        run_on(self._in_order, lambda: self._stop() if self._folder else self._start(), end)
        if not self._names_its_folder:
            return [], [completion]
        # Both runs give the folder's name, as jaxlib wants the same outputs from each.
        cpu = next(d for d in session.allotment.runtime.platform.all_devices if d.kind == "cpu")
        spec = ArraySpec(STRING, (1,), (1,), (cpu.id,), cpu.memory_kinds[0], b"")
        name = session.dispatcher.put(
            spec, [completion.operation], lambda: [np.array([self._last], STRING)]
        )
        return [name], [completion]

    def abandon(self) -> None:
        self._in_order.submit(self._end_capture)
        self._in_order.close()

    def _start(self) -> None:
        runtime = self._session.allotment.runtime
        folder = runtime.roots.admit(traces.run_folder(self._location, self._run))
        try:
            storage.check_access(folder, permissions.WRITE)
        except ValueError as error:
            raise storage.failure("write a profile", error) from None
        self._trace.start(self._options, self._session)
        self._folder = self._last = folder
        self._session.state(_Running).add(self)
        if self._seconds:
            self._timer = threads.call_later(self._seconds, self._end_capture, threads.carry_on)

    def _end_capture(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            try:
                self._captured = self._trace.stop() or self._captured
            except StatusError as error:  # It is withheld, or workers were lost.
                self._failure = as_status(error)
            self._session.state(_Running).discard(self)

    def _stop(self) -> None:
        self._end_capture()
        folder, captured, self._folder, self._captured = self._folder, self._captured, "", []
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        try:
            with permissions.inheriting([] if storage.is_url(folder) else [pathlib.Path(folder)]):
                traces.write_run(folder, captured)
        except (OSError, ValueError) as error:
            raise storage.failure(f"write the profile to {folder!r}", error) from None


def _read_options(xprof: Fields) -> TraceOptions:
    settings = xprof.child("pwTraceOptions", optional=True)
    advanced: dict[str, bool | int | str] = {}
    for name, value in settings.get("advancedConfiguration", dict, {}).items():
        entry = Fields(f"{settings.path}.advancedConfiguration.{name[:40]}", value)
        kinds = [(key, kind) for key, kind in _VALUE_KINDS.items() if key in entry]
        if len(kinds) != 1:
            raise invalid(f"{entry.path} must have one of {', '.join(_VALUE_KINDS)}.")
        advanced[name] = entry.get(*kinds[0])
    level = xprof.get("hostTraceLevel", int, 2)
    return TraceOptions({"host_tracer_level": level, "advanced_configuration": advanced}, True)
