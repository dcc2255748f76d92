"""Finds a project on this machine, and reads the files that git would not ignore."""

import contextlib
import dataclasses
import os
import pathlib
import shutil
import stat
import subprocess
from collections.abc import Iterable, Iterator
from typing import Any

from pathways_plugin.common import sizes
from pathways_plugin.common.errors import SetupError
from pathways_plugin.files import trees
from pathways_plugin.runs import manifest

DECLARATIONS = "uv.lock", "pyproject.toml", "requirements.txt"
_NEVER_SENT = {".git", ".hg", "__pycache__"}
_SIGNS_OF_AN_ENVIRONMENT = "pyvenv.cfg", "conda-meta"
_LARGEST_SHOWN = 5


@dataclasses.dataclass
class Project:
    root: pathlib.Path
    files: manifest.Manifest
    contents: dict[str, bytes]  # By digest. Read once, so that an edit cannot split a run's code.


def find_root(folder: pathlib.Path) -> pathlib.Path:
    """The top of the git repository, or else the nearest folder that declares packages."""
    above = [
        path for path in (folder, *folder.parents) if not pathlib.Path.home().is_relative_to(path)
    ]
    repository = next((path for path in above if (path / ".git").exists()), None)
    if repository and not (shutil.which("git") and _is_ignored(folder)):
        return repository
    above = [path for path in above if not (repository and repository.is_relative_to(path))]
    declaring = (p for p in above if any((p / n).exists() for n in (*DECLARATIONS, "setup.py")))
    return next(declaring, folder)


def read(root: pathlib.Path) -> Project:
    if pathlib.Path.home().resolve().is_relative_to(root):
        raise SetupError(
            f"{root} is no project's folder, and sending it would send your keys and settings too. "
            "Put the program in a folder of its own."
        )
    return read_files(root, _names(root, "", _inherited_patterns(root)))


def read_files(root: pathlib.Path, names: Iterable[str]) -> Project:
    project, found = Project(root, {}, {}), {}
    try:
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # Such as an editor's temporary file.
                status = os.lstat(root / name)
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    found[name] = status
            if len(found) > manifest.MAX_FILES:
                break
        _check_size(root, {name: status.st_size for name, status in found.items()})
        for name, status in found.items():
            with contextlib.suppress(FileNotFoundError):
                _add(project, name, status.st_mode)
    except OSError as error:
        raise SetupError(
            f"Cannot read {error.filename} on this machine: {error.strerror}. Correct that, or "
            "list it in .gitignore."
        ) from None
    return project


def _add(project: Project, name: str, mode: int) -> None:
    if stat.S_ISLNK(mode):
        project.files[name] = manifest.LINK + trees.portable_link(str(project.root), name), False
    else:
        digest = manifest.digest(data := (project.root / name).read_bytes())
        project.files[name] = digest, bool(mode & stat.S_IXUSR)
        project.contents[digest] = data


def _names(root: pathlib.Path, folder: str, ignores: list[tuple[str, Any]]) -> Iterator[str]:
    """`folder` is empty or ends in a slash. `ignores` has the patterns of those above it."""
    if (root / folder / ".git").exists() and shutil.which("git"):
        yield from _names_from_git(root, folder)
        return
    if lines := _lines_of(root / folder / ".gitignore"):
        ignores = [(folder, _patterns(lines)), *ignores]
    for child in sorted(set(os.listdir(root / folder)) - _NEVER_SENT):
        name = folder + child + "/" * trees.is_folder(os.path.join(root, folder, child))
        verdicts = (spec.check_file(name.removeprefix(at)).include for at, spec in ignores)
        if next((verdict for verdict in verdicts if verdict is not None), False):
            continue
        if not name.endswith("/"):
            yield name
        elif not _is_environment(root / name):
            yield from _names(root, name, ignores)


def _inherited_patterns(root: pathlib.Path) -> list[tuple[str, Any]]:
    """For a folder that its repository ignores: that one's other patterns, such as `.env`."""
    top = next((path for path in (root, *root.parents) if (path / ".git").exists()), root)
    lines = [
        line
        for above in reversed([path for path in root.parents if path.is_relative_to(top)])
        for line in _lines_of(above / ".gitignore")
        if not _patterns([line]).match_file(f"{root.relative_to(above)}/")
    ]
    return [("", _patterns(lines))] if lines else []


def _lines_of(file: pathlib.Path) -> list[str]:
    return file.read_text("utf-8-sig", "surrogateescape").splitlines() if file.is_file() else []


def _patterns(lines: list[str]) -> Any:
    import pathspec

    return pathspec.GitIgnoreSpec.from_lines(lines)


def _names_from_git(root: pathlib.Path, folder: str) -> Iterator[str]:
    listing = _git(root / folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if listing.returncode:
        raise SetupError(
            f"git cannot list the files of {root / folder}: {os.fsdecode(listing.stderr).strip()}"
        )
    names = sorted({os.fsdecode(name).rstrip("/") for name in listing.stdout.split(b"\0")} - {""})
    unwanted = tuple(
        f"{parent}/"
        for parent in trees.folders_above(names)
        if os.path.basename(parent) in _NEVER_SENT
        or _is_environment(root / folder / parent)
        or (root / folder / parent).is_symlink()  # git's index may be out of date.
    )
    for name in names:
        if not name.startswith(unwanted):
            if trees.is_folder(path := os.path.join(root, folder, name)):
                if os.path.exists(f"{path}/.git"):  # A submodule.
                    yield from _names_from_git(root, f"{folder}{name}/")
            elif os.path.lexists(path):
                yield folder + name


def _is_environment(folder: pathlib.Path) -> bool:
    return any(os.path.exists(folder / sign) for sign in _SIGNS_OF_AN_ENVIRONMENT)


def _is_ignored(folder: pathlib.Path) -> bool:
    has_own = (folder / ".git").exists()
    return not has_own and not _git(folder, "check-ignore", "-q", ".").returncode


def _git(folder: pathlib.Path, *arguments: str) -> "subprocess.CompletedProcess[bytes]":
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True)


def _check_size(root: pathlib.Path, found: dict[str, int]) -> None:
    if len(found) <= manifest.MAX_FILES and sum(found.values()) <= manifest.MAX_BYTES:
        return
    amount = sizes.show(sum(found.values()))
    largest = sorted(found, key=found.__getitem__, reverse=True)[:_LARGEST_SHOWN]
    lines = [f"{sizes.show(found[name]):>11}  {name}" for name in largest]
    if len(found) > manifest.MAX_FILES:
        tops = [name.partition("/")[0] for name in found]
        amount = f"over {manifest.MAX_FILES:,} files"
        lines.append(f"Most of the files are in {max(set(tops), key=tops.count)}.")
    raise SetupError(
        f"The project in {root} has {amount}, and the limit is {sizes.show(manifest.MAX_BYTES)} in "
        f"{manifest.MAX_FILES:,}. Its largest are:\n"
        + "\n".join(lines)
        + "\nList data and results "
        "in .gitignore, and send what the program needs of them with `pathways cp`."
    )
