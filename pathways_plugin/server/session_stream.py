"""The call that carries a session's requests, and lasts as long as the session."""

import functools

from absl import logging

from pathways_plugin.errors import Code, StatusError
from pathways_plugin.runtime import memory
from pathways_plugin.server import admission, requests
from pathways_plugin.server.activity import Identity
from pathways_plugin.server.session import Host, Session
from pathways_plugin.server.transport.call import Call, Handler
from pathways_plugin.wire import extensions, framing, handshake, messages


class SessionStream(Handler):
    def __init__(self, host: Host, call: Call) -> None:
        header = call.header(messages.SESSION_HEADER, required=False)
        metadata = messages.SessionMetadata.FromString(header)
        data = {k: v.string_value for k, v in metadata.initialization_data.attributes.items()}
        admission.check(host.token, data.get(extensions.TOKEN_KEY, b""))
        call.connection.admit()
        handshake.agree_on_version(metadata.version, metadata.version)
        identity = Identity.read(data)
        with host.door:
            host.check_room()
            self._session = session = Session(host, call.send, identity)
            session.hang_up = lambda: call.abort(StatusError(Code.UNAVAILABLE, session.ending))
        self._call = call
        self._reader = framing.MessageReader(
            functools.partial(requests.handle, session),
            min(host.limits.max_message_size, host.limits.max_program_size),
            functools.partial(requests.admit_large, session),
        )
        self.when_ready_for_more = session.stream.jobs.when_there_is_room  # type: ignore[method-assign]
        logging.info(
            "Session %d began: %r, of %r.", session.number, identity.program, identity.user
        )

    def on_data(self, data: bytes) -> None:
        self._reader.feed(data)
        self._call.connection.after_batch(self._session.run)

    def on_end(self) -> None:
        self._reader.check_complete()
        self._call.finish()

    def on_close(self) -> None:
        self._session.close()
        self._call.connection.after_batch(self._session.run)
        logging.info("Session %d ended.", self._session.number)
        memory.release_soon()
