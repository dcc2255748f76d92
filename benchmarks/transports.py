"""Our transport on ngh2 against grpcio, as a server and as a client, taking turns.

python benchmarks/transports.py
"""

import contextlib
import time

import cluster
from contenders import HERE, TOKEN, Driver, server
from run import take_turns

from pathways_plugin.client import probe
from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster.wire_format import JOIN_METHOD
from pathways_plugin.common import address
from pathways_plugin.rpc import client, grpcio_client


def as_servers(stack):
    alone = ["--single-process"]
    servers = {
        "ngh2": server(flags=alone),
        "grpcio": server(HERE / "grpcio_server.py", flags=alone),
    }
    drivers = {}
    for name, running in servers.items():
        driver = Driver(name, "proxy", stack.enter_context(running).target)
        drivers[name] = stack.enter_context(contextlib.closing(driver))
    for title, *work in (
        ("A chain of tiny calls", "Chain", [], 3000),
        ("Execute and fetch a scalar", "Fetch", [], 400),
    ):
        print(f"{title}, by the server's transport")
        take_turns(list(drivers), lambda name, work=work: drivers[name].measure(*work))


def as_clients(stack):
    """A worker's Work call and its votes are such exchanges, in the middle of every step."""
    at = cluster.free_address()
    stack.enter_context(cluster.head(at, "--workers", 1))
    head = address.Endpoint(address.parse_target(at, ""), TOKEN)
    probe.wait_for_listener(head.address, 60)
    streams = {
        "ngh2": client.Stream(head, JOIN_METHOD, {}),
        "grpcio": grpcio_client.Stream(head, JOIN_METHOD),
    }
    heartbeat = pb.FromSupervisor(heartbeat=pb.Heartbeat()).SerializeToString()

    def round_trip(name, count=2000):
        start = time.perf_counter()
        for _ in range(count):
            streams[name].send(heartbeat)
            streams[name].receive()
        return (time.perf_counter() - start) / count

    print("A message to a head and its answer, by the client's transport")
    take_turns(list(streams), round_trip)
    for stream in streams.values():
        stream.close()


if __name__ == "__main__":
    for measure in (as_servers, as_clients):
        with contextlib.ExitStack() as stack:
            measure(stack)
