"""Opens jaxlib's client on a server, with a deadline and the right credentials."""

import concurrent.futures
import contextlib
import ctypes
import dataclasses
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from pathways_plugin.common import address, config, lineage, threads, versions
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.logs import logger
from pathways_plugin.compat import proxy
from pathways_plugin.protocol import extensions

_HANDSHAKE_SECONDS = 10.0
_DRAINING_PAUSE_SECONDS = 3.0  # Each try is a login.
_MAX_NAME_CHARACTERS = 100
_PR_SET_TIMERSLACK, _TIMER_SLACK_NANOSECONDS = 29, 5_000_000

_CREDENTIAL_CHOICES = (
    "For another host, jaxlib uses ALTS, which works only with Google's server on Google Cloud. "
    f"Either (1) use grpcs:// or ssh://, or (2) on a network that you trust, set "
    f"{config.INSECURE}=true, and {config.TOKEN} if it has one, to send everything unencrypted."
)


def to_target(target: address.Target) -> tuple[Any, Endpoint]:
    from pathways_plugin.client import probe
    from pathways_plugin.link import routes

    config.upload_cache()  # A bad value is reported before anything has started.
    timeout = config.connection_timeout()
    deadline = time.monotonic() + timeout
    if isinstance(target, address.SshTarget):
        return _to_own_server(target)
    probe.wait_for_listener(address.listener_of(target), timeout)
    has_said = False
    while True:
        try:  # This finds the token and the certificate afresh, as a successor may have others.
            server = routes.to_running_server(target, timeout, for_session=True)
            return _to_server(server, deadline)
        except probe.Draining:
            if not has_said:
                deadline = time.monotonic() + timeout  # Any time in the queue does not count.
                logger.warning(
                    "the server at %s is shutting down; waiting up to %g s for the next one (%s)",
                    *(target, timeout, config.CONNECTION_TIMEOUT),
                )
            has_said = True
        if problem := probe.wait_for_successor(target, deadline):
            raise SetupError(
                f"The server at {target} was shutting down, and no other was ready in its place "
                f"within {timeout:g} s. Start one, or raise {config.CONNECTION_TIMEOUT}. {problem}"
            )


def _to_own_server(target: address.SshTarget) -> tuple[Any, Endpoint]:
    """ssh has found it ready, so it needs no probe, which would take two round trips."""
    from pathways_plugin.allotments import client as queue
    from pathways_plugin.link import routes

    deadline = math.inf
    while True:
        server = routes.through_ssh(target)
        try:
            with queue.ticket(server, _user_name(), _program_name()) as ticket:
                return in_plaintext(server, ticket), server
        except BaseException as error:
            server.close()
            if extensions.DRAINING not in str(error) or time.monotonic() > deadline:
                raise
        if deadline == math.inf:
            deadline = time.monotonic() + config.connection_timeout()
            logger.warning("your server at %s is shutting down; waiting to start another", target)
        time.sleep(_DRAINING_PAUSE_SECONDS)


def _to_server(server: Endpoint, deadline: float) -> tuple[Any, Endpoint]:
    from pathways_plugin.allotments import client as queue
    from pathways_plugin.client import probe
    from pathways_plugin.link import routes

    devices = config.devices()
    try:
        if not (server.address.is_local or server.token or config.plaintext_allowed()):
            _check_without_queue(server, devices)
            return _with_alts(server, deadline), server
        probe.check_server(server, deadline)
        routes.warn_if_exposed(server)
        wishes = {
            "share": config.share(),
            "devices": devices,
            "has_xla_flags": bool(config.xla_flags()),
        }
        if (welcome := probe.check_welcome(server, deadline, **wishes)) is not None:
            server = routes.with_link(server, config.connection_timeout())
            server = dataclasses.replace(server, is_own=welcome.is_own)
        with contextlib.ExitStack() as stack:
            ticket = ""
            if welcome is not None and (welcome.must_queue or welcome.is_own):
                ticket = stack.enter_context(queue.ticket(server, _user_name(), _program_name()))
            else:
                _check_without_queue(server, devices)
            return in_plaintext(server, ticket), server
    except BaseException as error:
        server.close()
        if extensions.DRAINING in str(error):  # It began to drain after its welcome.
            raise probe.Draining(str(error)) from None
        raise


def _check_without_queue(server: Endpoint, devices: int) -> None:
    """Only the Queue call can ask for a count of devices, or bring XLA flags."""
    if devices:
        raise SetupError(
            f"{config.DEVICES} is {devices}, but the server at {server} cannot give a session "
            "devices of its own. Unset that."
        )
    if flags := config.xla_flags():
        logger.warning(
            "the server does not see this program's XLA_FLAGS (%s). Set them where "
            "`pathways serve` runs, or pass them to jax.jit as compiler_options.",
            ", ".join(flags),
        )


def in_plaintext(server: Endpoint, ticket: str = "") -> Any:
    """Hardly retries, so the server has to be up already."""
    environment = {config.INSECURE: "true"}
    if isinstance(at := server.address, address.TcpAddress):
        # Our own calls ignore $http_proxy, so gRPC must too.
        environment["no_grpc_proxy"] = at.host
    return _open(server, environment, retry_seconds=1, ticket=ticket)


def _with_alts(server: Endpoint, deadline: float) -> Any:
    """With jaxlib's default credentials, which are for Google's own server."""
    from pathways_plugin.client import probe

    if probe.speaks_plaintext(server):
        raise SetupError(f"The server at {server} does not use ALTS. {_CREDENTIAL_CHOICES}")
    probe.refuse_if_tls(server)
    try:
        return _open(server, {}, retry_seconds=max(deadline - time.monotonic(), 1))
    except SetupError as error:
        raise SetupError(f"{error} {_CREDENTIAL_CHOICES}") from None


def _introduction(server: Endpoint, ticket: str) -> dict[str, bytes]:
    data = {
        extensions.TOKEN_KEY: server.token,
        extensions.TICKET_KEY: ticket,
        extensions.USER_KEY: _user_name(),
        extensions.PROGRAM_KEY: _program_name(),
        extensions.LINEAGE_KEY: ",".join(lineage.names()),
        extensions.SHARE_KEY: str(config.share() or ""),
        extensions.JAX_KEY: jax.__version__,
        extensions.PROTOCOL_KEY: str(extensions.PROTOCOL),
    }
    return {key: value.encode(errors="replace") for key, value in data.items()}


def _user_name() -> str:
    return _as_name(lineage.user_name())


def _program_name() -> str:
    """Without its arguments, which may hold secrets."""
    if module := getattr(sys.modules.get("__main__"), "__spec__", None):
        return _as_name(str(module.name).removesuffix(".__main__"))
    name = os.path.basename(sys.argv[0]) if sys.argv else ""
    return "python" if name in ("", "-", "-c") else _as_name(name)


def _as_name(text: str) -> str:
    return text[:_MAX_NAME_CHARACTERS].encode(errors="replace").decode()


def _open(
    server: Endpoint, environment: Mapping[str, str], retry_seconds: float, ticket: str = ""
) -> Any:
    url, introduction = address.url(server.for_jaxlib), _introduction(server, ticket)
    client: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def attempt() -> None:
        try:
            _slow_down_polling()
            client.set_result(proxy.get_client(url, round(retry_seconds), introduction))
        except Exception as error:
            client.set_exception(error)

    # On a thread, because jaxlib's call has no deadline and does not notice Ctrl-C.
    with _environment(environment), _quietly():
        threads.start("pathways-connect", attempt, on_failure=threads.carry_on)
        if not concurrent.futures.wait([client], retry_seconds + _HANDSHAKE_SECONDS).done:
            raise SetupError(f"The server at {server} stopped answering as we connected.")
        try:
            return client.result()
        except RuntimeError as error:
            raise SetupError(
                f"The server at {server} did not accept this client ({versions.summary()}): {error}"
            ) from None


def _slow_down_polling() -> None:
    """Raises this thread's timer slack, which the threads that jaxlib starts from it inherit.

    One of them wakes every 50 microseconds to send batched deletes, which takes a tenth of a core.
    Waking later does no harm, as any other request sends those deletes first.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(
            _PR_SET_TIMERSLACK, ctypes.c_ulong(_TIMER_SLACK_NANOSECONDS), 0, 0, 0
        )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # If a new JAX breaks this import, jaxlib's warnings show, and patches/table.py says so.
        with contextlib.suppress(ImportError, AttributeError):
            from pathways_plugin.client.patches import quiet

            stack.enter_context(quiet.without_warnings())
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
