"""The part of `pathways serve` that makes it the head of a cluster."""

import argparse
import contextlib
import functools
import os
import shutil

from absl import logging

from pathways_plugin.cluster.head import worker_calls
from pathways_plugin.cluster.head.cluster import Cluster
from pathways_plugin.cluster.head.membership_service import Settings
from pathways_plugin.common import config, socket_folder
from pathways_plugin.common.address import TcpAddress, UnixAddress
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.storage import Roots
from pathways_plugin.deploy.restarts import Restarter
from pathways_plugin.front import service, startup
from pathways_plugin.front.security import Security
from pathways_plugin.link.far_end import Links
from pathways_plugin.rpc.connection import Router
from pathways_plugin.rpc.listener import Listener
from pathways_plugin.server.session import Server

_POLL_SECONDS = 0.1


def start(
    flags: argparse.Namespace,
    listener: Listener,
    links: Links,
    security: Security,
    options: startup.Options,
    on_exit: contextlib.ExitStack,
) -> Server:
    """Returns once every worker is ready."""
    count, at = flags.workers or flags.local_workers, listener.address
    settings = Settings(
        workers=count,
        slices=flags.slices,
        timeout=flags.worker_timeout,
        host=at.host if isinstance(at, TcpAddress) and flags.workers else "127.0.0.1",
        roots=Roots(options.storage_roots),
        platform=options.platform,
        cpu_devices=options.cpu_devices,
        preload=options.preload,
        local_workers=flags.local_workers or 0,
    )
    cluster = Cluster(settings)
    methods, local = worker_calls.methods(cluster), []
    server = startup.serve(listener, cluster, options, links, methods if flags.workers else None)
    if flags.workers:
        logging.info(
            "Waiting for %d workers: pathways worker --head %s", count, security.target(at)
        )
    else:
        local = _start_local_workers(flags, server, methods, on_exit)

    def kill_if_local(pid: int) -> None:
        for worker in local:
            worker.kill_if_it_is(pid)

    cluster.membership.on_silence = kill_if_local
    while not cluster.ready.wait(_POLL_SECONDS):
        if any(worker.exits for worker in local):
            raise SetupError("A local worker could not start. Its own message is above.")
    server.report_health()
    return server


def _start_local_workers(
    flags: argparse.Namespace,
    server: Server,
    methods: dict[str, Router],
    on_exit: contextlib.ExitStack,
) -> list[Restarter]:
    """Local workers reach the head on a private Unix socket, so they need no TLS."""
    folder = socket_folder.make("pathways-head-")
    on_exit.callback(shutil.rmtree, folder, ignore_errors=True)
    private = Listener(
        UnixAddress(os.path.join(folder, "socket")), server.limits.timeout_without_resuming
    )
    private.listen()
    on_exit.callback(socket_folder.keep(os.path.join(folder, "socket")))
    private.start(functools.partial(service.route, server, for_workers=methods))
    arguments = ["--head", str(private.address), "--log-format", flags.log_format]
    arguments += ["--cache-dir", str(flags.cache_dir)] * bool(flags.cache_dir)
    # The head is running now, so a worker that cannot reach it need not wait long.
    token = server.users.worker_token
    environment = {**os.environ, config.TOKEN: token, config.CONNECTION_TIMEOUT: "15"}
    workers = []
    for rank in range(flags.local_workers):
        workers.append(Restarter([*arguments, "--rank", str(rank)], environment))
        on_exit.callback(workers[-1].stop)
    return workers
