"""`pathways serve`"""

import argparse
import contextlib
import dataclasses
import pathlib
import sys
from typing import TYPE_CHECKING, NoReturn

from absl import logging

from pathways_plugin.cluster.head.membership import check_slices
from pathways_plugin.common import address, config, logs, socket_folder, threads
from pathways_plugin.common.address import TcpAddress
from pathways_plugin.common.errors import SetupError
from pathways_plugin.front import own_server, relay
from pathways_plugin.front.security import Security, check_security
from pathways_plugin.front.shutdown import Shutdown
from pathways_plugin.link.far_end import Links
from pathways_plugin.rpc.listener import Listener
from pathways_plugin.server.limits import Limits

if TYPE_CHECKING:
    from pathways_plugin.server.session import Server


def run(flags: argparse.Namespace) -> NoReturn:
    level = "WARNING" if flags.own else "INFO"
    logs.set_up_server(as_json := flags.log_format == "json", level)
    try:
        with contextlib.ExitStack() as on_exit:
            _serve(flags, on_exit)
    except SetupError as error:
        if not as_json:
            raise
        logging.error("%s", error)
    sys.exit(1)


def _serve(flags: argparse.Namespace, on_exit: contextlib.ExitStack) -> NoReturn:
    check_slices(flags.workers or flags.local_workers or 1, flags.slices)
    if flags.workers and flags.cache_dir:
        raise SetupError("A head compiles nothing. Give --cache-dir to each `pathways worker`.")
    if flags.single_process and (flags.default_devices or flags.max_devices):
        raise SetupError(
            "--single-process has no allotments, so it takes no --default-devices or --max-devices."
        )
    listen = address.parse_listening(flags.listen, "--listen")
    limits = Limits(**{f.name: getattr(flags, f.name) for f in dataclasses.fields(Limits)})
    shutdown = Shutdown(on_exit)
    own_socket = pathlib.Path(getattr(listen, "path", "")) if flags.own else None
    check_security(flags, listen)
    listener = Listener(listen, limits.timeout_without_resuming, flags.workers or 0)
    on_exit.callback(listener.close)
    security = Security(flags, listen, listener.address)
    security.protect(listener, "h2")
    instance = relay.instance(str(own_socket)) if own_socket else ""
    links = Links(listener, security.users, limits.timeout_to_resume, instance)
    tcp = listener.address if isinstance(listener.address, TcpAddress) else None
    metrics = None
    if flags.metrics_port is not None:
        from pathways_plugin.front.metrics import MetricsServer

        at = TcpAddress(tcp.host if tcp else "127.0.0.1", flags.metrics_port)
        metrics = MetricsServer(at, security.tcp_users)
        security.protect(metrics, "http/1.1")
        tcp = tcp or metrics.address
    if tcp:
        security.publish(tcp, on_exit)
    shutdown.on_hangup(security.reload)
    listener.listen()  # After `publish`, so that a client that can connect can find the token.

    from pathways_plugin.front import startup

    options = startup.Options(
        platform=flags.platform,
        cpu_devices=flags.cpu_devices,
        preload=[*config.preloaded_modules(), *flags.preload],
        cache_dir=flags.cache_dir,
        storage_roots=flags.storage_root,
        private_paths=[flags.token_file, flags.users_file, flags.tls_cert, flags.tls_key],
        allow_python=flags.allow_python,
        users=security.users,
        limits=limits,
        upload_cache=flags.upload_cache or 0,
        own_socket=own_socket,
    )
    if flags.single_process:
        server = startup.serve(listener, startup.open_machine(options), options, links, on_exit)
    else:
        from pathways_plugin.cli import head

        server = head.start(flags, listener, links, security, options, on_exit)
    if metrics:
        metrics.start(server)
        logging.info("Serving metrics at %s", metrics.url)
    platform = server.allotments.platform
    logging.info(
        "Serving %d %s devices on %s.", len(platform.devices), platform.name, listener.address
    )
    if own_socket:
        _look_after(own_socket, server, links, shutdown, on_exit)
    print(f"{config.TARGET}={security.target(listener.address)}", flush=True)
    shutdown.wait(server, flags.drain_seconds)


def _look_after(
    path: pathlib.Path,
    server: "Server",
    links: Links,
    shutdown: Shutdown,
    on_exit: contextlib.ExitStack,
) -> None:
    """Keeps the socket of a user's own server, and has that exit once it is idle."""
    from pathways_plugin.front import startup

    def listen_again() -> None:
        startup.listen_on_socket(server, str(path), links)

    def is_used() -> object:
        runs = server.runs and server.runs.supervisors
        return links or runs or server.sessions or server.allotments.holders()

    on_exit.callback(own_server.log_of(path).unlink, missing_ok=True)
    on_exit.callback(socket_folder.keep(str(path), listen_again))
    idle = path, config.ssh_idle_seconds(), is_used, shutdown.stop
    threads.start("idle", own_server.exit_when_idle, *idle, on_failure=threads.exit_process)
