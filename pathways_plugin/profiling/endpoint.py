"""The port of `jax.profiler.start_server`: pathwaysutils' `POST /profiling`, and XProf's gRPC."""

import contextlib
import hmac
import http.server
import json
import socket
import socketserver
import threading
import time
import urllib.parse
import weakref
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import jax

from pathways_plugin.common import config, credentials, storage, threads
from pathways_plugin.common.address import TcpAddress
from pathways_plugin.common.errors import Code, SetupError, StatusError, as_status
from pathways_plugin.profiling import xprof_service
from pathways_plugin.rpc.connection import Call, Connection, Handler
from pathways_plugin.rpc.handlers import Unary

_MAX_BODY_BYTES = 2**14
_MAX_GRPC_BYTES = 2**16
_MAX_DURATION_MS = 3_600_000
_PEER_PATIENCE_SECONDS = 10
_POLL_SECONDS = 0.1


class ProfilerPort:
    """It stops when it is dropped, as JAX's own server does."""

    def __init__(self, port: int, current: xprof_service.CurrentServer) -> None:
        server = _Server(port, config.profiling_endpoint(), current)
        serve = server.serve_forever
        threads.start("pathways-profiling", serve, _POLL_SECONDS, on_failure=server.server_close)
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
            super().__init__((settings.host, port), _HttpHandler)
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
        elif is_web_page:  # Any page in the user's browser can send a request to loopback.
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

    def serve_grpc(self, sock: socket.socket) -> None:
        """A parent process keeps its connection between traces. But with a token the port is open
        to other machines, so there an idle connection is dropped."""
        sock.settimeout(None)
        connection, last_busy = Connection(sock, self._route), time.monotonic()
        reader = connection.start_reader()
        while reader.is_alive():
            if connection.has_calls:
                last_busy = time.monotonic()
            elif self.stopping.is_set() or (
                self.settings.token and time.monotonic() - last_busy > _PEER_PATIENCE_SECONDS
            ):
                connection.shut_down()
            reader.join(_POLL_SECONDS)

    def _route(self, call: Call) -> Handler:
        authorization = call.header(credentials.TOKEN_HEADER, required=False).decode("latin-1")
        with _as_grpc_error():
            self.check_caller(authorization, bool(call.header("origin", required=False)))

        def answer(message: bytes) -> None:
            try:
                with _as_grpc_error():
                    call.reply(self.xprof.answer(call, message))
            except Exception as error:
                call.finish(as_status(error))

        def start(message: bytes) -> None:
            threads.start("pathways-xprof", answer, message, on_failure=call.connection.shut_down)

        return Unary(start, _MAX_GRPC_BYTES)


@contextlib.contextmanager
def _as_grpc_error() -> Iterator[None]:
    try:
        yield
    except _Refusal as refusal:
        if refusal.status != HTTPStatus.UNAUTHORIZED:
            raise StatusError(Code.PERMISSION_DENIED, refusal.detail) from None
        raise StatusError(
            Code.UNAUTHENTICATED,
            f"{refusal.detail} XProf cannot send one: start the program without "
            f"{config.PROFILING_TOKEN} and capture on its machine or through a tunnel, or use "
            "POST /profiling.",
        ) from None


class _Refusal(Exception):
    def __init__(self, status: HTTPStatus, detail: str) -> None:
        self.status, self.detail = status, detail


class _HttpHandler(http.server.BaseHTTPRequestHandler):
    server: _Server
    timeout = _PEER_PATIENCE_SECONDS

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError, TimeoutError):  # The peer left, or stalled.
            # HTTP/2 begins with "PRI", and no HTTP/1 request that we serve begins with "PR".
            if self.connection.recv(2, socket.MSG_PEEK) == b"PR":
                self.server.serve_grpc(self.connection)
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
        """Logs nothing, as that would go to the user's standard error."""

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
