"""Prometheus metrics: the status report in another form, behind the same tokens and TLS."""

import http.server
import socket
import socketserver
import ssl
import threading
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pathways_plugin.common import credentials, threads
from pathways_plugin.common.address import TcpAddress
from pathways_plugin.common.errors import SetupError, StatusError
from pathways_plugin.common.users import Users, log_refusal
from pathways_plugin.front import status
from pathways_plugin.rpc import sockets
from pathways_plugin.server.session import Server

_PEER_PATIENCE_SECONDS = 10
_MAX_PEERS = 16
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


class _Report(Collector):
    def __init__(self, server: Server) -> None:
        self._server = server

    def collect(self) -> Iterator[Metric]:
        report = status.report(self._server)
        yield GaugeMetricFamily("pathways_sessions", "Open sessions", len(report["sessions"]))
        workers = report["workers"], {"worker": "rank", "slice": "slice"}
        for worker in report["workers"]:
            worker["up"] = worker["state"] in ("ready", "regrouping")
        compilations = CounterMetricFamily("pathways_compilations", "Compiles", labels=["cache"])
        for outcome, count in report["compilations"].items():
            compilations.add_metric([outcome], count)
        yield compilations
        devices = report["devices"], {"device": "id", "kind": "kind"}
        sessions = report["sessions"], {"session": "number", "user": "user", "program": "program"}
        for kind, name, text, key, (rows, labels) in (
            (GaugeMetricFamily, "device_used_bytes", "Memory in use", "bytes_in_use", devices),
            (GaugeMetricFamily, "device_limit_bytes", "Memory in all", "bytes_limit", devices),
            (GaugeMetricFamily, "worker_up", "1 unless its slice is down", "up", workers),
            (CounterMetricFamily, "worker_losses", "Times that it was lost", "losses", workers),
            (GaugeMetricFamily, "session_bytes", "Arrays and transfers", "bytes", sessions),
            (CounterMetricFamily, "session_steps", "Programs started", "steps", sessions),
        ):
            family = kind(f"pathways_{name}", text, labels=list(labels))
            for row in rows:
                if row[key] is not None:
                    family.add_metric([str(row[field]) for field in labels.values()], row[key])
            yield family


class MetricsServer(socketserver.ThreadingTCPServer):
    """Binds at once, so that a bad port fails before the devices start. Serves after `start`."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, address: TcpAddress, users: Users) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            super().__init__((address.host, address.port), _Handler)
        except OSError as error:
            raise SetupError(
                f"Cannot serve metrics on {address}: {error}. Choose another --metrics-port."
            ) from None
        self.address = TcpAddress(address.host, self.server_address[1])
        self.registry, self.users = prometheus_client.CollectorRegistry(), users
        self.tls: ssl.SSLContext | None = None  # Replacing it affects later connections.
        self._peers = threading.Semaphore(_MAX_PEERS)

    @property
    def url(self) -> str:
        return f"http{'s' * bool(self.tls)}://{self.address}/metrics"

    def start(self, server: Server) -> None:
        self.registry.register(_Report(server))
        threads.start("metrics", self.serve_forever, on_failure=self.server_close)

    def get_request(self) -> tuple[socket.socket, Any]:
        sock, peer = super().get_request()
        if self.tls:
            sock = self.tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        return sock, peer

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._peers.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except OSError:
            pass  # The peer left, or does not speak TLS.
        finally:
            self._peers.release()


class _Handler(http.server.BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = _PEER_PATIENCE_SECONDS

    def do_GET(self) -> None:
        try:
            given = self.headers.get("Authorization", "").encode(errors="replace")
            self.server.users.identify(credentials.token_in(given))
        except StatusError as error:
            log_refusal(sockets.describe_peer(self.client_address), error)
            self.send_error(HTTPStatus.UNAUTHORIZED, "Send your token as a bearer token.")
            return
        if self.path.partition("?")[0] != "/metrics":
            self.send_error(HTTPStatus.NOT_FOUND, "The only route is /metrics.")
            return
        body = prometheus_client.generate_latest(self.server.registry)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", _TEXT_FORMAT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing: a line for each scrape would bury the server's other logs."""
