"""The classes of messages.proto, as attributes of this module, and the names of the calls.

They are built from the compiled descriptor in a private pool, so they work with any recent
protobuf release and cannot clash with another library's.
"""

import pathlib
from typing import Any

from google.protobuf import descriptor_pool, message, message_factory

from pathways_plugin.common import errors

_IFRT_SERVICE = "/xla.ifrt.proxy.GrpcIfrtService/"
GET_VERSION = _IFRT_SERVICE + "GetVersion"
SESSION = _IFRT_SERVICE + "IfrtSession"
STORE = _IFRT_SERVICE + "HostBufferStore"
LOOKUP = _IFRT_SERVICE + "HostBufferLookup"
DELETE = _IFRT_SERVICE + "HostBufferDelete"
READ_FROM_DISK = _IFRT_SERVICE + "HostBufferReadFromDisk"

SESSION_HEADER = "ifrt-proxy-grpc-ifrt-session-metadata-bin"
STORE_HEADER = "ifrt-proxy-grpc-host-buffer-store-metadata-bin"

# The values of `copy_semantics`.
ALWAYS_COPY, REUSE_INPUT, DONATE_INPUT = 1, 2, 3

DecodeError = message.DecodeError


def as_status(error: Exception) -> errors.StatusError:
    """Parts of a request are parsed only as they are needed."""
    if isinstance(error, DecodeError):
        return errors.invalid(f"A part of the request does not parse: {error}")
    return errors.as_status(error)


def _load_file() -> Any:
    from google.protobuf import descriptor_pb2

    compiled = pathlib.Path(__file__).with_suffix(".binpb").read_bytes()
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    return descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())


FILE = _load_file()


def __getattr__(name: str) -> Any:
    if name not in FILE.message_types_by_name:
        raise AttributeError(name)
    globals()[name] = message_factory.GetMessageClass(FILE.message_types_by_name[name])
    return globals()[name]
