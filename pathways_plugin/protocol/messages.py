"""The classes of messages.proto, as attributes of this module, and the names of the calls.

They are built from the compiled descriptor in a private pool, so they work with any recent
protobuf release and cannot clash with another library's.
"""

import pathlib
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from pathways_plugin.common import errors

_IFRT_SERVICE = "/xla.ifrt.proxy.GrpcIfrtService/"
GET_VERSION = _IFRT_SERVICE + "GetVersion"
SESSION = _IFRT_SERVICE + "IfrtSession"
STORE = _IFRT_SERVICE + "HostBufferStore"
LOOKUP = _IFRT_SERVICE + "HostBufferLookup"
DELETE = _IFRT_SERVICE + "HostBufferDelete"
READ_FROM_DISK = _IFRT_SERVICE + "HostBufferReadFromDisk"

HEALTH_CHECK = "/grpc.health.v1.Health/Check"
SERVING, NOT_SERVING, SERVICE_UNKNOWN = 1, 2, 3  # Its answers.

SESSION_HEADER = "ifrt-proxy-grpc-ifrt-session-metadata-bin"
STORE_HEADER = "ifrt-proxy-grpc-host-buffer-store-metadata-bin"

XLA_PROGRAM = "xla::ifrt::XlaProgram"
# A reply's `seq_num` that the client never reaches. See server/replies.py.
UNCOUNTED = 2**55

# The values of `copy_semantics`.
ALWAYS_COPY, REUSE_INPUT, DONATE_INPUT = 1, 2, 3

DecodeError = message.DecodeError


def as_status(error: Exception) -> errors.StatusError:
    """Like `errors.as_status`, for a handler: parts of a request are parsed only once it runs."""
    if isinstance(error, DecodeError):
        return errors.invalid(f"A part of the request does not parse: {error}")
    return errors.as_status(error)


def classes_in(descriptors: pathlib.Path) -> dict[str, Any]:
    """The message classes of a compiled .proto file, by name."""
    files = descriptor_pb2.FileDescriptorSet.FromString(descriptors.read_bytes()).file
    classes = message_factory.GetMessages(files, descriptor_pool.DescriptorPool())
    return {name.rpartition(".")[2]: kind for name, kind in classes.items()}


globals().update(classes_in(pathlib.Path(__file__).with_suffix(".binpb")))


def __getattr__(name: str) -> Any:
    """Tells the type checker that this module has attributes which it cannot see."""
    raise AttributeError(name)
