"""XLA's profiler service, which XProf, `jax.collect_profile` and a parent process call."""

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError

from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.common.logs import logger
from pathways_plugin.compat import profiler
from pathways_plugin.profiling import merged_trace, traces, xprof
from pathways_plugin.profiling.recording import Recording
from pathways_plugin.rpc.connection import Call

_POLL_SECONDS = 0.01
_COPIED = ("include_dataset_ops", "host_tracer_level", "python_tracer_level", "enable_hlo_proto",
           "start_timestamp_ns", "duration_ms", "raise_error_on_start_failure")  # fmt: skip
# jaxlib lets Python set none of these, so each keeps this value.
_FIXED = {"device_tracer_level": 1, "device_type": 0, "trace_options": b"", "enable_multipass": 0}

CurrentServer = Callable[[], tuple[Endpoint, int] | None]


class Service:
    def __init__(self, server: CurrentServer, checked_location: Callable[[str], str]) -> None:
        self._server, self._checked_location = server, checked_location
        self._lock = threading.RLock()  # Held while a trace starts, and for a continuous one.
        self._continuous: tuple[Any, Recording] | None = None
        self._terminated: str | None = None  # A Terminate can arrive before its Profile call.
        self._is_closed = False
        self._methods: dict[str, Callable[[Call, bytes], bytes]] = {
            "Profile": self._profile,
            "Terminate": self._terminate,
            "StartContinuousProfiling": self._start_continuous,
            "GetSnapshot": self._snapshot,
            "StopContinuousProfiling": self._stop_continuous,
        }

    def answer(self, call: Call, message: bytes) -> bytes:
        path = call.method
        if not (method := self._methods.get(path.removeprefix(xprof.SERVICE))):
            raise StatusError(Code.UNIMPLEMENTED, f"This profiler has no method {path[:80]!r}.")
        try:
            return method(call, message)
        except DecodeError as error:
            raise invalid(f"The request to {path} does not parse: {error}") from None

    def close(self) -> None:
        self._is_closed = True
        with self._lock:
            if self._continuous:
                self._end_continuous()

    def _profile(self, call: Call, message: bytes) -> bytes:
        request, folder = xprof.ProfileRequest.FromString(message), ""
        if not request.emit_xspace:
            if not request.repository_root:
                raise invalid("The request names no folder for the profile.")
            folder = self._checked_location(f"{request.repository_root}/{request.session_id}")
        try:
            recording = self._start(request, may_chunk=bool(folder))
        except RuntimeError as error:
            if folder:
                raise StatusError(Code.FAILED_PRECONDITION, str(error)) from None
            # The caller is a parent process, which may well be tracing the same workers itself.
            logger.info("tracing only this process for its parent. %s", error)
            recording = self._start(request, with_workers=False)
        end = time.monotonic() + request.opts.duration_ms / 1000
        while time.monotonic() < end and not (call.finished or self._is_closed):
            if self._terminated == request.session_id:
                self._terminated = None
                break
            time.sleep(_POLL_SECONDS)
        captured = recording.stop()
        if call.finished:
            return b""
        if not folder:
            return _holding(captured)
        if host := _host_name(request.opts):
            captured[0] = dataclasses.replace(captured[0], name=host)
        try:
            # `jax.collect_profile` adds a timeline of its own, and fails if it then finds two.
            traces.write_run(folder, captured, with_timeline=False)
        except (OSError, ValueError) as error:
            message_for_caller = f"Cannot write the profile to {folder!r}: {error}"
            raise StatusError(Code.FAILED_PRECONDITION, message_for_caller) from None
        return b""

    def _terminate(self, call: Call, message: bytes) -> bytes:
        self._terminated = xprof.TerminateRequest.FromString(message).session_id
        return b""

    def _start_continuous(self, call: Call, message: bytes) -> bytes:
        request = xprof.ProfileRequest.FromString(message)
        with self._lock:
            if self._continuous:
                raise StatusError(Code.ALREADY_EXISTS, "Continuous profiling is running already.")
            self._continuous = request, self._start(request)
        return b""

    def _snapshot(self, call: Call, message: bytes) -> bytes:
        """Gives the trace since the last snapshot, and starts another."""
        with self._lock:
            request, captured = self._end_continuous()
            self._continuous = request, self._start(request)
        return _holding(captured)

    def _stop_continuous(self, call: Call, message: bytes) -> bytes:
        with self._lock:
            self._end_continuous()
        return b""

    def _end_continuous(self) -> tuple[Any, list[traces.Trace]]:
        if not self._continuous:
            raise StatusError(Code.NOT_FOUND, "No continuous profiling session found.")
        (request, recording), self._continuous = self._continuous, None
        return request, recording.stop()

    def _start(self, request: Any, may_chunk: bool = False, with_workers: bool = True) -> Recording:
        with self._lock:
            if self._is_closed:
                raise StatusError(Code.UNAVAILABLE, "The profiler's server has stopped.")
            if profiler.is_tracing():
                raise StatusError(Code.FAILED_PRECONDITION, "The program is being traced already.")
            server = self._server() if with_workers else None
            return Recording(_options(request.opts), server, may_chunk)


def _options(told: Any) -> Any:
    options = profiler.Options()
    if not told.version:
        return options
    for name in _COPIED:
        setattr(options, name, getattr(told, name))
    options.advanced_configuration = {
        name: getattr(value, kind)
        for name, value in told.advanced_configuration.items()
        if (kind := value.WhichOneof("value"))
    }
    for name, fixed in _FIXED.items():
        if getattr(told, name) != fixed:
            logger.warning("this capture cannot apply its option %s, and goes on without.", name)
    return options


def _host_name(told: Any) -> str:
    return str(
        told.advanced_configuration["override_hostname"].string_value or told.override_hostname
    )


def _holding(captured: list[traces.Trace]) -> bytes:
    return bytes(xprof.ProfileResponse(xspace=merged_trace.merge(captured)).SerializeToString())
