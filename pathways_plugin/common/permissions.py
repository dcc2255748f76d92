"""Lets a client and a server under different Unix accounts use each other's files.

Only a file's owner can open it to others, so each side does its half. The client lets the server
into a checkpoint's folder, and what the server makes there gets that folder's permissions. A POSIX
ACL names the one account. Without ACLs, it takes the group of the folder that both can write.

A change that is not allowed raises nothing here: the next read or write says what is wrong.
"""

import contextlib
import os
import pathlib
import pwd
import re
import shlex
import stat
from collections.abc import Iterable, Iterator

from pathways_plugin.common import acls

READ, WRITE = os.R_OK | os.X_OK, os.R_OK | os.W_OK | os.X_OK


def may(path: pathlib.Path, access: int) -> bool:
    """Whether we can use a path, or make it. One that is missing is no obstacle to reading."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return access == READ or may(path.parent, access)
    except (OSError, ValueError) as error:
        return not isinstance(error, PermissionError)
    if access == READ:  # A restore opens files by name, so it need only search a folder.
        access = os.X_OK if stat.S_ISDIR(status.st_mode) else os.R_OK
    return os.access(path, _fitted(access, status), effective_ids=True)


def writable_above(path: pathlib.Path) -> pathlib.Path | None:
    return next((p for p in path.parents if os.path.isdir(p) and may(p, WRITE)), None)


def lasting_folder(path: pathlib.Path) -> pathlib.Path:
    """The nearest that we can see, outside those that Orbax is making or about to rename."""
    lasting = (p for p in (path, *path.parents) if ".orbax-checkpoint-tmp" not in str(p))
    return next(p for p in lasting if os.path.isdir(p))


def refusal(path: pathlib.Path, access: int) -> str:
    """Says that the server may not use a path, and how to let it."""
    name, folder = _account_name(os.geteuid()), lasting_folder(path)
    status, quoted = folder.stat(), shlex.quote(str(folder))
    if folder != path and not os.access(folder, os.X_OK, effective_ids=True):
        by_acl, by_group = f"-m u:{name}:x", f"chgrp GROUP {quoted} && chmod g+x"
    elif access == READ:
        by_acl, by_group = f"-R -m u:{name}:rX", f"chgrp -R GROUP {quoted} && chmod -R g+rX"
    else:
        by_acl, by_group = f"-m u:{name}:rwx,d:u:{name}:rwx", f"chgrp GROUP {quoted} && chmod 2775"
    return (
        f"The server's account, {name}, may not {'read' if access == READ else 'write in'} "
        f"{str(path)!r}. {str(folder)!r} belongs to {_account_name(status.st_uid)} and has mode "
        f"{stat.S_IMODE(status.st_mode):o}. Either (1) use a folder that both accounts can write, "
        f"(2) run `setfacl {by_acl} {quoted}`, or (3) without ACLs, run `{by_group} {quoted}` with "
        "a GROUP that has both accounts."
    )


def _account_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def let_through(uid: int, shared: pathlib.Path, folder: pathlib.Path) -> bool:
    """The client's half: lets an account pass from `shared`, which it can write, down to `folder`.
    False unless we can write `shared` too, and the folders below it are ours to open."""
    way = [path for path in (folder, *folder.parents) if shared in path.parents]
    try:
        is_ours = all(path.stat().st_uid == os.geteuid() for path in way)
        if not (folder.is_relative_to(shared) and may(shared, WRITE) and is_ours):
            return False
        if not acls.are_supported(folder) and not _can_open_by_mode(shared, way):
            return False
        for path in way:
            with _opened(path) as descriptor:
                if not os.fstat(descriptor).st_mode & stat.S_IXOTH:
                    _grant(descriptor, uid, os.X_OK, shared)
    except OSError:
        return False
    return True


def let_in(uid: int, shared: pathlib.Path, path: pathlib.Path, access: int) -> None:
    """Lets an account read what is ours under `path`, and with `WRITE`, add to its folders."""
    for descriptor, _ in _own_entries(path):
        with contextlib.suppress(OSError):
            is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
            _grant(descriptor, uid, access if is_folder else os.R_OK, shared)


def _can_open_by_mode(shared: pathlib.Path, way: list[pathlib.Path]) -> bool:
    """A mode opens a folder to everyone who can write `shared`. That is too much if `shared` is
    sticky, as /tmp is, or if a folder was closed by hand and not just by the umask."""
    mode, status = shared.stat().st_mode, pathlib.Path("/proc/self/status").read_bytes()
    umask = re.search(rb"^Umask:\s*(\d+)", status, re.M)  # `os.umask` would change it.
    usual = 0o011 & ~int(umask[1], 8) if umask else 0o011
    is_closed = any(usual & ~path.stat().st_mode for path in way)
    return bool(mode & 0o022) and not mode & stat.S_ISVTX and not is_closed


def _grant(descriptor: int, uid: int, bits: int, shared: pathlib.Path) -> None:
    if acls.are_supported(descriptor):
        acl, entry = acls.effective(descriptor), (acls.NAMED_USER, uid)
        acl[entry] = acl.get(entry, 0) | bits
        acls.store(descriptor, acls.ACCESS, acl)
        if bits == WRITE:  # What either of us makes here is then open to both, whatever the umask.
            both = {entry: WRITE, (acls.NAMED_USER, os.geteuid()): WRITE}
            inherited = acls.stored(descriptor, acls.DEFAULT) or acl
            acls.store(descriptor, acls.DEFAULT, inherited | both)
        return
    status, above = os.fstat(descriptor), shared.stat()
    mode = stat.S_IMODE(status.st_mode)
    if above.st_mode & stat.S_IWOTH:
        mode |= bits
    elif status.st_gid != above.st_gid:
        os.chown(descriptor, -1, above.st_gid)
        mode = mode & ~0o070 | (mode & 0o007) << 3  # The new group's members were "others".
    os.chmod(descriptor, mode | bits << 3)


@contextlib.contextmanager
def inheriting(folders: Iterable[pathlib.Path]) -> Iterator[None]:
    """The server's half: what it puts in these folders gets the permissions of the folder above,
    whose owner can then read and delete it. They are made first, in case the server is killed."""
    folders = list(folders)
    earlier = {_version(entry) for f in filter(_is_shared, folders) for entry, _ in _own_entries(f)}
    for folder in folders:
        with contextlib.suppress(OSError, ValueError):
            _make(folder)
    try:
        yield
    finally:
        for folder in filter(_is_shared, folders):
            for descriptor, parent in _own_entries(folder):
                if parent is not None and _version(descriptor) not in earlier:
                    _inherit(descriptor, parent)


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_ino, status.st_mtime_ns


def _make(folder: pathlib.Path) -> None:
    for path in reversed([p for p in (folder, *folder.parents) if not os.path.lexists(p)]):
        if not _is_shared(path.parent):
            return
        with contextlib.suppress(FileExistsError), _opened(path.parent) as parent:
            os.mkdir(path.name, dir_fd=parent)  # Unless another worker was first.
            with _opened(path.name, parent) as descriptor:
                _inherit(descriptor, parent)


def _is_shared(folder: acls.File) -> bool:
    """A sticky folder, such as /tmp, is there to keep its users' files apart."""
    try:
        status = os.stat(folder)
    except (OSError, ValueError):
        return False
    has_other_writers = status.st_uid != os.geteuid() or bool(status.st_mode & 0o022)
    return has_other_writers and not status.st_mode & stat.S_ISVTX


def _inherit(descriptor: int, parent: int) -> None:
    if not _is_shared(parent):
        return
    above, is_root = os.fstat(parent), os.geteuid() == 0
    with contextlib.suppress(OSError):
        os.chown(descriptor, above.st_uid if is_root else -1, above.st_gid)
    status = os.fstat(descriptor)
    acl = (acls.stored(parent, acls.DEFAULT) or acls.effective(parent)) | {acls.OWNER: WRITE}
    if status.st_uid != above.st_uid:
        acl[acls.NAMED_USER, above.st_uid] = WRITE
    if status.st_gid != above.st_gid:
        entry = acls.NAMED_GROUP, above.st_gid
        acl |= {entry: acl.get(entry, 0) | acl[acls.GROUP], acls.GROUP: acl[acls.OTHERS]}
    acl = {key: _fitted(bits, status) for key, bits in acl.items()}
    mode = acl[acls.OWNER] << 6 | acl[acls.GROUP] << 3 | acl[acls.OTHERS]
    with contextlib.suppress(OSError):
        os.chmod(descriptor, mode | status.st_mode & stat.S_ISGID)
        if any(tag in (acls.NAMED_USER, acls.NAMED_GROUP) for tag, _ in acl):
            acls.store(descriptor, acls.ACCESS, acl)
            if stat.S_ISDIR(status.st_mode):
                acls.store(descriptor, acls.DEFAULT, acl)


def _fitted(bits: int, status: os.stat_result) -> int:
    return bits if stat.S_ISDIR(status.st_mode) else bits & ~os.X_OK


def _own_entries(
    path: pathlib.Path | str, parent: int | None = None
) -> Iterator[tuple[int, int | None]]:
    """Descriptors of our files and folders in a tree, and of their parents, from the top down.
    Another account can write there, so links of both kinds are left out."""
    with contextlib.suppress(OSError), _opened(path, parent) as descriptor:
        status = os.fstat(descriptor)
        is_folder = stat.S_ISDIR(status.st_mode)
        if status.st_uid == os.geteuid() and (is_folder or status.st_nlink == 1):
            yield descriptor, parent
        for name in os.listdir(descriptor) if is_folder else ():
            yield from _own_entries(name, descriptor)


@contextlib.contextmanager
def _opened(path: pathlib.Path | str, parent: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
