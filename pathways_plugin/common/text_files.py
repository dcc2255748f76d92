"""Text as people's editors and shells save it."""

import codecs


def decode(data: bytes) -> str:
    """PowerShell's `>` writes UTF-16."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", "replace")
