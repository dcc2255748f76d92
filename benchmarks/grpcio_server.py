"""`pathways serve`, with grpcio's server in place of rpc/connection.py, for transports.py."""

import concurrent.futures
import queue
import sys
import threading

import grpc

from pathways_plugin.cli.main import main
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.listener import Listener


class Call:
    """As much of our `Call`, and of its `Connection`, as the benchmark's handlers use."""

    socket, finished = None, False

    def __init__(self, details):
        self.method, self._headers = details.method, dict(details.invocation_metadata)
        self.connection, self.replies, self.work = self, queue.SimpleQueue(), set()
        self.after_batch = self.work.add
        self.admit = self.widen = self.abort = lambda *arguments: None

    def header(self, name, required=True):
        value = self._headers.get(name, b"")
        return value if isinstance(value, bytes) else value.encode()

    def send(self, message, now=True):
        self.replies.put(message)

    def send_framed(self, parts):
        for prefix, data in parts:
            self.send(bytes(prefix[len(framing.prefix(0)) :]) + data)

    def reply(self, message):
        self.send(message)
        self.finish()

    def finish(self, error=None):
        self.replies.put(None)

    def read(self, handler, requests):
        for request in requests:
            handler.on_data(framing.prefix(len(request)) + request)
            while self.work:
                self.work.pop()()
        handler.on_end()
        while self.work:
            self.work.pop()()


class Methods(grpc.GenericRpcHandler):
    def __init__(self, route):
        self._route = route

    def service(self, details):
        def serve(requests, context):
            call = Call(details)
            threading.Thread(target=call.read, args=[self._route(call), requests]).start()
            return iter(call.replies.get, None)

        return grpc.stream_stream_rpc_method_handler(serve)


def start(listener, route):
    listener.close()
    listener.grpcio = grpc.server(concurrent.futures.ThreadPoolExecutor(64), [Methods(route)])
    listener.grpcio.add_insecure_port(str(listener.address))
    listener.grpcio.start()


Listener.start = start
sys.argv += ["--drain-seconds", "0"]  # `Call` never ends a session.
main()
