"""The one table from each plugin program's key to what serves it."""

from collections.abc import Callable

from pathways_plugin.checkpoints import server as checkpoints
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.profiling import plugin as profiling
from pathways_plugin.protocol import extensions, plugin_text
from pathways_plugin.server import queries, reshard
from pathways_plugin.server.plugins import PluginProgram
from pathways_plugin.server.session import Session
from pathways_plugin.transfers import programs as transfers
from pathways_plugin.transfers import wire_format

PROGRAMS: dict[str, Callable[[Session, plugin_text.Fields], PluginProgram]] = {
    # What Orbax and pathwaysutils send to Google's server.
    "persistenceWriteRequest": checkpoints.write,
    "persistenceReadRequest": checkpoints.read,
    "bulkPersistenceWriteRequest": checkpoints.write_bulk,
    "bulkPersistenceReadRequest": checkpoints.read_bulk,
    "profileRequest": profiling.profile,
    "reshardRequest": reshard.reshard,
    # What our client extensions send.
    extensions.CHECK_FOLDER_REQUEST: checkpoints.check_folder,
    extensions.SNAPSHOT_REQUEST: checkpoints.snapshot,
    extensions.SAVE_REQUEST: checkpoints.save,
    extensions.RESTORE_REQUEST: checkpoints.restore,
    extensions.MOVE_REQUEST: reshard.move,
    extensions.MEMORY_STATS_REQUEST: queries.memory_stats,
    extensions.LIVENESS_REQUEST: queries.liveness,
    extensions.NAN_CHECK_REQUEST: queries.nan_check,
    wire_format.FETCH_REQUEST: transfers.fetch_program,
    wire_format.UPLOAD_REQUEST: transfers.upload_program,
    extensions.MARKER_REQUEST: queries.progress_marker,
}

_BY_PLAIN_KEY = {plugin_text.plain(key): load for key, load in PROGRAMS.items()}


def load(session: Session, data: bytes) -> PluginProgram:
    fields = plugin_text.parse(data)
    if serve := _BY_PLAIN_KEY.get(plugin_text.plain(fields.path)):
        return serve(session, fields)
    raise StatusError(
        Code.UNIMPLEMENTED,
        f"This server has no plugin program {fields.path!r}, only {', '.join(PROGRAMS)}.",
    )
