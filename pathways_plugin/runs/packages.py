"""Works out, on this machine, which packages a project's environment gets."""

import importlib.util
import json
import pathlib
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import importlib_metadata
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pathways_plugin.common import config
from pathways_plugin.common.errors import SetupError
from pathways_plugin.runs import declarations
from pathways_plugin.runs.project import DECLARATIONS, Project

# The server's own take the place of these.
_PROVIDED = re.compile(r"jax|jaxlib|jax-(cuda|rocm|metal).*|libtpu.*|pathways-plugin")

NONE: dict[str, Any] = {
    **{key: [] for key in ("requirements", "constraints", "import_folders", "python_path")},
    **{key: {} for key in ("versions", "wheels", "own")},
}


def describe(project: Project, folder: pathlib.Path, more: Sequence[str] = ()) -> dict[str, Any]:
    """For runs/environment.py. The declarations that count are the nearest to `folder`."""
    above = [path for path in (folder, *folder.parents) if path.is_relative_to(project.root)]
    home = next((p for p in above if any((p / name).exists() for name in DECLARATIONS)), None)
    lock = next((path / "uv.lock" for path in above if (path / "uv.lock").exists()), None)
    chooser = _Chooser(project, lock)
    given = [declarations.parse(text, "--with") for text in more]
    chooser.releases = {canonicalize_name(r.name): r for r in given if r.specifier or r.url}
    for requirement in given:
        chooser.require(requirement)
    if home:
        chooser.add_folder(home, set())
    if home and (home / "requirements.txt").exists():
        declared = declarations.requirements_file(home / "requirements.txt")
        chooser.constraints += declared.constraints
        for path, extras in declared.paths:
            chooser.add_path(path, extras, home / "requirements.txt")
        for requirement in declared.requirements:
            chooser.require(requirement)
    for path, distribution in _installed_from(project.root):
        chooser.add_folder(path, set(), distribution)
    return chooser.result()


def provider_of(module: str) -> str | None:
    """The package that has a module on this machine."""
    return next(iter(importlib_metadata.packages_distributions().get(module, ())), None)


class _Chooser:
    def __init__(self, project: Project, lock: pathlib.Path | None) -> None:
        self._project, self._lock = project, lock
        self._locked = declarations.uv_lock(lock) if lock else {}
        self.constraints: list[Requirement] = []
        self.releases: dict[str, Requirement] = {}  # From `--with`, which has the last word.
        self._requirements: list[Requirement] = []
        self._versions: dict[str, str] = {}  # This machine's.
        self._own: dict[str, dict[str, str]] = {}  # The packages whose source is in the project.
        self._folders: list[pathlib.Path] = []
        self._wheels: dict[str, str] = {}
        self._seen = set[tuple[object, ...]]()

    def require(self, requirement: Requirement, is_declared: bool = True) -> None:
        name, extras = canonicalize_name(requirement.name), requirement.extras
        if _PROVIDED.fullmatch(name):
            return
        installed = _installed(name)
        requirement = Requirement(str(self.releases.get(name, requirement)))
        requirement.extras = extras
        if name not in self.releases:
            requirement.url = requirement.url or self._source(requirement, installed)
        if requirement.url and (path := declarations.path_in(requirement.url)):
            if path.exists() or not (installed or re.search("conda|croot|/work$", str(path))):
                self.add_path(path.resolve(), extras, name, installed)
                return
            requirement.url = None  # conda's packages name the place where they were built.
        if requirement.url:
            requirement = Requirement(f"{name}[{','.join(sorted(extras))}] @ {requirement.url}")
        if is_declared or requirement.url:
            self._requirements.append(requirement)
        if installed and requirement.specifier.contains(installed.version, prereleases=True):
            self._versions[name] = installed.version.partition("+")[0]
            if self._is_new(name, extras):
                for needed in _needs(installed, extras):
                    self.require(needed, is_declared=False)

    def add_path(
        self, path: pathlib.Path, extras: set[str], source: object, installed: Any = None
    ) -> None:
        if path.is_relative_to(self._project.root) and path.is_dir():
            self.add_folder(path, extras, installed, is_package=True)
        elif (name := self._name_of(path)) in self._project.files:
            self._wheels[name] = self._project.files[name][0]
        else:
            raise SetupError(
                f"{source} needs {path}, which is not among the files of the project in "
                f"{self._project.root}, so the server cannot have it. Move it there, as a "
                "submodule for one, or name a release of it, as in `--with NAME==1.2`."
            )

    def add_folder(
        self, path: pathlib.Path, extras: set[str], installed: Any = None, is_package: bool = False
    ) -> None:
        """Its code is imported from where it is, as after an editable install."""
        table, needed = declarations.pyproject(path, extras)
        name = canonicalize_name(installed.name if installed else table.get("name", ""))
        if _PROVIDED.fullmatch(name):
            return
        if installed:
            points = installed.read_text("entry_points.txt") or ""
            self._own[name] = {"version": installed.version, "entry_points": points}
            needed = needed or list(_needs(installed, extras))
            self._folders += _homes_of(installed)
        elif name and (is_package or table["is_package"]):
            scripts = [f"{key} = {value}\n" for key, value in table.get("scripts", {}).items()]
            points = "".join(["[console_scripts]\n", *scripts])
            self._own.setdefault(
                name, {"version": table.get("version", "0"), "entry_points": points}
            )
        elif not table:
            needed += self._locked_for(path)
        if installed or is_package or table.get("is_package"):
            self._folders.append(path / "src" if (path / "src").is_dir() else path)
        if self._is_new(path, extras, len(needed)):
            for requirement in needed:
                if canonicalize_name(requirement.name) == name:  # It names its own extras.
                    self.add_folder(path, requirement.extras, installed)
                else:
                    self.require(requirement)

    def result(self) -> dict[str, Any]:
        wanted = [r for r in self._requirements if canonicalize_name(r.name) not in self._own]
        locked = {n: p["version"] for n, p in self._locked.items() if "registry" in p["source"]}
        versions = locked | self._versions
        for requirement in (*wanted, *self.constraints):
            version = versions.get(name := canonicalize_name(requirement.name), "0")
            if requirement.url or not requirement.specifier.contains(version, prereleases=True):
                versions.pop(name, None)
        on_path = [pathlib.Path(entry).resolve() for entry in sys.path[1:]]
        first = [pathlib.Path(entry).resolve() for entry in config.python_path()]
        limits = [r for r in self.constraints if not _PROVIDED.fullmatch(canonicalize_name(r.name))]
        return {
            "requirements": sorted(set(map(str, wanted))),
            "versions": {n: v for n, v in sorted(versions.items()) if not _PROVIDED.fullmatch(n)},
            "constraints": sorted(f"{r.name}{r.specifier}" for r in limits if not r.marker),
            "wheels": self._wheels,
            "own": self._own,
            "import_folders": self._names_of([*on_path, *self._folders]),
            "python_path": self._names_of(first),
        }

    def _source(self, requirement: Requirement, installed: Any) -> str | None:
        """Its URL, if this machine's copy or the lock's comes from no index."""
        if installed:
            origin = _origin(installed)
            path = declarations.path_in(url := origin.get("url", ""))
            is_ours = path and path.resolve().is_relative_to(self._project.root)
            if not (is_ours or requirement.specifier.contains(installed.version, prereleases=True)):
                return None
            if git := origin.get("vcs_info"):
                inside = f"#subdirectory={part}" if (part := origin.get("subdirectory")) else ""
                return f"{git['vcs']}+{url}@{git['commit_id']}{inside}"
            is_editable = origin.get("dir_info", {}).get("editable")
            return url if url and (is_ours or is_editable or not path) else None
        source = self._locked.get(canonicalize_name(requirement.name), {}).get("source", {})
        local = source.get("editable") or source.get("directory") or source.get("path")
        if self._lock and local:
            return str((self._lock.parent / local).resolve().as_uri())
        if git := re.fullmatch(r"([^?#]+)(.*)#(\w+)", source.get("git", "")):
            inside = "".join(f"#{part}" for part in re.findall("subdirectory=[^&]+", git[2]))
            return f"git+{git[1]}@{git[3]}{inside}"
        return source.get("url")  # type: ignore[no-any-return]

    def _locked_for(self, path: pathlib.Path) -> list[Requirement]:
        """What the lock gives as the project's dependencies, for one without its pyproject.toml."""
        own = [p for p in self._locked.values() if "." in p["source"].values()]
        if not (self._lock and self._lock.parent == path and own):
            return []
        return [Requirement(needed["name"]) for needed in own[0].get("dependencies", ())]

    def _name_of(self, path: pathlib.Path) -> str:
        root = self._project.root
        return str(path.relative_to(root)) if path.is_relative_to(root) else ""

    def _names_of(self, folders: list[pathlib.Path]) -> list[str]:
        return list(filter(self._has_files, dict.fromkeys(map(self._name_of, folders))))

    def _has_files(self, folder: str) -> bool:
        return folder == "." or any(name.startswith(f"{folder}/") for name in self._project.files)

    def _is_new(self, what: object, extras: set[str], *more: object) -> bool:
        is_new = (key := (what, frozenset(extras), *more)) not in self._seen
        self._seen.add(key)
        return is_new


def _installed(name: str) -> Any:
    return next(iter(importlib_metadata.distributions(name=name)), None)


def _origin(distribution: Any) -> Any:
    """Where it was installed from, if that was no index."""
    return json.loads(distribution.read_text("direct_url.json") or "{}")


def _installed_from(root: pathlib.Path) -> Iterable[tuple[pathlib.Path, Any]]:
    for distribution in importlib_metadata.distributions():
        path = declarations.path_in(_origin(distribution).get("url", ""))
        if path and path.is_dir() and path.resolve().is_relative_to(root):
            yield path.resolve(), distribution


def _homes_of(distribution: Any) -> Iterable[pathlib.Path]:
    """setuptools may map an editable package to any folder, with nothing on `sys.path`."""
    for module in (distribution.read_text("top_level.txt") or "").split():
        if module.isidentifier() and (spec := importlib.util.find_spec(module)) and spec.origin:
            file = pathlib.Path(spec.origin).resolve()
            yield file.parents[file.name == "__init__.py"]


def _needs(distribution: Any, extras: set[str]) -> Iterable[Requirement]:
    for line in distribution.requires or ():
        if extras or "extra" not in line.partition(";")[2]:  # Parsing them all would take a while.
            marker = (needed := declarations.parse(line, distribution.name)).marker
            if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                needed.marker = None
                yield needed
