"""Large transfers over a 50 ms round trip, against a bare TCP stream, between network namespaces.

sudo python benchmarks/long_link.py
"""

import contextlib
import pathlib
import statistics
import sys
import tempfile

sys.path.append(str(pathlib.Path(__file__).parent.parent / "tests"))

import sshd
from network import BOX, Network
from processes import Launcher, free_port

ROUND_TRIP_SECONDS, MEBIBYTES, ROUNDS = 0.050, 256, 5

BARE = """
    import socket
    size, data = {size}, bytearray({size})
    def receive(sock): assert sock.recv_into(data, size, socket.MSG_WAITALL) == size
    if {is_box}:
        listener = socket.create_server({address}); print()
        with listener.accept()[0] as sock:
            while what := sock.recv(1):
                if what == b"u": receive(sock); sock.sendall(b".")
                else: sock.sendall(data)
    else:
        sock = socket.create_connection({address})
        def up(): sock.sendall(b"u"); sock.sendall(data); sock.recv(1)
        def down(): sock.sendall(b"d"); receive(sock)
        while True:
            work = vars()[input()]; start = time.perf_counter(); work()
            print(time.perf_counter() - start)
"""
OURS = """
    import threading
    values, make = np.ones({size}, np.uint8), jax.jit(lambda: jnp.ones({size}, np.uint8))
    def up(x): jax.device_put(values).block_until_ready()
    def down(x): np.asarray(x)
    def beside(work):
        def small_reads(x):
            (large := threading.Thread(target=work, args=[x])).start()
            times = []
            while large.is_alive():
                start = time.perf_counter(); float(small + 1)
                times.append(time.perf_counter() - start)
            return np.median(times)
        return small_reads
    small, beside_up, beside_down = jnp.ones(()), beside(up), beside(down)
    while True:
        work, x = vars()[input()], make().block_until_ready(); start = time.perf_counter()
        print(work(x) or time.perf_counter() - start)
"""


def seconds(client, work):
    client.popen.stdin.write(f"{work}\n".encode())
    return float(client.read_line())


def main(launch, folder):
    network, size = Network(launch, ROUND_TRIP_SECONDS), MEBIBYTES * 2**20
    fields = {"size": size, "address": (BOX, free_port())}
    launch.program(BARE.format(is_box=True, **fields), under=network.box).read_line()
    clients = {"TCP": launch.program(BARE.format(is_box=False, **fields), under=network.laptop)}
    state = {"XDG_STATE_HOME": folder}
    server = launch.server("--tls-self-signed", listen=f"{BOX}:0", under=network.box, **state)
    for name, settings in (
        ("TLS", {"target": server.target, **state}),
        ("ssh", sshd.start(launch, folder, BOX, network.box).client),
    ):
        clients[name] = launch.program(OURS.format(size=size), under=network.laptop, **settings)
    for work in ("up", "down"):
        rounds = [{n: seconds(c, work) for n, c in clients.items()} for _ in range(ROUNDS)]
        rates = {n: MEBIBYTES / statistics.median(r[n] for r in rounds) for n in clients}
        for name, rate in rates.items():
            print(f"{work:5}{name}: {rate:.0f} MiB/s, {rate / rates['TCP']:.2f} of TCP's", end="")
            if name != "TCP":
                trips = seconds(clients[name], f"beside_{work}") / ROUND_TRIP_SECONDS
                print(f". A small read meanwhile takes {trips:.1f} round trips", end="")
            print(flush=True)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as name,
        contextlib.closing(Launcher(pathlib.Path(name))) as launcher,
    ):
        main(launcher, pathlib.Path(name))
