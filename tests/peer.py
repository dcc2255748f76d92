import itertools
import threading

import numpy as np
import raw

from pathways_plugin.common.errors import Code
from pathways_plugin.protocol import messages
from pathways_plugin.server import requests
from pathways_plugin.server.activity import Identity
from pathways_plugin.server.session import Session


class Peer:
    """A client with no socket between it and a real session."""

    def __init__(self, host):
        self.replies = []
        self._arrived = threading.Condition()
        self._numbers = itertools.count(1)
        self.session = Session(host, self._receive, Identity())

    def _receive(self, data, awaited):
        with self._arrived:
            self.replies.append(messages.Response.FromString(data))
            self._arrived.notify_all()

    def new_handle(self):
        return next(self._numbers)

    def number_from(self, first):
        self._numbers = itertools.count(first)

    def send(self, kind, **fields):
        op_id = next(self._numbers)
        self.send_bytes(raw.request(op_id, kind, **fields).SerializeToString())
        return op_id

    def send_bytes(self, data):
        requests.handle(self.session, data)
        self.session.run()

    def replies_to(self, op_id):
        return [reply for reply in self.replies if reply.response_metadata.op_id == op_id]

    def reply_to(self, op_id):
        with self._arrived:
            (reply,) = self._arrived.wait_for(lambda: self.replies_to(op_id), timeout=60)
        assert bool(reply.WhichOneof("response")) != bool(reply.response_metadata.status.code)
        return reply

    def call(self, kind, **fields):
        reply = self.reply_to(self.send(kind, **fields))
        assert reply.WhichOneof("response") == f"{kind}_response", reply
        return getattr(reply, f"{kind}_response")

    def error_of(self, kind, **fields):
        status = self.reply_to(self.send(kind, **fields)).response_metadata.status
        return f"{Code(status.code).name}: {status.message}"

    def upload(self, handle, data):
        buffers = self.session.host_buffers
        upload = buffers.begin(handle, len(data))
        buffers.write(upload, data)
        buffers.end(handle, upload, None)
        self.session.run()

    def announce(self, shape, devices=(0,), handle=None):
        """An array whose data has not come yet, unless `handle` names it."""
        handle = handle or self.new_handle()
        names = {"host_buffer_handle": handle, "array_handle": handle}
        self.call("make_array_from_host_buffer", **raw.spec(shape, devices), **names)
        return handle

    def put(self, values, devices=(0,)):
        values = np.asarray(values, raw.FLOAT)
        self.upload(handle := self.new_handle(), values.tobytes())
        return self.announce(values.shape, devices, handle)

    def get(self, array, **fields):
        handle = self.new_handle()
        self.call("copy_to_host_buffer", array_handle=array, host_buffer_handle=handle, **fields)
        return np.frombuffer(self.session.host_buffers.downloads.pop(handle), raw.FLOAT).tolist()

    def compile(self, function, *shapes, donate=()):
        fields = raw.compile_fields(function, *shapes, donate=donate)
        return self.call("compile", **fields).loaded_executable_handle

    def execute(self, program, *arguments):
        result = self.new_handle()
        fields = {"args_handles": arguments, "result_array_handle": [result]}
        self.send("loaded_executable_execute", loaded_executable_handle=program, **fields)
        return result
