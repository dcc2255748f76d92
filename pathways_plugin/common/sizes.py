"""Numbers of bytes, as people read and type them."""

import re

_TYPED = re.compile(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?))?(b?)", re.ASCII | re.I)


def show(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def parse(text: str) -> int | None:
    """8G and 8GiB count in 1,024s, and 8GB in 1,000s."""
    if not (match := _TYPED.fullmatch(text.strip())):
        return None
    number, prefix, binary, suffix = match.groups()
    base = 1000 if suffix and not binary else 1024
    return int(float(number) * base ** (" kmgt".index(prefix.lower()) if prefix else 0))
