"""`POST /profiling`, which `jax.profiler.start_server` serves and `collect_profile` calls."""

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

from pathways_plugin import config, storage
from pathways_plugin.address import TcpAddress
from pathways_plugin.errors import SetupError, StatusError

_MAX_BODY_BYTES = 2**14
_MAX_DURATION_MS = 3_600_000
_PEER_PATIENCE_SECONDS = 10
_POLL_SECONDS = 0.1


class Endpoint:
    """It stops when it is dropped, as JAX's own server does."""

    def __init__(self, port: int) -> None:
        server = _Server(port, config.profiling_endpoint())
        threading.Thread(
            target=server.serve_forever,
            args=[_POLL_SECONDS],
            name="pathways-profiling",
            daemon=True,
        ).start()
        self.stop = weakref.finalize(self, server.stop)


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, port: int, settings: config.ProfilingEndpoint) -> None:
        self.settings, self.stopping = settings, threading.Event()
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


class _Refusal(Exception):
    def __init__(self, status: HTTPStatus, detail: str) -> None:
        self.status, self.detail = status, detail


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Server
    timeout = _PEER_PATIENCE_SECONDS

    def do_POST(self) -> None:
        try:
            self._check_caller()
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

    def _check_caller(self) -> None:
        if token := self.server.settings.token:
            given = self.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, f"Bearer {token}".encode()):
                raise _Refusal(HTTPStatus.UNAUTHORIZED, "The bearer token is missing or wrong.")
        elif "Origin" in self.headers:  # A web page can reach loopback.
            raise _Refusal(HTTPStatus.FORBIDDEN, "Web pages may not start a profile.")
        if urllib.parse.urlsplit(self.path).path != "/profiling":
            raise _Refusal(HTTPStatus.NOT_FOUND, "The only route is POST /profiling.")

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
                return duration / 1000, self._checked_location(path.strip())
        raise _Refusal(
            HTTPStatus.BAD_REQUEST,
            f"Send JSON with duration_ms, a whole number from 1 to {_MAX_DURATION_MS}, and "
            "repository_path, a folder or an object store's URL.",
        )

    def _checked_location(self, location: str) -> str:
        try:
            if buckets := self.server.settings.buckets:
                return storage.Roots(buckets).admit(location)
            if storage.is_url(location) or "\0" in location:
                return storage.resolve(location)
        except (StatusError, SetupError):
            places = " or ".join(buckets) or "a folder, gs:// or s3://"
            raise _Refusal(HTTPStatus.BAD_REQUEST, f"{location!r} is not in {places}.") from None
        return location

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
