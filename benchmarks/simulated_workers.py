"""Workers that only acknowledge, all in this process: `simulated_workers.py TARGET COUNT`.

Each has one device and its own two calls to the head, for one session. Programs are compiled once,
for real, because the client needs to learn their outputs. Where real workers would gather their
answers along a tree, its root answers at once.
"""

import dataclasses
import functools
import pickle
import sys
import threading
import time

from pathways_plugin.client import probe
from pathways_plugin.cluster import membership_pb2 as pb
from pathways_plugin.cluster import messages, wire_format
from pathways_plugin.common import address, config, versions
from pathways_plugin.common.address import Endpoint
from pathways_plugin.compat import devices
from pathways_plugin.rpc.client import Stream
from pathways_plugin.runtime.cache import new_cache
from pathways_plugin.runtime.machine import Machine

head, count = Endpoint(address.parse_target(sys.argv[1], ""), config.token()), int(sys.argv[2])
machine = Machine(devices.open_backend("cpu", count), new_cache(None))
platform = dataclasses.replace(machine.platform, devices=machine.platform.devices[:1])
described = pickle.dumps((platform, machine.default_options))
compile_once = functools.cache(lambda source: machine.compile(source, None).signature)


def acknowledge(rank, work, batch):
    for message in batch:
        for_all = False
        match message:
            case messages.Compile(_, source, reporter):
                signature = reporter == rank and compile_once(source)
                value = messages.ProgramFacts(signature, False, False), machine.compilations()
            case messages.GetDefaultLayout(_, dtype, shape):
                value = machine.default_layout(0, dtype, shape)
            case messages.Wait(ranks=ranks) if not ranks or rank == ranks[0]:
                value, for_all = None, bool(ranks)
            case _:
                continue
        frame = wire_format.frame(messages.Answer(message.call, value, for_all=for_all))
        work.send(b"".join(frame))


def worker(rank):
    def trade(**message):
        join.send(pb.FromSupervisor(**message).SerializeToString())
        return pb.ToSupervisor.FromString(join.receive())

    join = Stream(head, wire_format.JOIN_METHOD, {})
    trade(hello=pb.Hello(versions=versions.with_python()))
    trade(register=pb.Register(rank=rank, devices=described))
    reset = pb.ToSupervisor.FromString(join.receive()).command
    form = trade(report=pb.Report(allotment=reset.allotment, number=reset.number, standby=1))
    headers = {
        wire_format.PROCESS_KEY_HEADER: form.command.form.process_key,
        wire_format.ALLOTMENT_HEADER: str(reset.allotment),
    }
    work = Stream(head, wire_format.WORK_METHOD, headers)
    frames = wire_format.FrameReader(functools.partial(acknowledge, rank, work))
    while True:
        frames.feed(work.receive())


sys.setswitchinterval(1)  # Or a thousand threads that wait for the GIL would each wake every 5 ms.
probe.wait_for_listener(head.address, 60)
for rank in range(count):
    threading.Thread(target=worker, args=[rank], daemon=True).start()
time.sleep(3600)
