"""The one rule for who may kill, profile or use a session."""

from collections.abc import Iterable

from pathways_plugin.common.credentials import Caller
from pathways_plugin.common.errors import Code, StatusError
from pathways_plugin.server.session import Session


def check_owner(caller: Caller, sessions: Iterable[Session], verb: str, advice: str = "") -> None:
    """Raises unless the caller is an admin, or owns every one of the sessions."""
    for session in sessions:
        if not (caller.is_admin or caller.is_same_user(session.caller)):
            whose = (
                f"its owner, {session.caller}, or an admin" if session.caller.name else "an admin"
            )
            raise StatusError(
                Code.PERMISSION_DENIED,
                f"{caller} may not {verb} session {session.number}. Only {whose} may. "
                f"{advice}".rstrip(),
            )
