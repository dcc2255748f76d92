"""The classes of xprof.proto, in a private pool so that they cannot clash with XProf's own."""

import pathlib
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "/tensorflow.ProfilerService/"

_compiled = pathlib.Path(__file__).with_suffix(".binpb").read_bytes()
_classes = message_factory.GetMessages(
    descriptor_pb2.FileDescriptorSet.FromString(_compiled).file, descriptor_pool.DescriptorPool()
)

ProfileRequest: Any = _classes["pathways_plugin.xprof.ProfileRequest"]
ProfileResponse: Any = _classes["pathways_plugin.xprof.ProfileResponse"]
TerminateRequest: Any = _classes["pathways_plugin.xprof.TerminateRequest"]
XSpace: Any = _classes["pathways_plugin.xprof.XSpace"]
