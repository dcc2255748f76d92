"""Finds out what is at a target before jaxlib's client tries it.

That client retries every failure in silence for two minutes, and waits for a silent peer forever.
"""

import contextlib
import dataclasses
import time
from typing import Any

from pathways_plugin.common import config, versions
from pathways_plugin.common.address import Address, Endpoint, TcpAddress, TlsTarget
from pathways_plugin.common.errors import Code, SetupError, StatusError
from pathways_plugin.common.logs import logger
from pathways_plugin.protocol import extensions, handshake, messages
from pathways_plugin.rpc import client as rpc
from pathways_plugin.rpc import sockets

_RETRY_SECONDS = 0.25
_CONNECT_SECONDS = 1.5  # Short, so that a host which drops packets is reported promptly.
_ANSWER_SECONDS = 5.0
_WELCOME_SECONDS = 30.0

# A range of versions that any server accepts. jaxlib negotiates the real one when it connects.
_ANY_VERSION = messages.GetVersionRequest(
    min_version={"protocol_version": 1},
    max_version={"protocol_version": 2**20, "ifrt_serdes_version_number": 2**20},
).SerializeToString()


class Draining(SetupError):
    """The server is shutting down, and another may take its place."""


def wait_for_successor(target: Address | TlsTarget, deadline: float) -> str:
    """Gives nothing once a server there takes sessions, or else the last problem.

    An open port is no proof of one: a proxy's stays open between servers.
    """
    from pathways_plugin.link import routes

    problem = "It has not stopped yet."
    while time.monotonic() < deadline:
        try:
            with contextlib.closing(routes.to_running_server(target, _ANSWER_SECONDS)) as server:
                while time.monotonic() < deadline:
                    time.sleep(_RETRY_SECONDS)
                    if _is_serving(server):
                        return ""
                    problem = "What is there now is still stopping, or starting."
        except (SetupError, StatusError, messages.DecodeError) as error:
            problem = f"The last try gave: {error}"
            time.sleep(_RETRY_SECONDS)
    return problem


def _is_serving(server: Endpoint) -> bool:
    # No token: once the old server has gone, anyone could be listening on its port.
    anonymous = dataclasses.replace(server, token="")
    reply = rpc.call(anonymous, messages.HEALTH_CHECK, b"", _ANSWER_SECONDS)
    return bool(messages.HealthResponse.FromString(reply).status == messages.SERVING)


def wait_for_listener(server: Address, timeout: float) -> None:
    deadline, attempts = time.monotonic() + timeout, 0
    while problem := _try_to_connect(server, _CONNECT_SECONDS * min(attempts + 1, 4)):
        if time.monotonic() >= deadline:
            raise SetupError(
                f"Nothing is listening at {server} ({problem}); gave up after {timeout:g} s. Start "
                f"`pathways serve` there, or correct {config.TARGET}."
            )
        if not attempts:
            logger.warning(
                "nothing is listening at %s (%s); trying for up to %g s (%s)",
                *(server, problem, timeout, config.CONNECTION_TIMEOUT),
            )
        attempts += 1
        time.sleep(_RETRY_SECONDS)


def _try_to_connect(server: Address, seconds: float) -> str | None:
    try:
        sockets.connect(server, seconds).close()
    except (OSError, UnicodeError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None


def check_server(server: Endpoint, deadline: float) -> None:
    """Raises unless a proxy server answers in plaintext. One that is starting may take a while."""
    warned = False
    while True:
        seconds = max(min(deadline - time.monotonic(), _ANSWER_SECONDS), _RETRY_SECONDS)
        error = _ask_version(server, seconds)
        if error is None:
            return
        if error.code != Code.DEADLINE_EXCEEDED:
            refuse_if_tls(server)
            raise SetupError(
                f"What listens at {server} is not a Pathways server, or not one that this client "
                f"({versions.summary()}) can use in plaintext. Check the address. It said: {error}"
            )
        if time.monotonic() >= deadline:
            raise SetupError(
                f"{server} accepts connections but does not answer. Check that it is a Pathways "
                f"server, or raise {config.CONNECTION_TIMEOUT} if it is slow to start."
            )
        if not warned:
            logger.warning("%s accepts connections but has not answered; still waiting", server)
            warned = True


def check_welcome(server: Endpoint, deadline: float, **wishes: object) -> Any:
    """Raises if our server would refuse a session. Gives its `HelloReply`, or None for another
    maker's server. `wishes` are fields of the `HelloRequest`."""
    request = messages.HelloRequest(**wishes, protocol=extensions.PROTOCOL)
    said, hello = "", request.SerializeToString()
    while True:
        try:
            data = rpc.call(server, extensions.HELLO_METHOD, hello, _WELCOME_SECONDS)
            reply = messages.HelloReply.FromString(data)
            handshake.check_protocol(server=reply.protocol)
            return reply
        except StatusError as error:
            if error.code == Code.UNIMPLEMENTED:
                return None
            if error.message == extensions.DRAINING:
                raise Draining(f"The server at {server} is shutting down.") from None
            if error.code != Code.ABORTED:
                raise SetupError(f"The server at {server} refused this client: {error}") from None
            if time.monotonic() >= deadline:
                raise SetupError(
                    f"The cluster at {server} is not ready: {error.message}. Start the others, or "
                    f"raise {config.CONNECTION_TIMEOUT}."
                ) from None
            if said != (said := error.message):
                logger.warning("waiting for the cluster at %s: %s", server, said)
        time.sleep(_RETRY_SECONDS)


def refuse_if_tls(server: Endpoint) -> None:
    from pathways_plugin.link import tls

    if isinstance(server.address, TcpAddress) and tls.is_spoken_at(
        server.address, _CONNECT_SECONDS
    ):
        raise SetupError(f"The server at {server} uses TLS. Write the target as grpcs://{server}.")


def speaks_plaintext(server: Endpoint) -> bool:
    return _ask_version(server, _ANSWER_SECONDS) is None


def _ask_version(server: Endpoint, seconds: float) -> StatusError | None:
    anonymous = dataclasses.replace(server, token="")  # An unknown peer must not get the token.
    try:
        reply = rpc.call(anonymous, messages.GET_VERSION, _ANY_VERSION, seconds)
        if messages.GetVersionResponse.FromString(reply).version.protocol_version > 0:
            return None
    except StatusError as error:
        return error
    except messages.DecodeError:
        pass
    return StatusError(Code.UNKNOWN, "its answer has no protocol version")
