"""The client's end of the Queue call: waits in line for devices."""

import contextlib
import json
from collections.abc import Iterator

from pathways_plugin.common import config, lineage
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.errors import Code, SetupError, StatusError
from pathways_plugin.common.logs import logger
from pathways_plugin.compat import proxy, settings
from pathways_plugin.protocol import extensions, messages
from pathways_plugin.rpc import client as rpc


@contextlib.contextmanager
def ticket(server: Endpoint, user: str, program: str) -> Iterator[str]:
    """The devices are kept for a session that begins inside the block. Ctrl-C leaves the line."""
    flags = config.xla_flags_text().encode(errors="replace")
    request = messages.QueueRequest(
        devices=config.devices(),
        xla_flags=flags,
        user=user,
        program=program,
        lineage=lineage.names(),
        offers_to_share=bool(config.share()),
        protocol=extensions.PROTOCOL,
    )
    if server.is_own:
        request.variables.update(config.memory_settings())
        request.cpu_devices = max(proxy.configured_cpu_devices(), 0) or config.forced_cpu_devices()
        if options := settings.value(settings.CLIENT_OPTIONS):
            request.jax_settings = json.dumps({settings.CLIENT_OPTIONS: options})
    with contextlib.ExitStack() as stack:
        try:
            call = rpc.Stream(server, extensions.QUEUE_METHOD, {})
            stack.callback(call.close)
            call.send(request.SerializeToString())
            while not (update := messages.QueueUpdate.FromString(call.receive())).ticket:
                logger.warning("%s", update.note)
        except StatusError as error:
            what = (
                "was lost as we waited" if error.code == Code.UNAVAILABLE else "refused this client"
            )
            raise SetupError(f"The server at {server} {what}: {error.message}") from None
        yield update.ticket
