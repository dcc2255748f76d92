"""The losses of colocated state that this program has been told of, by an exception."""

import re

from pathways_plugin.protocol import extensions

_MARK = re.compile(re.escape(extensions.STATE_LOSS).replace(r"\{\}", r"([\w-]+)"))

seen = set[str]()


def note(error: str) -> bool:
    """Gives whether the error is about one."""
    seen.update(found := _MARK.findall(error))
    return bool(found)
