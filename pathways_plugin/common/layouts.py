"""Layouts in XLA's text form, such as `{0,1}` or `{1,0:T(8,128)}`: the axes from minor to major,
and any tiles."""

import re

from pathways_plugin.common.errors import invalid

DEFAULT = ""  # Whatever the device uses for that dtype and shape.

_TEXT = re.compile(r"\{([\d,]*)(?::(?:T((?:\([\d,]+\))+))?[^{}]*)?\}")


def row_major(rank: int) -> str:
    return "{" + ",".join(map(str, reversed(range(rank)))) + "}"


def parse(text: str) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
    """The axes from minor to major, and the tiles."""
    if not (match := _TEXT.fullmatch(text)):
        raise invalid(f"{text[:80]!r} is not a layout.")
    return _numbers(match[1]), tuple(map(_numbers, re.findall(r"[\d,]+", match[2] or "")))


def relative_to(default: str, text: str) -> str:
    """DEFAULT if the two place elements alike. It drops the memory space and the element size,
    which follow from an array's memory kind and dtype."""
    return DEFAULT if parse(text) == parse(default) else re.sub(r":?[ES]\(\d+\)", "", text)


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
