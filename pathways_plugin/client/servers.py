"""What this process keeps for each connected server that has our extensions."""

import contextlib
import os
import threading
from typing import TYPE_CHECKING, Any

import jax

from pathways_plugin.client.sockets import Connections
from pathways_plugin.client.throttle import Throttle
from pathways_plugin.common.address import Endpoint
from pathways_plugin.protocol import extensions
from pathways_plugin.transfers.client import TransferStreams

if TYPE_CHECKING:
    from pathways_plugin.callbacks.client import CallbackReceiver


class ConnectedServer:
    """It holds no reference to its client, whose destruction is what ends the session."""

    def __init__(self, client: Any, endpoint: Endpoint, is_embedded: bool) -> None:
        self.endpoint, self.is_embedded = endpoint, is_embedded
        self._key = id(client)
        self.sockets = Connections(endpoint)
        self.session_id: int = getattr(client, extensions.SESSION_ATTRIBUTE)
        self.jaxlib: str = getattr(client, extensions.JAXLIB_ATTRIBUTE)
        self.has_our_jaxlib = self.jaxlib == jax.lib.__version__
        self.streams = TransferStreams(endpoint, self.session_id)
        limit = getattr(client, extensions.QUEUED_STEPS_ATTRIBUTE, 0)
        self.throttle = Throttle(endpoint, self.session_id, limit) if limit else None
        self.is_closed, self.on_close = False, contextlib.ExitStack()
        self._callbacks: CallbackReceiver | None = None
        self._lock = threading.Lock()

    def callbacks(self) -> "CallbackReceiver":
        """Opened on first use, as it takes a thread and imports protobuf."""
        from pathways_plugin.callbacks.client import CallbackReceiver

        with self._lock:
            if not self._callbacks:
                self._callbacks = CallbackReceiver(self.endpoint, self.session_id, self.sockets.cut)
            return self._callbacks

    def close(self) -> None:
        """After the session has ended. Our threads notice that, and close their own streams."""
        self.is_closed = True
        del _by_client[self._key]
        self.on_close.close()
        self.streams.close()
        if self.throttle:
            self.throttle.close()
        self.endpoint.close()


_by_client: dict[int, ConnectedServer] = {}  # By the client's `id`, so as not to keep it alive.


def _disown_all() -> None:
    for server in list(_by_client.values()):
        server.sockets.disown()


os.register_at_fork(after_in_child=_disown_all)


def add(client: Any, endpoint: Endpoint, is_embedded: bool) -> ConnectedServer | None:
    if not hasattr(client, extensions.SESSION_ATTRIBUTE):
        return None
    server = ConnectedServer(client, endpoint, is_embedded)
    _by_client[id(client)] = server
    return server


def of(client: Any) -> ConnectedServer | None:
    """None for a local backend, and for another maker's server."""
    return _by_client.get(id(client))
