"""`pathways serve`"""

import argparse
import faulthandler
import os
import signal
import sys
from typing import NoReturn

from absl import logging

from pathways_plugin import address, config
from pathways_plugin.errors import SetupError
from pathways_plugin.server import logs
from pathways_plugin.server.transport.listener import Listener


def run(arguments: argparse.Namespace) -> NoReturn:
    logs.to_stderr(as_json := arguments.log_format == "json")
    try:
        _serve(arguments)
    except SetupError as error:
        if not as_json:
            raise
        logging.error("%s", error)
        sys.exit(1)


def _serve(arguments: argparse.Namespace) -> NoReturn:
    listener = Listener(address.parse(arguments.listen, "--listen", allow_any_port=True))

    def stop(number: int, frame: object) -> NoReturn:
        listener.close()
        sys.stdout.flush()
        os._exit(0)  # A normal exit would wait for whatever XLA is compiling or running.

    faulthandler.enable()
    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    try:
        from pathways_plugin.server import startup

        options = startup.Options(
            platform=arguments.platform,
            cpu_devices=arguments.cpu_devices,
            preload=[*config.preloaded_modules(), *arguments.preload],
            cache_dir=arguments.cache_dir and arguments.cache_dir.expanduser(),
            storage_roots=arguments.storage_root,
            allow_python=arguments.allow_python,
        )
        platform = startup.start(listener, options).machine.platform
    except BaseException:
        listener.close()
        raise
    logging.info(
        "Serving %d %s devices on %s.", len(platform.devices), platform.name, listener.address
    )
    print(f"{config.TARGET}={address.url(listener.address)}", flush=True)
    _wait_for_signal()


def _wait_for_signal() -> NoReturn:
    """Python runs handlers in the main thread, which a signal to another thread does not wake."""
    wakeups, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    while True:
        os.read(wakeups, 1)
