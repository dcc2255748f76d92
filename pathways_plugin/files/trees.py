"""Puts files that another machine has named into a folder, and nowhere else."""

import errno
import os
from collections.abc import Iterable


def checked_name(name: str) -> str:
    if "\0" in name or not {"", ".", ".."}.isdisjoint(name.split("/")):
        raise OSError(errno.EINVAL, "This name would lead out of its folder", name)
    return name


def place(top: str, name: str) -> str:
    """The path for `name`, after making the folders above it. It passes through no link."""
    *folders, last = checked_name(name).split("/")
    for folder in folders:
        make_folder(top := os.path.join(top, folder))
    return os.path.join(top, last)


def make_folder(path: str, mode: int = 0o777) -> None:
    if not is_folder(path):
        if os.path.lexists(path):
            raise NotADirectoryError(
                errno.ENOTDIR, "A file or link is in the way of a folder", path
            )
        os.makedirs(path, mode, exist_ok=True)


def is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def folders_above(names: Iterable[str]) -> set[str]:
    """Every folder on the way to those names, below the top one."""
    folders = set[str]()
    for name in names:
        while (name := os.path.dirname(name)) and name not in folders:
            folders.add(name)
    return folders


def portable_link(top: str, name: str) -> str:
    """A link's text. One that leads to a place within `top` is made to do so wherever that is."""
    text = os.readlink(path := os.path.join(top, name))
    if f"{(target := os.path.realpath(path))}/".startswith(os.path.join(top, "")):
        return os.path.relpath(target, os.path.dirname(path))
    return text
