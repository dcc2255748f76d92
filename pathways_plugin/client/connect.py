"""Opens jaxlib's client on a server, with a deadline and the right credentials."""

import concurrent.futures
import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from pathways_plugin import address, config, versions
from pathways_plugin.address import Address
from pathways_plugin.compat import proxy
from pathways_plugin.errors import SetupError

_HANDSHAKE_SECONDS = 10.0
_PR_SET_TIMERSLACK, _TIMER_SLACK_NANOSECONDS = 29, 5_000_000

_CREDENTIAL_CHOICES = (
    "For another host, jaxlib uses ALTS, which works only with Google's server on Google Cloud. "
    "Either (1) tunnel to the server with `ssh -L PORT:localhost:PORT HOST` and use "
    f"localhost:PORT, or (2) on a network that you trust, set {config.INSECURE}=true to send "
    "everything unencrypted."
)


def to_target(server: Address) -> Any:
    from pathways_plugin.client import probe

    timeout = config.connection_timeout()
    deadline = time.monotonic() + timeout
    probe.wait_for_listener(server, timeout)
    if server.is_local or config.plaintext_allowed():
        probe.check_server(server, deadline)
        return in_plaintext(server)
    if probe.speaks_plaintext(server):
        raise SetupError(f"The server at {server} does not use ALTS. {_CREDENTIAL_CHOICES}")
    try:
        return _open(server, {}, retry_seconds=max(deadline - time.monotonic(), 1))
    except SetupError as error:
        raise SetupError(f"{error} {_CREDENTIAL_CHOICES}") from None


def in_plaintext(server: Address) -> Any:
    """For a server that is known to be up, so that a refusal is final."""
    environment = {config.INSECURE: "true"}
    if isinstance(server, address.TcpAddress) and server.is_local:
        environment["no_grpc_proxy"] = server.host  # gRPC would send even loopback to $http_proxy.
    return _open(server, environment, retry_seconds=1)


def _open(server: Address, environment: Mapping[str, str], retry_seconds: float) -> Any:
    client: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def attempt() -> None:
        _slow_down_polling()
        try:
            client.set_result(proxy.get_client(address.url(server), round(retry_seconds)))
        except Exception as error:
            client.set_exception(error)

    # On a thread, because the call has no deadline and does not notice Ctrl-C.
    with _environment(environment), _quietly():
        threading.Thread(target=attempt, name="pathways-connect", daemon=True).start()
        try:
            return client.result(retry_seconds + _HANDSHAKE_SECONDS)
        except TimeoutError:
            raise SetupError(f"The server at {server} stopped answering as we connected.") from None
        except RuntimeError as error:
            raise SetupError(
                f"The server at {server} did not accept this client ({versions.summary()}): {error}"
            ) from None


def _slow_down_polling() -> None:
    """jaxlib's client wakes every 50 microseconds to look for deletes, which takes a tenth of a
    core. Its threads inherit this thread's timer slack, and it sends deletes before any request."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(
            _PR_SET_TIMERSLACK, ctypes.c_ulong(_TIMER_SLACK_NANOSECONDS), 0, 0, 0
        )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # If a new JAX breaks this, `extras` says so, and the cost is two warnings.
        with contextlib.suppress(ImportError, AttributeError):
            from pathways_plugin.compat.patches import quiet

            stack.enter_context(quiet.while_connecting())
        yield


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
