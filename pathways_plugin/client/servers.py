"""The servers in use that announce our extensions, by their clients."""

import threading
from typing import Any

import jax

from pathways_plugin.client.endpoint import Endpoint
from pathways_plugin.client.lanes import Lanes
from pathways_plugin.wire import extensions


class Server:
    def __init__(self, client: Any, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.session_id: int = getattr(client, extensions.SESSION_ATTRIBUTE)
        self.has_our_jaxlib = getattr(client, extensions.JAXLIB_ATTRIBUTE) == jax.lib.__version__
        self.lanes = Lanes(
            endpoint, self.session_id, bool(getattr(client, extensions.RELAY_ATTRIBUTE, 0))
        )
        self._callbacks: Any = None
        self._lock = threading.Lock()

    def callbacks(self) -> Any:
        from pathways_plugin.client.callbacks import CallbackChannel

        with self._lock:
            self._callbacks = self._callbacks or CallbackChannel(self.endpoint, self.session_id)
            return self._callbacks


_by_session: dict[int, Server] = {}


def add(client: Any, endpoint: Endpoint) -> Server | None:
    if getattr(client, extensions.VERSION_ATTRIBUTE, 0) < extensions.VERSION:
        return None
    server = Server(client, endpoint)
    _by_session[server.session_id] = server
    return server


def of(client: Any) -> Server | None:
    """None for a local backend, and for another maker's server."""
    return _by_session.get(getattr(client, extensions.SESSION_ATTRIBUTE, 0))
