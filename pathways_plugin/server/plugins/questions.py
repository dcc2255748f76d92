"""What our client layer asks about devices and arrays."""

from pathways_plugin.server.plugins import Plugin
from pathways_plugin.server.plugins.fields import read_devices
from pathways_plugin.server.session import Session
from pathways_plugin.wire.plugin_text import Fields


def memory_stats(session: Session, fields: Fields) -> Plugin:
    (device,) = fields.check("devices", lambda: read_devices(session, fields)[:1])
    return Plugin(figures=session.host.memory_stats(device))


def liveness(session: Session, fields: Fields) -> Plugin:
    return Plugin(read_devices(session, fields), donated=None)
