"""`pathways serve`"""

import argparse
import contextlib
import dataclasses
import os
import shutil
import sys
from typing import NoReturn

from absl import logging

from pathways_plugin.cluster.head.membership import check_slices
from pathways_plugin.common import address, config, exit_handlers, logs, socket_folder
from pathways_plugin.common.address import Address, TcpAddress, UnixAddress
from pathways_plugin.common.errors import SetupError
from pathways_plugin.front import relay
from pathways_plugin.front.security import Security, check_security
from pathways_plugin.front.shutdown import Shutdown
from pathways_plugin.link.far_end import Links
from pathways_plugin.rpc.listener import Listener
from pathways_plugin.server.limits import Limits


def run(flags: argparse.Namespace) -> NoReturn:
    level = "WARNING" if flags.resumable else "INFO"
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
    is_one_process = flags.single_process or flags.resumable
    is_one_process &= not (flags.workers or flags.local_workers)
    if flags.single_process and (flags.default_devices or flags.max_devices):
        raise SetupError(
            "--single-process has no allotments, so it takes no --default-devices or --max-devices."
        )
    listen = address.parse_listening(flags.listen, "--listen")
    limits = Limits(**{f.name: getattr(flags, f.name) for f in dataclasses.fields(Limits)})
    shutdown = _start_private(listen, on_exit) if flags.resumable else Shutdown(on_exit)
    check_security(flags, listen)
    listener = Listener(listen, limits.timeout_without_resuming, flags.workers or 0)
    on_exit.callback(listener.close)
    security = Security(flags, listen, listener.address)
    security.protect(listener, "h2")
    links = Links(listener, security.users, limits.timeout_to_resume)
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
        device_count=flags.default_devices,
        preload=[*config.preloaded_modules(), *flags.preload],
        cache_dir=flags.cache_dir,
        storage_roots=flags.storage_root,
        private_paths=[flags.token_file, flags.users_file, flags.tls_cert, flags.tls_key],
        allow_python=flags.allow_python,
        users=security.users,
        limits=limits,
    )
    if is_one_process:
        server = startup.serve(listener, startup.open_machine(options), options, links)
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
    if flags.resumable:
        shutdown.stop_after(links)
    else:
        print(f"{config.TARGET}={security.target(listener.address)}", flush=True)
    shutdown.wait(server, flags.drain_seconds)


def _start_private(listen: Address, on_exit: contextlib.ExitStack) -> Shutdown:
    """Makes the socket's folder for a server that ssh has started, and leaves ssh's session."""
    if not isinstance(listen, UnixAddress):
        raise SetupError("--resumable needs a Unix socket.")
    try:
        # This fails if the folder exists, as another user could have made it.
        os.mkdir(folder := os.path.dirname(listen.path), 0o700)
    except OSError as error:
        raise SetupError(f"Cannot make a folder for the socket: {error}") from None
    relay.fork_server(listen.path)
    shutdown = Shutdown(on_exit, is_private=True)
    on_exit.callback(shutil.rmtree, folder, ignore_errors=True)
    on_exit.callback(socket_folder.keep(listen.path))
    on_exit.callback(exit_handlers.run)
    return shutdown
