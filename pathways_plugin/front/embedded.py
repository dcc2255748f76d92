"""The embedded server's process. Its own argument is JAX_SETTINGS."""

import gc
import json
import pathlib

from pathways_plugin.common import config, exit_handlers
from pathways_plugin.common.parent_watch import SETTINGS, ParentWatch
from pathways_plugin.protocol.extensions import PROTOCOL


def _start(parent: ParentWatch) -> None:
    gc.disable()  # Collecting would only slow the imports down. `new_server` turns it back on.
    from pathways_plugin.compat import settings
    from pathways_plugin.front import startup

    jax_settings = json.loads(parent.arguments[0])
    settings.apply(jax_settings)
    described = json.dumps({**config.device_variables(), **jax_settings, "protocol": PROTOCOL})
    options = startup.Options(
        device_count=config.devices(),
        preload=config.preloaded_modules(),
        allow_python=True,
        private=True,
    )
    server = startup.new_server(startup.open_machine(options), options)

    def listen() -> None:
        pathlib.Path(parent.folder, SETTINGS).write_text(described)
        startup.listen_on_socket(server, parent.socket_path)

    listen()
    parent.listen_again, parent.count_users = listen, lambda: len(server.sessions)
    parent.finish_work = parent.before_stopping = exit_handlers.run


if __name__ == "__main__":
    ParentWatch().run(_start)
