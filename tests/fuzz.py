"""Feeds damaged input to our parsers, the transport and the session core, under a memory cap.

    python tests/fuzz.py [--seconds 600] [--seed 0] [--rounds N]

It fails on a crash, a round that hangs, an error of ours, or growth. XLA's own formats, programs
and their options, are left whole: a client that is let in is trusted with the compiler.
"""

import argparse
import base64
import contextlib
import faulthandler
import functools
import gc
import itertools
import json
import logging
import random
import resource
import socket
import tempfile
import threading
import time
import types

import jax
import ngh2
import psutil
import raw
from peer import Peer

from pathways_plugin.common import address, credentials, sizes
from pathways_plugin.common.errors import Code, SetupError, StatusError
from pathways_plugin.common.storage import Roots
from pathways_plugin.common.users import Users
from pathways_plugin.front import service
from pathways_plugin.link import wire_format as link_format
from pathways_plugin.link.far_end import Links
from pathways_plugin.protocol import extensions, messages, plugin_text
from pathways_plugin.rpc import framing
from pathways_plugin.rpc.connection import Connection
from pathways_plugin.rpc.watchdog import Watchdog
from pathways_plugin.runtime.cache import ProgramCache
from pathways_plugin.runtime.machine import Machine
from pathways_plugin.server import requests
from pathways_plugin.server.allotment import SingleProcess
from pathways_plugin.server.limits import Limits
from pathways_plugin.server.session import Server
from pathways_plugin.transfers import wire_format

MEMORY_CAP_BYTES = 2**32
ALLOWED_GROWTH_BYTES = 2**25
HANG_SECONDS = 60
TOKEN = "secret"
EXTREMES = [0, 1, -1, 2, 3, 4, 255, 2**31 - 1, -(2**31), 2**48, 2**62, 2**63 - 1]
ODD_JSON = [
    *EXTREMES,
    None,
    True,
    1.5,
    1e400,
    "",
    "x",
    "\ud800",
    "-1",
    [],
    [[]],
    [0, 0],
    {},
    {"": 0},
]
TARGETS = [
    "grpc://box:1",
    "[::1]:80",
    "unix:/a%20b",
    "grpcs://box:443",
    "ssh://me@box:22",
    "1.5GiB",
]


def damage(randomness, data):
    data = bytearray(data)
    for _ in range(randomness.choice([1, 1, 1, 2, 5])):
        at, size = randomness.randrange(len(data) + 1), randomness.choice([1, 1, 1, 4, 16])
        choices = [randomness.randbytes(size), b"", b"\xff" * size, data[at : at + size] * 2]
        data[at : at + size] = randomness.choice([*choices, bytes([randomness.randrange(8)])])
    return bytes(data)


def damage_field(randomness, message):
    """Keeps it parseable, so that it gets further in."""
    if not (fields := message.ListFields()):
        return
    field, value = randomness.choice(fields)
    repeated = hasattr(value, "append")
    at = randomness.randrange(len(value)) if repeated else None
    old = value[at] if repeated else value
    if repeated and randomness.random() < 0.3:
        value.append(old) if randomness.random() < 0.5 else value.pop(at)
    elif hasattr(old, "ListFields"):
        damage_field(randomness, old)
    else:
        new = damage(randomness, old) if isinstance(old, bytes) else randomness.choice(EXTREMES)
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            value.__setitem__(at, new) if repeated else setattr(message, field.name, new)


def damage_json(randomness, value):
    if isinstance(value, dict | list) and value and randomness.random() < 0.85:
        key = randomness.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        value[key] = damage_json(randomness, value[key])
        return value
    return randomness.choice(ODD_JSON)


def fuzz_text(randomness, server):
    text = damage(randomness, randomness.choice(TARGETS).encode()).decode(errors="surrogateescape")
    sizes.parse(text)
    with contextlib.suppress(SetupError):
        target = address.parse_target(text, "")
        if isinstance(target, address.SshTarget):
            assert not set(target.host) & set(" ;`$'\"\n%"), target
            assert not set(target.user or "") & set(";`(|&'\"\n"), target
            assert address.parse_target(str(target), "") == target
            assert not target.host.startswith("-"), target
    with contextlib.suppress(StatusError):
        plugin_text.parse(damage(randomness, b"""{profileRequest: {'a': [1, {"b": "c"}]}}"""))


def fuzz_transport(randomness, server):
    client, framed = ngh2.Connection(ngh2.Role.CLIENT), lambda m: framing.prefix(len(m)) + m
    client.initiate_connection()
    with contextlib.closing((peer := Peer(server)).session):
        headers = {":method": "POST", ":scheme": "http", ":authority": "x"}
        headers |= {
            credentials.TOKEN_HEADER: f"Bearer {TOKEN}",
            wire_format.CHALLENGE_HEADER: "0:0:0",
        }
        headers[extensions.SESSION_HEADER] = str(peer.session.id)
        store = messages.StoreMetadata(session_id=peer.session.id, handle=1, buffer_size=3)
        binary = {
            messages.STORE_HEADER: store.SerializeToString(),
            messages.SESSION_HEADER: raw.session_metadata(TOKEN),
        }
        bodies = [
            raw.request(1, "init").SerializeToString(),
            messages.HostBufferChunk(data=b"abc").SerializeToString(),
            messages.HostBufferName(session_id=peer.session.id, handle=1).SerializeToString(),
            messages.ReadFromDiskRequest(metadata=store).SerializeToString(),
            *(
                wire_format.ADDRESSES + bytes(16),
                wire_format.RELEASE,
                b"",
                bytes(5000),
            ),
            wire_format.CHUNK + b"abcd",
        ]
        # A trace is slow, and a kill would close the session from a thread of its own.
        methods = sorted(set(service.METHODS) - {extensions.PROFILE_METHOD, extensions.KILL_METHOD})

        def sometimes(data):
            return damage(randomness, data) if randomness.random() < 0.2 else data

        for method in randomness.choices(methods, k=4):
            headers |= {name: base64.b64encode(sometimes(v)).decode() for name, v in binary.items()}
            pairs = [(k.encode(), v.encode()) for k, v in {":path": method, **headers}.items()]
            chosen = randomness.choices(bodies, k=randomness.choice([1, 1, 3]))
            data = b"".join(sometimes(framed(sometimes(body))) for body in chosen)
            client.send_data(client.send_request(pairs), data, end_stream=randomness.random() < 0.7)
        near, far = socket.socketpair()
        # The server waits for a peer that does not read, and damage can ask for 1,000 replies.
        reader = threading.Thread(target=discard_replies, args=[near])
        with near:
            connection = Connection(far, functools.partial(service.route, server), watchdog())
            near.sendall(sometimes(client.data_to_send()))
            near.shutdown(socket.SHUT_WR)
            reader.start()
            connection.serve()
            reader.join()


def fuzz_link(randomness, server):
    def sometimes(data):
        return damage(randomness, data) if randomness.random() < 0.2 else data

    request = vars(link_format.LinkRequest("open", TOKEN, "s" * 32, 3.0))
    if randomness.random() < 0.2:
        request = damage_json(randomness, request)
    body = json.dumps(request).encode()
    data = sometimes(link_format.MAGIC + len(body).to_bytes(2, "little") + body)
    for kind in [link_format.Kind.OPEN, *randomness.choices(list(link_format.Kind), k=8)]:
        number = randomness.choice([0, 0, 0, 1, 30, randomness.choice(EXTREMES) % 2**64])
        contents = randomness.randbytes(min(number, 30)) * (kind is link_format.Kind.DATA)
        data += sometimes(link_format.frame(kind, randomness.randrange(3), number) + contents)
    links = Links(types.SimpleNamespace(adopt=lambda sock, link: sock.close()), server.users, 3)
    near, far = socket.socketpair()
    with near:
        near.sendall(data[1:])
        near.shutdown(socket.SHUT_WR)
        if not links.take(types.SimpleNamespace(socket=far), data[:1]):
            far.close()
        discard_replies(near)
    for link in list(links._links.values()):
        link.call(link.end, "")


def discard_replies(sock):
    with contextlib.suppress(ConnectionError):
        while sock.recv(2**16):
            pass


@functools.cache
def watchdog():
    return Watchdog()


@functools.cache
def program():
    return raw.compile_fields(lambda x: x + 1, (2,), donate=0)


def plugin_programs(folder):
    devices = {"device_ids": [0, 1]}
    tiling = base64.b64encode(raw.tiles(2)).decode()
    array = {
        "shape": [2],
        "dtype": "float32",
        "devices": devices,
        "memory_kind": "device",
        "tiling": tiling,
    }
    sharding = {"type": "OTHER", "tileAssignmentDimensions": [2], "tileAssignmentDevices": [0, 1]}
    shape = {"elementType": "F32", "dimensions": [2]}
    stored = {"b64_location": base64.b64encode(folder.encode()).decode(), "b64_name": "eA=="}
    return [
        {extensions.MEMORY_STATS_REQUEST: {"devices": devices}},
        {extensions.SNAPSHOT_REQUEST: {"number": 1, "arrays": [array]}},
        {extensions.CHECK_FOLDER_REQUEST: {"location": folder, "timeout": {"seconds": 1}}},
        {wire_format.FETCH_REQUEST: {"stream": 1, "devices": devices, "shards": [0, 1]}},
        {
            "persistenceReadRequest": {
                **stored,
                "shape": shape,
                "devices": devices,
                "b64_hlo_sharding_string": tiling,
                "timeout": {"seconds": 1},
            }
        },
        {
            "reshardRequest": {
                "donateInput": True,
                "inSharding": [sharding],
                "outSharding": [sharding],
            }
        },
    ]


def fuzz_session(randomness, server):
    with contextlib.closing((peer := Peer(server)).session):
        single, other, both = peer.put([1, 2]), peer.put([3, 4], (1,)), peer.put([1, 2], (0, 1))
        executable = {
            "loaded_executable_handle": peer.call("compile", **program()).loaded_executable_handle
        }
        tiled, new = raw.spec((4,), (0, 1), tiling=raw.tiles(2)), itertools.count(1000)
        whole = {"shape": tiled["shape"], "sharding": tiled["sharding"], "result_handle": 500}
        assemble = {"single_device_array_handles": [single, other], "copy_semantics": 2, **whole}
        peer.call("assemble_array_from_single_device_arrays", **assemble)
        mapping = {
            "from_start": [0],
            "from_end": [2],
            "from_step": [1],
            "to_start": [0],
            "to_end": [2],
            "to_step": [1],
        }
        strides, upload = {"strides": [4]}, peer.new_handle()
        peer.upload(upload, bytes(8))
        half = raw.spec((2,))
        buffer = {
            "dtype": half["dtype"],
            "shape": half["shape"],
            "host_buffer_handle": upload,
            "byte_strides": strides,
        }
        for op_id in range(10_000, 10_020):
            array, one, two = randomness.choice([single, both, 500, 1000]), next(new), next(new)
            many = {
                "array_handles": [array],
                "result_handles": [one],
                "copy_semantics": randomness.randint(1, 3),
            }
            kind, fields = randomness.choice(
                [
                    ("make_array_from_host_buffer", {**buffer, **half, "array_handle": one}),
                    (
                        "make_arrays_from_host_buffer_shards",
                        {
                            "array_handles": [one],
                            "specs": [
                                {
                                    "array_spec": half,
                                    "host_buffers": [buffer],
                                    "addressable_shard_indices": [{"indices": [0]}],
                                }
                            ],
                        },
                    ),
                    (
                        "assemble_array_from_single_device_arrays",
                        {**assemble, "result_handle": one},
                    ),
                    (
                        "disassemble_into_single_device_arrays",
                        {"array_handle": array, "result_handles": [one, two]},
                    ),
                    ("fully_replicated_shard", {"array_handle": array, "result_handle": one}),
                    ("copy_arrays", {**many, "device_ids": [3, 2], "memory_kind": "pinned_host"}),
                    (
                        "reshard_arrays",
                        {**many, "array_specs": [raw.spec((4,), (2, 3), tiling=raw.tiles(2))]},
                    ),
                    (
                        "remap_arrays",
                        {**many, "plan": {"output_specs": [tiled], "mappings": [mapping]}},
                    ),
                    (
                        "copy_to_host_buffer",
                        {"array_handle": array, "host_buffer_handle": one, "byte_strides": strides},
                    ),
                    ("make_error_arrays", {"array_handles": [one], "error": {"code": 3}}),
                    ("check_value_ready", {"value_handles": [array]}),
                    ("delete_array", {"array_handle": [array]}),
                    ("destruct_array", {"array_handle": [array]}),
                    (
                        "loaded_executable_execute",
                        {**executable, "args_handles": [array], "result_array_handle": [one]},
                    ),
                    ("loaded_executable_metadata", executable),
                    ("get_default_layout", {"dtype": tiled["dtype"], "dims": [2, 3]}),
                    ("get_default_device_assignment", {"num_replicas": 2, "num_partitions": 2}),
                    ("compile", None),
                ]
            )
            if kind == "compile":
                text = json.dumps(
                    damage_json(randomness, randomness.choice(plugin_programs(server.folder)))
                )
                fields = {"program": {"type_name": plugin_text.TYPE_NAME, "data": text.encode()}}
            request = raw.request(op_id, kind, **fields)
            if kind != "compile" and randomness.random() < 0.7:
                damage_field(randomness, getattr(request, f"{kind}_request"))
            data = request.SerializeToString()
            if randomness.random() < 0.2:
                start = 2 + data[1]
                data = data[:start] + damage(randomness, data[start:])
                with contextlib.suppress(messages.DecodeError):
                    op_id = messages.Request.FromString(data).request_metadata.op_id
            requests.handle(peer.session, data)
            peer.session.run()
            check(peer.reply_to(op_id), request)
        peer.number_from(randomness.randrange(2**40, 2**47))  # Damage may have taken small handles.
        assert peer.get(peer.put([5])) == [5]


def check(reply, request):
    status = reply.response_metadata.status
    is_ours = status.message  # `make_error_arrays` can name any code, and gives no text here.
    assert not (is_ours and status.code in (Code.UNKNOWN, Code.INTERNAL)), f"{status}\n{request}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0, help="of the first round; each adds one")
    parser.add_argument("--rounds", type=int, default=10**9)
    flags = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
    faulthandler.enable()
    errors = []
    threading.excepthook = errors.append
    for name in ("absl", "pathways_plugin"):
        logging.getLogger(name).addFilter(
            lambda record: record.levelno >= logging.ERROR and not errors.append(record)
        )
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(jax.devices()[0].client, ProgramCache(2**24), Roots([folder]))
        limits = Limits(
            max_message_size=2**12, max_transfer_size=2**24, session_memory=2**24, link_timeout=0.02
        )
        server = Server(SingleProcess(machine), limits, users=Users(TOKEN))
        server.folder, readings, deadline = folder, [], time.monotonic() + flags.seconds
        for seed in range(flags.seed, flags.seed + flags.rounds):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            try:
                for fuzz in (fuzz_text, fuzz_transport, fuzz_link, fuzz_session):
                    fuzz(random.Random(seed), server)
                assert not errors, errors
                assert not server.sessions
            except BaseException as error:
                error.add_note(f"Repeat it with --seed {seed} --rounds 1")
                raise
            if seed % 100 == 0:
                gc.collect()
                readings.append(psutil.Process().memory_info().rss)
            if time.monotonic() > deadline:
                break
    growth = readings[-1] - readings[len(readings) // 4] if readings else 0
    print(
        f"{seed + 1 - flags.seed} rounds; {growth / 2**20:.1f} MiB gained after the first quarter"
    )
    assert growth < ALLOWED_GROWTH_BYTES


if __name__ == "__main__":
    main()
