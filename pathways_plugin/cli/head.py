"""The part of `pathways serve` that makes it a head, whose devices are in other processes."""

import argparse
import concurrent.futures
import contextlib
import os
import resource

from absl import logging

from pathways_plugin.allotments.manager import Manager
from pathways_plugin.cluster.head import worker_methods
from pathways_plugin.cluster.head.hosts import Hosts, Settings
from pathways_plugin.cluster.worker.supervisor import WorkerOptions
from pathways_plugin.cluster.worker.supervisor_io import SupervisorIo
from pathways_plugin.common import config, threads
from pathways_plugin.common.address import Endpoint, TcpAddress
from pathways_plugin.common.errors import SetupError
from pathways_plugin.deploy.restarts import Restarter
from pathways_plugin.front import startup
from pathways_plugin.front.security import Security
from pathways_plugin.link.far_end import Links
from pathways_plugin.rpc.connection import Router
from pathways_plugin.rpc.listener import Listener
from pathways_plugin.server.session import Server
from pathways_plugin.transfers import shared_memory

_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 15  # The head is running by then, so a local worker need not wait long for it.
_STOP_SECONDS = 10.0


def start(
    flags: argparse.Namespace,
    listener: Listener,
    links: Links,
    security: Security,
    options: startup.Options,
    on_exit: contextlib.ExitStack,
) -> Server:
    """Returns once every worker is ready."""
    count, at = flags.workers or flags.local_workers or 1, listener.address
    settings = Settings(
        workers=count,
        slices=flags.slices,
        timeout=flags.worker_timeout,
        host=at.host if isinstance(at, TcpAddress) and flags.workers else "127.0.0.1",
        roots=options.roots(),
        platform=options.platform,
        cpu_devices=options.cpu_devices,
        preload=options.preload,
        local_workers=flags.local_workers or 0,
        token=options.users.worker_token,
        is_cluster=bool(flags.workers or flags.local_workers),
    )
    with contextlib.suppress(ValueError):  # Each worker takes two, and the usual limit is 1,024.
        resource.setrlimit(
            resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2
        )
    shared_memory.allow_child(os.getpid())  # Local workers copy large uploads from here.
    manager = Manager(hosts := Hosts(settings), options.limits, flags.own)
    methods, local = worker_methods.table(hosts, manager.cluster_of), []
    server = startup.serve(
        listener, manager, options, links, on_exit, methods if flags.workers else None
    )
    own_host = concurrent.futures.Future[None]()
    if flags.workers:
        logging.info(
            "Waiting for %d workers: pathways worker --head %s", count, security.target(at)
        )
        if flags.tls_from_token is not None:  # For a scheduler's program, which starts beside it.
            security.record_shortcut(_listen_privately(server, None, on_exit).address)
    elif flags.local_workers:
        local = _start_local_workers(flags, _listen_privately(server, methods, on_exit), on_exit)
    else:
        head = _listen_privately(server, methods, on_exit)
        _start_own_host(flags, head, manager, own_host, on_exit)
    on_exit.callback(manager.stop)

    def kill_if_local(pid: int) -> None:
        for worker in local:
            worker.kill_if_it_is(pid)

    hosts.on_silence = kill_if_local
    while not hosts.ready.wait(_POLL_SECONDS):
        if own_host.done():
            own_host.result()
        if any(worker.exits for worker in local):
            raise SetupError("A local worker could not start. Its own message is above.")
    if problem := manager.why_impossible(flags.default_devices or 0):
        raise SetupError(f"--default-devices is {flags.default_devices}, but {problem}.")
    manager.start()
    own_host.add_done_callback(_exit_with)
    server.report_health()
    return server


def _listen_privately(
    server: Server, methods: dict[str, Router] | None, on_exit: contextlib.ExitStack
) -> Endpoint:
    return Endpoint(startup.listen_privately(server, on_exit, methods), server.users.worker_token)


def _start_local_workers(
    flags: argparse.Namespace, head: Endpoint, on_exit: contextlib.ExitStack
) -> list[Restarter]:
    arguments = ["--head", str(head.address), "--log-format", flags.log_format]
    arguments += ["--cache-dir", str(flags.cache_dir)] * bool(flags.cache_dir)
    patience = str(_PATIENCE_SECONDS)
    environment = {**os.environ, config.TOKEN: head.token, config.CONNECTION_TIMEOUT: patience}
    workers = []
    for rank in range(flags.local_workers):
        workers.append(Restarter([*arguments, "--rank", str(rank)], environment))
        on_exit.callback(workers[-1].stop)
    return workers


def _start_own_host(
    flags: argparse.Namespace,
    head: Endpoint,
    manager: Manager,
    failure: concurrent.futures.Future[None],
    on_exit: contextlib.ExitStack,
) -> None:
    """On one machine the head supervises the device processes itself, on a thread."""
    cache_dir = flags.cache_dir and str(flags.cache_dir)
    options = WorkerOptions(
        head.address, head.token, "127.0.0.1", "127.0.0.1", 0, cache_dir=cache_dir, is_in_head=True
    )
    host = SupervisorIo(head, options, _PATIENCE_SECONDS)
    host.on_output = manager.show if flags.own else None  # Nobody watches that server's own output.

    def run() -> None:
        try:
            host.run()
        except SetupError as error:
            failure.set_exception(error)

    on_exit.callback(
        threads.start("host", run, on_failure=threads.exit_process).join, _STOP_SECONDS
    )
    on_exit.callback(host.stop)


def _exit_with(failure: concurrent.futures.Future[None]) -> None:
    logging.error("The server can start no more device processes: %s", failure.exception())
    threads.exit_process()
