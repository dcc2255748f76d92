"""`pathways serve`"""

import argparse
import contextlib
import dataclasses
import sys
from typing import NoReturn

from absl import logging

from pathways_plugin.cluster.head.membership import check_slices
from pathways_plugin.common import address, config, logs
from pathways_plugin.common.address import TcpAddress
from pathways_plugin.common.errors import SetupError
from pathways_plugin.front.security import Security
from pathways_plugin.front.shutdown import Shutdown
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc.listener import Listener
from pathways_plugin.server.limits import Limits


def run(flags: argparse.Namespace) -> NoReturn:
    logs.set_up_server(
        as_json := flags.log_format == "json", "WARNING" if flags.attached else "INFO"
    )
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
    shutdown = Shutdown(on_exit)
    listen = address.parse_listening(flags.listen, "--listen")
    security = Security(flags, listen)
    if flags.attached:
        shutdown.attach(listen, flags.link_timeout)
    listener = Listener(listen, flags.link_timeout, security.tls("h2"))
    on_exit.callback(listener.close)
    tcp = listener.address if isinstance(listener.address, TcpAddress) else None
    metrics = None
    if flags.metrics_port is not None:
        from pathways_plugin.front.metrics import MetricsServer

        at = TcpAddress(tcp.host if tcp else "127.0.0.1", flags.metrics_port)
        metrics = MetricsServer(at, security.tls("http/1.1"))
        tcp = tcp or metrics.address
    if tcp:
        security.publish(tcp, on_exit)
    listener.listen()  # After `publish`, so that a client that can connect can find the token.

    from pathways_plugin.front import startup

    options = startup.Options(
        platform=flags.platform,
        cpu_devices=flags.cpu_devices,
        preload=[*config.preloaded_modules(), *flags.preload],
        cache_dir=flags.cache_dir,
        storage_roots=flags.storage_root,
        allow_python=flags.allow_python,
        token=security.token,
        limits=Limits(**{f.name: getattr(flags, f.name) for f in dataclasses.fields(Limits)}),
    )
    if flags.workers or flags.local_workers:
        from pathways_plugin.cli import head

        server = head.start(flags, listener, security, options, on_exit)
    else:
        server = startup.serve(listener, startup.open_machine(options), options)
    if metrics:
        metrics.start(server, security.tcp_token)
        logging.info("Serving metrics at %s", metrics.url)
    platform = server.runtime.platform
    logging.info(
        "Serving %d %s devices on %s.", len(platform.devices), platform.name, listener.address
    )
    target = f"{config.TARGET}={security.target(listener.address)}"
    print(extensions.ATTACHED_LINE if flags.attached else target, flush=True)
    shutdown.wait(server, flags.drain_seconds)
