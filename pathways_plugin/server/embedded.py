"""The embedded server's process: a helper whose arguments are CACHE_FOLDER and CPU_DEVICES."""

import gc
import pathlib

from pathways_plugin import config
from pathways_plugin.address import UnixAddress
from pathways_plugin.lifeline import Lifeline


def _start(lifeline: Lifeline) -> None:
    gc.disable()  # Collecting would only slow the imports down. `start` turns it back on.
    from pathways_plugin.server import startup
    from pathways_plugin.server.transport.listener import Listener

    cache_folder, cpu_devices = lifeline.arguments
    options = startup.Options(
        cpu_devices=int(cpu_devices) if int(cpu_devices) >= 0 else None,
        preload=config.preloaded_modules(),
        cache_dir=pathlib.Path(cache_folder, "pathways") if cache_folder else None,
        allow_python=True,
        private=True,
    )
    listener = Listener(UnixAddress(lifeline.socket_path), options.limits.link_timeout)
    listener.listen()
    startup.start(listener, options)


if __name__ == "__main__":
    Lifeline().run(_start)
