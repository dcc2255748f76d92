"""A project's folder on the server, which has both the code that was sent and what runs wrote.

A file counts as sent only while it has the content that was sent. Any other is a run's, and is
never replaced or deleted. While a run is using the folder its code stays as it is. A run with other
code gets a side folder, with links to what earlier runs wrote, and what is new there is moved back
when it ends.
"""

import contextlib
import fcntl
import itertools
import json
import os
import pathlib
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from pathways_plugin.common import credentials, lineage
from pathways_plugin.files import trees
from pathways_plugin.runs.manifest import LINK, Manifest, content_of

# The contents that a name may have while it counts as sent. It has two while it is being replaced.
Sent = dict[str, list[str]]

_BYTECODE = "__pycache__"
_thread_lock = threading.Lock()


def update(
    top: str,
    sent: Sent,
    files: Manifest,
    contents: Mapping[str, bytes],
    record: Callable[[Sent], object],
) -> list[str]:
    """Makes `top` have `files` in place of `sent`. Gives the names at which a run's own file stays.

    `record` gets what counts as sent, before and after the change, so that a crash confuses none.
    """
    ours = {name: found for name in sent if (found := _content(top, name)) in sent[name]}
    for name in ours.keys() - files.keys():
        _remove(top, name)
    free = [name for name in files if name in ours or not os.path.lexists(f"{top}/{name}")]
    record({name: [files[name][0], *filter(None, [ours.get(name)])] for name in free})
    placed: Sent = {}
    for name in free:
        content, is_executable = files[name]
        with contextlib.suppress(NotADirectoryError):
            if ours.get(name) != content:
                _write(trees.place(top, name), content, contents)
            if not content.startswith(LINK):
                os.chmod(f"{top}/{name}", 0o755 if is_executable else 0o644)
            placed[name] = [content]
    record(placed)
    return [n for n in files if n not in placed and _content(top, n) != files[n][0]]


def take(
    projects: str,
    source: str,
    files: Manifest,
    contents: Mapping[str, bytes],
    holder: str,
    run: int,
    working_folder: str = "",
) -> tuple[str, str, list[str]]:
    """Gives the project's folder, the run's, and what `update` gives.

    `source` is the project's path on the laptop, and `holder` names the process that will use it.
    """
    with _locked(projects):
        project = _Project.of(projects, source)
        project.settle(lambda other: not _may_be_running(other))
        state, tree, kept = project.state, project.path, []
        wanted = {name: [content] for name, (content, _) in files.items()}
        hold: dict[str, Any] = {"holder": holder, "run": run, "files": wanted}
        in_main = [other for other in state["holds"] if "side" not in other]
        if not in_main:
            os.makedirs(tree, exist_ok=True)
            kept = update(tree, state["sent"], files, contents, project.record)
        state["holds"].append(hold)
        if in_main and in_main[0]["files"] != wanted:
            tree = tempfile.mkdtemp(prefix=f"{project.name}.run{run}-", dir=projects)
            code = _folders_of([*files, *state["sent"], os.path.join(working_folder, "x")])
            hold |= {"side": tree, "sent": {}, "links": list(project.link_outputs(tree, "", code))}
            linked = tuple(f"{name}/" for name in hold["links"])
            files = {
                name: file
                for name, file in files.items()
                if not name.startswith(linked) or not _is_placeholder(name)
            }
            kept = update(tree, {}, files, contents, lambda sent: project.record(sent, hold))
        project.save()
    return project.path, tree, kept


def release(projects: str, source: str, holder: str) -> list[str]:
    """Gives a line for each output that had to take another name."""
    with _locked(projects):
        return _Project.of(projects, source).settle(lambda other: other == holder)


class _Project:
    def __init__(self, projects: str, name: str, source: str) -> None:
        self.name, self.path = name, os.path.join(os.path.realpath(projects), name)
        self._file = pathlib.Path(projects, ".records", f"{name}.json")
        self.state: dict[str, Any] = {"source": source, "sent": {}, "holds": []}
        with contextlib.suppress(FileNotFoundError):
            self.state = json.loads(self._file.read_text())

    @classmethod
    def of(cls, projects: str, source: str) -> "_Project":
        """Two projects of one name must not resume from each other's checkpoints."""
        first = trees.checked_name(os.path.basename(source).lstrip(".") or "project")
        names = itertools.chain([first], (f"{first}-{n}" for n in itertools.count(2)))
        found = (cls(projects, name, source) for name in names)
        return next(p for p in found if p.state["source"] == source and not os.path.islink(p.path))

    def save(self) -> None:
        credentials.write_privately(self._file, json.dumps(self.state))

    def record(self, sent: Sent, hold: dict[str, Any] | None = None) -> None:
        if (hold or self.state)["sent"] != sent:
            (hold or self.state)["sent"] = sent
            self.save()

    def settle(self, has_ended: Callable[[str], bool]) -> list[str]:
        notes: list[str] = []
        for hold in [hold for hold in self.state["holds"] if has_ended(hold["holder"])]:
            try:
                if os.path.isdir(side := hold.get("side", "")):
                    update(side, hold["sent"], {}, {}, lambda sent: None)
                    os.makedirs(self.path, exist_ok=True)
                    code = _folders_of([*hold["files"], *self.state["sent"]])
                    notes += self._move_back(hold, "", code)
                    os.rmdir(side)
            except OSError as error:  # It must not keep the project's later runs from starting.
                notes.append(f"some of what this run wrote stays in {side}: {error}")
            self.state["holds"].remove(hold)
            self.save()
        return notes

    def link_outputs(self, side: str, folder: str, code: Collection[str]) -> Iterator[str]:
        """`code` has the folders with sent files in them, which cannot be shared."""
        for child in set(os.listdir(os.path.join(self.path, folder))) - {_BYTECODE}:
            path = os.path.join(self.path, name := os.path.join(folder, child))
            sent = self.state["sent"].get(name)
            if name in code and trees.is_folder(path):
                yield from self.link_outputs(side, name, code)
            elif not (sent and content_of(path) in sent):
                os.symlink(path, trees.place(side, name))
                yield name

    def _move_back(self, hold: dict[str, Any], folder: str, code: Collection[str]) -> Iterator[str]:
        for child in os.listdir(os.path.join(hold["side"], folder)):
            name = os.path.join(folder, child)
            path, target = os.path.join(hold["side"], name), os.path.join(self.path, name)
            if trees.is_folder(path) and not os.access(path, os.W_OK):  # Moving it needs that.
                os.chmod(path, os.stat(path).st_mode | 0o700)
            if name in code and trees.is_folder(path) and not os.path.lexists(target):
                os.mkdir(target)
            are_folders = trees.is_folder(path) and trees.is_folder(target)
            if child == _BYTECODE and trees.is_folder(path):
                shutil.rmtree(path)
            elif os.path.islink(path) and os.readlink(path) == target:
                os.unlink(path)
            elif are_folders and (name in code or not _collide(path, target)):
                yield from self._move_back(hold, name, code)
                os.rmdir(path)
            elif not os.path.lexists(target) or (
                name in hold["links"] and os.path.isfile(path) and os.path.isfile(target)
            ):
                os.replace(path, target)
            else:
                os.rename(path, other := f"{target}.run{hold['run']}")
                yield f"{name} was there already, so this run's is {other}"


@contextlib.contextmanager
def _locked(projects: str) -> Iterator[None]:
    os.makedirs(projects, 0o700, exist_ok=True)
    os.makedirs(f"{projects}/.records", 0o700, exist_ok=True)
    with _thread_lock, open(f"{projects}/.records/lock", "a") as lock:
        with contextlib.suppress(OSError):  # Some NFS mounts have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _may_be_running(holder: str) -> bool:
    """Machines may share a home folder, and one cannot see another's processes."""
    return lineage.place([holder])["host"] != os.uname().nodename or lineage.is_running(holder)


def _content(top: str, name: str) -> str | None:
    """None for a name that is reached through a link."""
    folder = os.path.dirname(path := os.path.join(top, trees.checked_name(name)))
    return content_of(path) if os.path.realpath(folder) == folder else None


def _write(path: str, content: str, contents: Mapping[str, bytes]) -> None:
    (draft := pathlib.Path(path).with_name(".pathways-draft")).unlink(missing_ok=True)
    if content.startswith(LINK):
        draft.symlink_to(content.removeprefix(LINK))
    else:
        draft.write_bytes(contents[content])
        with contextlib.suppress(FileNotFoundError):
            # Python's bytecode would miss an edit of the same size within the same second.
            os.utime(draft, (max(time.time(), os.lstat(path).st_mtime + 1),) * 2)
    draft.replace(path)


def _remove(top: str, name: str) -> None:
    os.unlink(os.path.join(top, name))
    with contextlib.suppress(OSError):  # Up to the first folder that has anything else.
        while name := os.path.dirname(name):
            if os.listdir(folder := os.path.join(top, name)) == [_BYTECODE]:
                shutil.rmtree(os.path.join(folder, _BYTECODE))
            os.rmdir(folder)


def _folders_of(names: Collection[str]) -> set[str]:
    return trees.folders_above(name for name in names if not _is_placeholder(name))


def _is_placeholder(name: str) -> bool:
    """One that is there only to keep a folder for outputs in git."""
    return os.path.basename(name).startswith((".git", ".keep", "README"))


def _collide(one: str, other: str) -> bool:
    if not (trees.is_folder(one) and trees.is_folder(other)):
        return os.path.lexists(other)
    return any(_collide(f"{one}/{name}", f"{other}/{name}") for name in os.listdir(one))
