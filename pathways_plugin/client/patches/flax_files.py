"""Lets `flax.training.checkpoints` see `pathways://` paths. It would find no checkpoint there, and
so start afresh without a word."""

import os
import sys
from collections.abc import Callable
from typing import Any

from pathways_plugin.client.patches import wrap
from pathways_plugin.common.user_folders import SCHEME

# Each takes the path as an `epath.Path`, and the other arguments of Flax's function of that name.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "GFile": lambda path, mode: path.open(mode),
    "exists": lambda path: path.exists(),
    "getsize": lambda path: path.stat().length,
    "isdir": lambda path: path.is_dir(),
    "listdir": lambda path: [child.name for child in path.iterdir()],
    "makedirs": lambda path: path.mkdir(parents=True, exist_ok=True),
    "remove": lambda path: path.unlink(),
    "rename": lambda path, dst, overwrite=False: (path.replace if overwrite else path.rename)(dst),
    "rmtree": lambda path: path.rmtree(),
}


def install() -> None:
    for name, operation in _OPERATIONS.items():
        _replace(name, operation)


def _replace(name: str, operation: Callable[..., Any]) -> None:
    @wrap(sys.modules["flax.io"], name)
    def either(original: Any, *args: Any, **kwargs: Any) -> Any:
        if not (args and os.fsdecode(args[0]).startswith(SCHEME)):
            return original(*args, **kwargs)
        from etils import epath

        return operation(epath.Path(args[0]), *args[1:], **kwargs)
