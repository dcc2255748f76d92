"""Checks a caller's token."""

import hmac

from pathways_plugin import config
from pathways_plugin.errors import Code, StatusError
from pathways_plugin.wire import extensions


def check(token: str, given: bytes) -> None:
    """With no token, everyone is let in."""
    if token and not hmac.compare_digest(given, token.encode()):
        problem = "The token is wrong" if given else "The server wants a token"
        raise StatusError(
            Code.UNAUTHENTICATED,
            f"{problem}. Set {config.TOKEN} to the contents of the file that the server named "
            "when it started.",
        )


def check_header(token: str, header: bytes) -> None:
    check(token, header.removeprefix(extensions.TOKEN_PREFIX.encode()))
