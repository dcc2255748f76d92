"""Checks the values of flags."""

import argparse
import contextlib
import re
import shlex
from collections.abc import Callable

from pathways_plugin.common import sizes


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if re.fullmatch("[0-9]{1,20}", text.strip()) and lowest <= int(text) <= highest:
            return int(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from {lowest} to {highest}")

    return parse


def seconds(lowest: float, highest: float = 86400) -> Callable[[str], float]:
    return number(lowest, highest)


def number(lowest: float, highest: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if lowest <= float(text) <= highest:
                return float(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from {lowest} to {highest}")

    return parse


def size(text: str) -> int:
    if (count := sizes.parse(text)) is None or count < 1024:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size of 1KiB or more, such as 8GiB")
    return count


def host_name(text: str) -> str:
    if not re.fullmatch(r"[\w*][\w.-]*|[0-9a-f:.]+", name := text.strip().lower(), re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not a host's name or address")
    return name


def matching(pattern: str, what: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text.strip(), re.ASCII):
            raise argparse.ArgumentTypeError(f"{text!r} is not {what}")
        return text.strip()

    return parse


def words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be split into words: {error}") from None


def pair(left: str, separator: str, right: str, what: str) -> Callable[[str], tuple[str, str]]:
    """`left` and `right` are patterns."""

    def parse(text: str) -> tuple[str, str]:
        first, found, second = text.partition(separator)
        if (
            found
            and re.fullmatch(left, first, re.ASCII)
            and re.fullmatch(right, second, re.DOTALL | re.ASCII)
        ):
            return first, second
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}")

    return parse


def resource(text: str) -> tuple[str, str]:
    check = matching(
        r"\w[\w./-]*=\d+(\.\d+)?(m|[kMGTPE]|[KMGTPE]i)?", "like nvidia.com/gpu=8 or memory=64Gi"
    )
    name, _, amount = check(text).partition("=")
    return name, amount
