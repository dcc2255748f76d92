"""Our own calls to a server, beside those of jaxlib's client."""

import grpc

from pathways_plugin.address import Address
from pathways_plugin.errors import Code, StatusError


def channel(server: Address) -> grpc.Channel:
    options = [
        ("grpc.max_send_message_length", -1),
        ("grpc.max_receive_message_length", -1),
        ("grpc.enable_http_proxy", int(not server.is_local)),
        # Or a new channel would inherit an old one's failure, and wait out its back-off.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    return grpc.insecure_channel(str(server), options)


def call(server: Address, method: str, request: bytes, timeout: float) -> bytes:
    with channel(server) as opened:
        try:
            return bytes(opened.unary_unary(method)(request, timeout=timeout))
        except grpc.RpcError as error:
            raise StatusError(Code[error.code().name], error.details() or "") from None
