"""Keeps one user's work out of another's trace. XLA traces a whole process, or none of it."""

import dataclasses

from absl import logging

from pathways_plugin.common.credentials import Caller
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.profiling import traces
from pathways_plugin.profiling.tracer import TraceOptions
from pathways_plugin.server.owners import check_owner
from pathways_plugin.server.session import Server, Session

_ADVICE = "A trace shows all the work on its devices, so take one when you are alone on them."


class PrivateTrace:
    """One trace of the workers. It is withheld if it may show what its caller must not see."""

    def __init__(self, server: Server, caller: Caller, peer: str) -> None:
        self._server, self._caller, self._peer = server, caller, peer
        self._refusal = ""

    def start(self, options: TraceOptions) -> None:
        server, caller = self._server, self._server.users.now(self._caller)
        self._caller, self._refusal = caller, ""
        if not caller.is_admin:
            # XLA would add every program that is loaded, and the compile cache has everyone's.
            fields = {**options.fields, "enable_hlo_proto": False}
            options = dataclasses.replace(options, fields=fields)
        server.on_session.add(self._notice)  # First, so that none can begin unseen.
        try:
            check_owner(caller, server.sessions.copy().values(), "profile", _ADVICE)
            server.runtime.tracer.start(self, options)
        except Exception:
            server.on_session.discard(self._notice)
            logging.info("A trace was refused to %s from %s.", caller, self._peer)
            raise
        logging.info("A trace was started by %s from %s.", caller, self._peer)

    def stop(self) -> list[traces.Trace]:
        """Gives nothing unless it is tracing."""
        try:
            captured = self._server.runtime.tracer.stop(self)
        finally:
            self._server.on_session.discard(self._notice)
        if captured and self._refusal:
            raise StatusError(
                Code.PERMISSION_DENIED,
                f"The trace was dropped, as a session began meanwhile. {self._refusal}",
            )
        return captured

    def _notice(self, session: Session) -> None:
        try:
            check_owner(self._caller, [session], "profile", _ADVICE)
        except StatusError as error:
            self._refusal = error.message
