"""Each user's folder on a server, which is where a relative `pathways://` path leads."""

import dataclasses
import os
from typing import Protocol

from pathways_plugin.common import config

SCHEME = "pathways://"
PROJECTS = "pathways-projects"  # The folder in a user's own that has their runs' working folders.


class _Caller(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def is_admin(self) -> bool: ...


@dataclasses.dataclass(frozen=True)
class UserFolder:
    path: str
    always_open: str  # What the user may reach, whatever `--storage-root` says.
    others: str  # The folder of all users' folders, unless this user is an admin.

    @classmethod
    def of(cls, caller: _Caller) -> "UserFolder":
        """The server's own token stands for the account that runs it."""
        if not caller.name:
            home = os.path.expanduser("~")
            return cls(home, os.path.join(home, PROJECTS), "")
        users = config.data_folder() / "users"
        own = str(users / caller.name)
        return cls(own, own, "" if caller.is_admin else str(users))

    def expand(self, location: str) -> str:
        """The server's own path for a `pathways://` one. Any other location stays as it is."""
        if not location.startswith(SCHEME):
            return location
        rest = location.removeprefix(SCHEME)
        return os.path.join(self.path, rest[2:] if f"{rest}/".startswith("~/") else rest)

    def name_of(self, path: str) -> str:
        """The reverse of `expand`."""
        return SCHEME + path.removeprefix(os.path.join(self.path, ""))

    def make(self) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)
