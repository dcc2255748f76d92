"""The port of `jax.profiler.start_server`: pathwaysutils' `POST /profiling`, and XProf's gRPC."""

import contextlib
import hmac
import http.server
import json
import socket
import socketserver
import threading
import urllib.parse
import weakref
from http import HTTPStatus
from typing import Any

import jax

from pathways_plugin.common import config, storage
from pathways_plugin.common.address import TcpAddress
from pathways_plugin.common.errors import Code, SetupError, StatusError
from pathways_plugin.profiling import unary_server, xprof_service

_MAX_BODY_BYTES = 2**14
_MAX_DURATION_MS = 3_600_000
_PEER_PATIENCE_SECONDS = 10
_POLL_SECONDS = 0.1


class Endpoint:
    """It stops when it is dropped, as JAX's own server does."""

    def __init__(self, port: int, current: xprof_service.CurrentServer) -> None:
        server = _Server(port, config.profiling_endpoint(), current)
        threading.Thread(
            target=server.serve_forever,
            args=[_POLL_SECONDS],
            name="pathways-profiling",
            daemon=True,
        ).start()
        self.stop = weakref.finalize(self, server.stop)


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(
        self, port: int, settings: config.ProfilingEndpoint, current: xprof_service.CurrentServer
    ) -> None:
        self.settings, self.stopping = settings, threading.Event()
        self.xprof = xprof_service.Service(current, self.checked_location)
        address = TcpAddress(settings.host, port)
        if not settings.token and not address.is_local:
            raise SetupError(
                f"Refusing to serve profiles on {address} to anyone. Set {config.PROFILING_TOKEN}, "
                f"or unset {config.PROFILING_HOST}."
            )
        self.address_family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        try:
            super().__init__((settings.host, port), _Handler)
        except (OSError, OverflowError) as error:
            raise SetupError(f"Cannot serve profiles on {address}: {error}") from None

    def stop(self) -> None:
        self.stopping.set()
        self.shutdown()
        self.server_close()
        self.xprof.close()

    def check_caller(self, authorization: str, is_web_page: bool) -> None:
        if token := self.settings.token:
            given = authorization.encode(errors="replace")
            if not hmac.compare_digest(given, f"Bearer {token}".encode()):
                raise _Refusal(HTTPStatus.UNAUTHORIZED, "The bearer token is missing or wrong.")
        elif is_web_page:  # It can reach loopback.
            raise _Refusal(HTTPStatus.FORBIDDEN, "Web pages may not start a profile.")

    def checked_location(self, location: str) -> str:
        try:
            if buckets := self.settings.buckets:
                return storage.Roots(buckets).admit(location)
            if storage.is_url(location) or "\0" in location:
                return storage.resolve(location)
        except (StatusError, SetupError):
            places = " or ".join(buckets) or "a folder, gs:// or s3://"
            raise _Refusal(HTTPStatus.BAD_REQUEST, f"{location!r} is not in {places}.") from None
        return location

    def answer_grpc(self, call: unary_server.Call, message: bytes) -> bytes:
        try:
            self.check_caller(call.headers.get("authorization", ""), "origin" in call.headers)
            return self.xprof.answer(call, message)
        except _Refusal as refusal:
            code, detail = Code.PERMISSION_DENIED, refusal.detail
            if refusal.status == HTTPStatus.UNAUTHORIZED:
                code = Code.UNAUTHENTICATED
                detail += (
                    f" XProf cannot send one: start the program without {config.PROFILING_TOKEN} "
                    "and capture on its machine or through a tunnel, or use POST /profiling."
                )
            raise StatusError(code, detail) from None

    def may_stay_idle(self, seconds: float) -> bool:
        """A parent keeps its connection between traces. With a token, strangers can connect."""
        is_too_long = self.settings.token and seconds > _PEER_PATIENCE_SECONDS
        return not (is_too_long or self.stopping.is_set())


class _Refusal(Exception):
    def __init__(self, status: HTTPStatus, detail: str) -> None:
        self.status, self.detail = status, detail


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Server
    timeout = _PEER_PATIENCE_SECONDS

    def handle(self) -> None:
        with contextlib.suppress(
            ConnectionError, TimeoutError
        ):  # The peer's, and not worth a word.
            if unary_server.is_http2(self.connection):
                connection = unary_server.Connection(self.connection, self.server.answer_grpc)
                connection.serve(self.server.may_stay_idle)
            else:
                super().handle()

    def do_POST(self) -> None:
        try:
            self.server.check_caller(
                self.headers.get("Authorization", ""), "Origin" in self.headers
            )
            if urllib.parse.urlsplit(self.path).path != "/profiling":
                raise _Refusal(HTTPStatus.NOT_FOUND, "The only route is POST /profiling.")
            self._profile(*self._read_request())
            status, answer = HTTPStatus.OK, {"response": "profiling completed"}
        except _Refusal as refusal:
            status, answer = refusal.status, {"detail": refusal.detail}
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """The program's standard error is not ours to fill."""

    def _read_request(self) -> tuple[float, str]:
        try:
            size = int(self.headers.get("Content-Length", ""))
            request = json.loads(self.rfile.read(size)) if 0 <= size <= _MAX_BODY_BYTES else None
        except (ValueError, RecursionError):
            request = None
        match request:
            case {"duration_ms": int(duration), "repository_path": str(path)} if (
                type(duration) is int and 0 < duration <= _MAX_DURATION_MS and path.strip()
            ):
                return duration / 1000, self.server.checked_location(path.strip())
        raise _Refusal(
            HTTPStatus.BAD_REQUEST,
            f"Send JSON with duration_ms, a whole number from 1 to {_MAX_DURATION_MS}, and "
            "repository_path, a folder or an object store's URL.",
        )

    def _profile(self, seconds: float, location: str) -> None:
        try:
            jax.profiler.start_trace(location)
        except RuntimeError as error:
            raise _Refusal(HTTPStatus.CONFLICT, str(error)) from None
        self.server.stopping.wait(seconds)
        try:
            jax.profiler.stop_trace()
        except Exception as error:
            detail = f"Cannot write the profile to {location!r}: {error}"
            raise _Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, detail) from None
