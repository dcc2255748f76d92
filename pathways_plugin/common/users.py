"""A server's tokens: its own, and one for each user.

Only their SHA-256 digests are kept and compared, so the time that a look-up takes says nothing
about a token. Users' tokens are random and long, so they need no salt and no slow hash.
"""

import hashlib
import os
import pathlib
import re
import threading
from collections.abc import Callable

from absl import logging

from pathways_plugin.common import config, credentials, users_file
from pathways_plugin.common.credentials import ADMIN, Caller
from pathways_plugin.common.errors import Code, SetupError, StatusError, invalid

_LOG_SECONDS = 1  # Between lines about bad tokens, so that strangers cannot fill the log.


def digest_of(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()


def revoked(user: Caller) -> str:
    return f"The token of {user} was revoked. Ask the server's admin for a new one."


def log_refusal(peer: str, error: StatusError) -> None:
    """Logs an error of `Users.identify`, without its advice."""
    reason = error.message.partition(". ")[0]
    logging.log_every_n_seconds(logging.INFO, "Refused %s: %s.", _LOG_SECONDS, peer, reason)


class Users:
    """Any thread may call any method."""

    def __init__(self, token: str = "", file: pathlib.Path | None = None) -> None:
        """Without a `token`, everyone is an admin. Without a `file`, no user can be added."""
        self.file = file
        # The token of workers that the server starts, or has let in. It opens nothing else.
        self.worker_token = credentials.new_token()
        self._own = digest_of(token.encode()) if token else ""
        self._former: set[str] = set()  # What `_own` has been.
        self._users: dict[str, Caller] = {}  # By digest, as is the next.
        self._revoked: dict[str, Caller] = {}
        self._watchers: dict[Callable[[], None], Caller] = {}
        self._lock = threading.RLock()
        self.reload()

    def identify(self, token: bytes, begun_by: Caller | None = None) -> Caller:
        """Raises unless the token is good. For a call within a session or a link, `begun_by` is who
        began that: its token still serves there after the server's own has been changed."""
        if not self._own:
            return ADMIN
        digest = digest_of(token)
        if digest == self._own or (digest in self._former and begun_by == _admin(digest)):
            return _admin(digest)
        if user := self._users.get(digest):
            return user
        if user := self._revoked.get(digest):
            raise StatusError(Code.UNAUTHENTICATED, revoked(user))
        problem = "The token is wrong" if token else "The server wants a token"
        raise StatusError(
            Code.UNAUTHENTICATED,
            f"{problem}. Set {config.TOKEN} to the one that its admin gave you, or to the contents "
            "of the file that the server named when it started.",
        )

    def identify_worker(self, token: bytes, has_joined: bool) -> Caller:
        """A worker that `has_joined` keeps its place after the server's token has been changed."""
        digest = digest_of(token)
        if digest == digest_of(self.worker_token.encode()):
            return _admin(digest)
        return self.identify(token, _admin(digest) if has_joined else None)

    def is_revoked(self, caller: Caller) -> bool:
        return bool(caller.name) and not caller.is_same_user(self._users.get(caller.digest, ADMIN))

    def now(self, caller: Caller) -> Caller:
        """The caller with its present role, which an edit of the file may have changed."""
        return self._users.get(caller.digest, caller)

    def current(self, caller: Caller) -> Caller:
        """Like `now`, but raises if the caller's token has been revoked."""
        if self.is_revoked(caller):
            raise StatusError(Code.UNAUTHENTICATED, revoked(caller))
        return self.now(caller)

    def watch(self, caller: Caller, on_revoked: Callable[[], None]) -> Callable[[], object]:
        """Gives the function that stops watching. `on_revoked` must not wait."""
        if caller.name:
            self._watchers[on_revoked] = caller
            if self.is_revoked(caller):  # Since it was identified.
                self._tell_watchers()
        return lambda: self._watchers.pop(on_revoked, None)

    def listed(self) -> list[Caller]:
        return sorted(self._users.values(), key=lambda user: user.name)

    def add(self, name: str, is_admin: bool) -> str:
        """Gives the new token."""
        if not re.fullmatch(users_file.NAME_PATTERN, name, re.ASCII):
            raise invalid(f"{name!r} is not {users_file.NAME_RULE}.")
        token = credentials.new_token()

        def with_user(users: list[Caller]) -> list[Caller]:
            if any(user.name == name for user in users):
                raise StatusError(
                    Code.ALREADY_EXISTS,
                    f"{name!r} has a token already. To replace it, revoke it first.",
                )
            return [*users, Caller(name, is_admin, digest_of(token.encode()))]

        self._change(with_user)
        return token

    def revoke(self, name: str) -> None:
        def without_user(users: list[Caller]) -> list[Caller]:
            if not any(user.name == name for user in (*users, *self._users.values())):
                raise invalid(f"There is no user {name!r}. `pathways token list` lists them.")
            return [user for user in users if user.name != name]

        self._change(without_user)

    def set_token(self, token: str) -> None:
        with self._lock:
            self._former.add(self._own)
            self._own = digest_of(token.encode())

    def reload(self) -> None:
        """Raises SetupError, and changes nothing, if the file is damaged or has vanished."""
        with self._lock:
            if self.file and (self._users or os.path.lexists(self.file)):
                self._replace(users_file.read(self.file))

    def _change(self, edit: Callable[[list[Caller]], list[Caller]]) -> None:
        """Starts from the file, so that an edit by hand is not lost."""
        if not self.file:
            raise StatusError(
                Code.FAILED_PRECONDITION,
                "This server has no users. Start it on a HOST:PORT, and without --no-auth.",
            )
        with self._lock:
            try:
                before = users_file.read(self.file) if os.path.exists(self.file) else self.listed()
                users_file.write(self.file, after := edit(before))
            except SetupError as error:
                raise StatusError(Code.FAILED_PRECONDITION, f"{error} Nothing changed.") from None
            self._replace(after)

    def _replace(self, users: list[Caller]) -> None:
        self._revoked |= self._users  # `identify` looks there only for those that are gone.
        self._users = {user.digest: user for user in users}
        self._tell_watchers()

    def _tell_watchers(self) -> None:
        for on_revoked, caller in self._watchers.copy().items():
            if self.is_revoked(caller) and self._watchers.pop(on_revoked, None) is not None:
                on_revoked()


def _admin(digest: str) -> Caller:
    return Caller("", True, digest)
