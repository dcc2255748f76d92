"""Makes classes for `epath` whose paths are rewritten as they are made."""

import os
import sys
from collections.abc import Callable
from typing import Any

from etils import epath

from pathways_plugin.common.user_folders import SCHEME, UserFolder


def rewriting(base: Any, rewrite: Callable[[str], str]) -> Any:
    """A subclass of that path class, whose parts go through `rewrite` first."""

    def rewritten(parts: tuple[Any, ...]) -> list[str]:
        return [rewrite(os.fspath(part)) for part in parts]

    class Rewriting(base):  # type: ignore[misc]
        if sys.version_info >= (3, 12):

            def __init__(self, *parts: Any) -> None:
                super().__init__(*rewritten(parts))

        else:

            def __new__(cls, *parts: Any) -> Any:
                return super().__new__(cls, *rewritten(parts))

    return Rewriting


def register_as_local(user: UserFolder) -> None:
    """For colocated functions, which are on the server already."""
    epath.register_path_cls(SCHEME)(rewriting(type(epath.Path()), user.expand))
