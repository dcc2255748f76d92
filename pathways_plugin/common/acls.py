"""Reads and writes POSIX ACLs as Linux stores them: see include/uapi/linux/posix_acl_xattr.h."""

import errno
import os
import pathlib
import struct

Acl = dict[tuple[int, int], int]  # Permission bits, by tag and id.
File = pathlib.Path | int

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
NAMED_USER, NAMED_GROUP = 2, 8
OWNER, GROUP, _MASK, OTHERS = ((tag, 2**32 - 1) for tag in (1, 4, 16, 32))
_VERSION, _ENTRY = struct.pack("<I", 2), struct.Struct("<HHI")


def are_supported(file: File) -> bool:
    if not hasattr(os, "getxattr"):  # Only Linux has it.
        return False
    try:
        os.getxattr(file, ACCESS)
    except OSError as error:
        return error.errno == errno.ENODATA
    return True


def stored(file: File, kind: str) -> Acl:
    """A file's ACL, with the mask applied and left out. Empty if the file has none."""
    if not hasattr(os, "getxattr"):
        return {}
    try:
        entries = os.getxattr(file, kind).removeprefix(_VERSION)
    except OSError:
        return {}
    acl = {(tag, number): bits for tag, bits, number in _ENTRY.iter_unpack(entries)}
    mask = acl.pop(_MASK, 0o7)
    return {key: bits if key in (OWNER, OTHERS) else bits & mask for key, bits in acl.items()}


def effective(file: File) -> Acl:
    """The access ACL, or the mode in the form of one."""
    mode = os.stat(file).st_mode
    plain = {OWNER: mode >> 6 & 0o7, GROUP: mode >> 3 & 0o7, OTHERS: mode & 0o7}
    return stored(file, ACCESS) or plain


def store(file: File, kind: str, acl: Acl) -> None:
    mask = 0
    for key in acl.keys() - {OWNER, OTHERS}:
        mask |= acl[key]
    entries = sorted({**acl, _MASK: mask}.items())
    packed = (_ENTRY.pack(tag, bits, number) for (tag, number), bits in entries)
    os.setxattr(file, kind, _VERSION + b"".join(packed))
