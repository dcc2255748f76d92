"""Logs for Google Cloud Logging."""

import http.server
import json
import threading

import pytest
from processes import wait_until

pytestmark = pytest.mark.any_server

# The library asks a metadata server where it runs, by a name that no variable changes.
NOWHERE = {"http_proxy": "http://127.0.0.1:9", "no_proxy": "127.0.0.1", "PATHWAYS_CLOUD_LOGGING": 1}


def test_missing_credentials_give_one_warning(launch, server, tmp_path):
    code = """
        import logging, threading
        jax.devices()
        logging.basicConfig(format="mine: %(message)s")
        logging.warning("hello")
        [thread.join() for thread in threading.enumerate() if "cloud" in thread.name]
    """
    program = launch.program(code, target=server.target, HOME=tmp_path, **NOWHERE).succeeds()
    assert program.stderr.count("PATHWAYS_CLOUD_LOGGING is set, but logs stay here") == 1
    assert "mine: hello" in program.stderr


def test_the_clients_logs_are_sent_when_asked(launch, server):
    entries = []

    class Service(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            entries.extend(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))["entries"]
            )
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"{}")

    with http.server.HTTPServer(("127.0.0.1", 0), Service) as service:
        threading.Thread(target=service.serve_forever).start()
        code = f"""
            import functools, logging
            from google.auth.credentials import AnonymousCredentials
            from google.cloud import logging as cloud
            cloud.Client = functools.partial(
                cloud.Client, project="p", credentials=AnonymousCredentials(), _use_grpc=False,
                client_options={{"api_endpoint": "http://127.0.0.1:{service.server_port}"}},
            )
            jax.devices()
            logging.getLogger("mine").error("step %d", 7)
            input()
        """
        try:
            launch.program(code, target=server.target, **NOWHERE)
            (entry,) = wait_until(lambda: [e for e in entries if "step 7" in str(e)])
        finally:
            service.shutdown()
    assert entry["severity"] == 500  # ERROR
