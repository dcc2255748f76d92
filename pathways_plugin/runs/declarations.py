"""Reads the files in which a project declares its packages."""

import dataclasses
import pathlib
import re
import tomllib
import urllib.parse
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from pathways_plugin.common import text_files
from pathways_plugin.common.errors import SetupError
from pathways_plugin.link.install.host.pip_settings import without_logins

_OPTION = re.compile(r"(-[a-z]|--[a-z-]+)[\s=]*(.*)")
_EXTRAS = re.compile(r"(.*?)(?:\[([\w\s,.-]*)\])?")


@dataclasses.dataclass
class Declared:
    requirements: list[Requirement] = dataclasses.field(default_factory=list)
    constraints: list[Requirement] = dataclasses.field(default_factory=list)
    # Folders and wheels on this machine, each with its extras.
    paths: list[tuple[pathlib.Path, set[str]]] = dataclasses.field(default_factory=list)


def parse(text: str, source: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement as error:
        raise SetupError(
            f"{source} has {without_logins(text)!r}, which is no requirement such as `optax` or "
            f"`flax>=0.10`: {str(error).splitlines()[0]}."
        ) from None


def requirements_file(file: pathlib.Path, seen: frozenset[pathlib.Path] = frozenset()) -> Declared:
    """pip's options for an index are left out, as the host's own apply."""
    declared = Declared()
    for line in re.sub(r"\\\n", " ", _read(file)).splitlines():
        line = re.sub(r"(^|\s)#.*|\s--(hash|config-settings)[\s=].*", "", line.strip()).strip()
        option, line = match.groups() if (match := _OPTION.fullmatch(line)) else ("", line)
        if option in ("-r", "--requirement", "-c", "--constraint"):
            if (other := _path(file.parent, line)) not in seen:
                more = requirements_file(other, seen | {other})
                is_required = option in ("-r", "--requirement")
                declared.requirements += more.requirements * is_required
                declared.constraints += more.constraints + more.requirements * (not is_required)
                declared.paths += more.paths
        elif line and option in ("", "-e", "--editable"):
            _add(declared, line, file)
    return declared


def pyproject(folder: pathlib.Path, extras: set[str]) -> tuple[dict[str, Any], list[Requirement]]:
    """Its `project` table with `is_package` added, and its dependencies with those extras."""
    if not (file := folder / "pyproject.toml").exists():
        return {}, []
    whole = _read_toml(file)
    project, poetry = whole.get("project", {}), whole.get("tool", {}).get("poetry", {})
    lines = [*project.get("dependencies", ())]
    for extra in sorted(extras):
        lines += project.get("optional-dependencies", {}).get(extra, ())
    for name, details in poetry.get("dependencies", {}).items():
        details = details if isinstance(details, dict) else {"version": details}
        if name != "python" and not details.get("optional"):
            lines.append(_from_poetry(name, details))
    project = {key: poetry[key] for key in ("name", "version") if key in poetry} | project
    return project and {**project, "is_package": "build-system" in whole}, [
        parse(line, str(file)) for line in lines
    ]


def uv_lock(file: pathlib.Path) -> dict[str, dict[str, Any]]:
    """Its packages by name, but for those that it has in several versions."""
    packages = _read_toml(file).get("package", ())
    names = [canonicalize_name(package["name"]) for package in packages]
    return {n: package for n, package in zip(names, packages, strict=True) if names.count(n) == 1}


def path_in(url: str) -> pathlib.Path | None:
    parts = urllib.parse.urlsplit(url)
    return pathlib.Path(urllib.parse.unquote(parts.path)) if parts.scheme == "file" else None


def _from_poetry(name: str, details: dict[str, Any]) -> str:
    """A range in Poetry's own notation is left out, for the laptop's version or the newest."""
    version = str(details.get("version", ""))
    version = f"=={version}" if re.fullmatch(r"\d[\w.*]*", version) else version
    is_standard = re.fullmatch(r"(\s*([<>]=?|[=!~]=)\s*[\w.*]+\s*,?)+", version)
    platform = f"sys_platform == '{details['platform']}'" if "platform" in details else ""
    extras, marker = ",".join(details.get("extras", ())), details.get("markers", platform)
    return f"{name}[{extras}]{version if is_standard else ''}" + f"; {marker}" * bool(marker)


def _add(declared: Declared, line: str, file: pathlib.Path) -> None:
    place, extras = _EXTRAS.fullmatch(line).groups()  # type: ignore[union-attr]
    if re.match(r"[\w+]+://", line) and not line.startswith("file:"):
        named = re.search(r"[#&]egg=([\w.-]+)", line) or re.search(
            r"/([\w.]+(?:-[a-zA-Z][\w]*)*?)(?:\.git|-\d[^/]*)?(?:@[^/]*)?(?:#.*)?$", line
        )
        declared.requirements.append(parse(f"{named[1]} @ {line}" if named else line, str(file)))
    elif re.match(r"\.|/|file:|[\w -]+[/\\]|[^@]*\.whl$", place):
        path = _path(file.parent, str(path_in(place) or place))
        declared.paths.append((path, set(re.findall(r"[\w.-]+", extras or ""))))
    else:
        declared.requirements.append(parse(line, str(file)))


def _path(folder: pathlib.Path, text: str) -> pathlib.Path:
    return (folder / text.strip("\"'").replace("\\", "/")).resolve()


def _read(file: pathlib.Path) -> str:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {file} on this machine: {error.strerror}.") from None
    return "\n".join(text_files.decode(data).splitlines())


def _read_toml(file: pathlib.Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_read(file))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{file} is not valid TOML: {error}. Correct it.") from None
