"""Workers that only acknowledge, all in this process: `simulated_workers.py TARGET COUNT`.

Each has one device and its own two calls to the head. Programs are compiled once, for real, because
the client needs to learn their outputs.
"""

import base64
import dataclasses
import functools
import json
import pickle
import sys
import threading
import time

from pathways_plugin.client import probe
from pathways_plugin.cluster import frames as cluster
from pathways_plugin.common import address, config, versions
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.specs import ProgramFacts
from pathways_plugin.compat import devices
from pathways_plugin.rpc import client as rpc
from pathways_plugin.rpc import framing
from pathways_plugin.runtime import opening
from pathways_plugin.runtime.machine import Machine

head, count = Endpoint(address.parse_target(sys.argv[1], ""), config.token()), int(sys.argv[2])
machine = Machine(devices.open_backend("cpu", count), opening.new_cache(None))
platform = dataclasses.replace(machine.platform, devices=machine.platform.devices[:1])
described = base64.b64encode(pickle.dumps((platform, machine.default_options))).decode()
compile_once = functools.cache(lambda source: machine.compile(source, None).signature)


def acknowledge(rank, work, batch):
    for name, *arguments in batch:
        answer = None
        if name == "compile":
            facts = arguments[4] == rank and ProgramFacts(compile_once(arguments[3]), False, False)
            answer = facts, machine.compilations()
        elif name == "default_layout":
            answer = machine.default_layout(0, *arguments[2:])
        elif name != "wait":
            continue
        work.send(framing.as_chunk(b"".join(cluster.frame(("answer", arguments[0], answer, None)))))


def worker(rank):
    line = rpc.Stream(head, cluster.JOIN_METHOD, {})
    for message in (
        {"say": "hello", "versions": versions.with_python()},
        {
            "say": "describe",
            "devices": described,
            "rank": rank,
            "host": "",
            "pid": 0,
            "address": "",
        },
        {"say": "standby", "commands": 0, "port": 0},
    ):
        line.send(json.dumps(message).encode())
        order = json.loads(line.receive())
    ticket = {cluster.TICKET_HEADER: order["ticket"]}
    work = rpc.Stream(head, cluster.WORK_METHOD, ticket, chunked=True)
    frames = cluster.FrameReader(functools.partial(acknowledge, rank, work))
    while True:
        frames.feed(work.receive())


probe.wait_for_listener(head.address, 60)
for rank in range(count):
    threading.Thread(target=worker, args=[rank], daemon=True).start()
time.sleep(3600)
