"""A local port that leads to a server. A test can break its connections, or count round trips."""

import contextlib
import glob
import pathlib
import select
import socket
import threading
import time

from processes import free_port


class ForwardedPort:
    """As `ssh -L` makes one."""

    def __init__(self, server):
        self.server, self._port, self._sockets = server, free_port(), []
        self.client = {"target": f"localhost:{self._port}", "PATHWAYS_TOKEN": server.token}
        self.bytes_up = 0
        self.open()

    def open(self):
        self._sockets = [listener := socket.create_server(("127.0.0.1", self._port))]
        self._accepting = threading.Thread(target=self._accept, args=[listener], daemon=True)
        self._accepting.start()

    def close(self):
        while self._sockets:
            with self._sockets.pop(0) as sock, contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            self._accepting.join()  # The listener is first, and its thread may still add sockets.

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(near := listener.accept()[0])
                try:
                    far = socket.create_connection(self.server.address.split(":"))
                except ConnectionRefusedError:
                    near.shutdown(socket.SHUT_RDWR)
                    continue
                self._sockets.append(far)
                for ends in ((near, far), (far, near)):
                    # Nagle's algorithm would keep small messages back, for up to 40 ms.
                    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(2**18):
                if source.getsockname()[1] == self._port:
                    self.bytes_up += len(data)
                self._deliver(data, target)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def _deliver(self, data, target):
        target.sendall(data)


class CountingPort(ForwardedPort):
    """Holds the server's bytes back until the client can do nothing more without them. Each such
    wait is a round trip, however slow or busy this machine is."""

    def __init__(self, server):
        self._held, self._lock = None, threading.Lock()
        super().__init__(server)

    def count_round_trips(self, client):
        """Of what the client does from `resume` until it prints."""
        pids = [client.pid, self.server.pid]
        pids += [child.pid for child in (*client.children(), *self.server.children())]
        self._held, count = [], 0
        client.resume()
        while True:
            while not _becomes_idle(pids, seconds=1):
                self._keep_alive()
            is_done = select.select([client.popen.stdout], [], [], 0)[0]
            with self._lock:
                held, self._held = self._held, None if is_done else []
                for data, target in held:
                    target.sendall(data)
            if is_done:
                return count
            count += bool(held)

    def _keep_alive(self):
        """The link gives up on a silent connection, and compiling on a busy machine can outlast its
        patience. One byte is a sign of life, but no answer."""
        with self._lock:
            if self._held:
                data, target = self._held.pop(0)
                target.sendall(data[:1])
                if rest := data[1:]:
                    self._held.insert(0, (rest, target))

    def _deliver(self, data, target):
        with self._lock:
            if self._held is not None and target.getsockname()[1] == self._port:
                self._held.append((data, target))
                return
        target.sendall(data)


def _becomes_idle(pids, seconds):
    """Whether, within that time, no thread of theirs wants a core for a few milliseconds."""
    quiet, deadline = 0, time.monotonic() + seconds
    while quiet < 8:
        if not quiet and time.monotonic() > deadline:
            return False
        time.sleep(0.001)
        threads = (file for pid in pids for file in glob.glob(f"/proc/{pid}/task/*/stat"))
        quiet = 0 if any(map(_is_running, threads)) else quiet + 1
    return True


def _is_running(file):
    with contextlib.suppress(OSError):
        return pathlib.Path(file).read_text().rpartition(") ")[2][0] in "RD"
