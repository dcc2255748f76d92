"""Reads, from a compiled program's text, which devices its collectives group together."""

import re

_GROUPS = re.compile(r"replica_groups=(.*)")
# No groups, one that is listed, or one in the form [groups,size].
_ONE_GROUP = re.compile(r"\{\}|\{\{[\d,]+\}\}|\[1,\d+\]")
_OVER_AXES = re.compile(r"mesh\[([^\]]*)\][^{]*\{([^}]*)\}")


def are_all_whole(text: str) -> bool:
    """Whether each collective is among all of the program's devices. If in doubt, it says no."""
    return all(map(_is_whole, _GROUPS.findall(text)))


def _is_whole(groups: str) -> bool:
    if found := _OVER_AXES.match(groups):
        sizes = dict(axis.strip().partition("=")[::2] for axis in found[1].split(","))
        used = {name.strip() for name in found[2].split(",")}
        return all(name in used or size == "1" for name, size in sizes.items())
    return _ONE_GROUP.match(groups) is not None
