"""Finds or makes a project's environment, and then becomes its command.

The environment is a virtual one whose path ends with the server's, so that JAX and this package
are the server's own. A line of JSON on standard input says what to do.
"""

import hashlib
import json
import os
import pathlib
import re
import shlex
import shutil
import signal
import sys
import tempfile
import time
from typing import Any, NoReturn

from pathways_plugin.common import config
from pathways_plugin.link.install.host import cache, console, ready

_KEPT = 8  # The old environments kept beside a new one.
_FROM_THE_SERVER = "jax", "jaxlib", "libtpu", "pathways-plugin"
_PER_RUN = "import_folders", "python_path"
_CANNOT_START = 125  # As `env` and `docker run` exit when the failure is their own.
_SITE = f"lib/python3.{sys.version_info.minor}/site-packages"
_NO_PIP = "pathways: runs share this environment. Declare packages in the project, or use --with."
_ADVICE = (
    "uv says above which package it cannot install. Name another release with `--with "
    "NAME==VERSION`, take it out of what the project declares, or add an index that has it to "
    f"pip's configuration on {console.HOST}."
)


def _find_or_make(packages: dict[str, Any], tree: str) -> pathlib.Path:
    folder = config.cache_folder() / "project-environments"
    wanted = {key: value for key, value in packages.items() if key not in _PER_RUN}
    # Without the server's own times, an upgrade in place could take away a package that it had.
    base = [
        (entry, os.stat(entry).st_mtime_ns) for entry in _servers_path() if "-packages" in entry
    ]
    identity = json.dumps([wanted, base, sys.executable, os.uname().machine], sort_keys=True)
    name = f"packages-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    if found := cache.find(name, str(folder)):
        return found
    with cache.locked(str(folder)) as has_locks:
        if found := cache.find(name, str(folder)):
            return found
        if cache.clear_old(has_locks, str(folder), _KEPT):
            shutil.rmtree(folder / "downloads", ignore_errors=True)  # Which bounds its size.
        with cache.making(name, str(folder)) as environment:
            _make_empty(environment)
            _install(environment, packages, tree, has_locks)
        ready.use(str(environment))
    return environment


def _servers_path() -> list[str]:
    return list(filter(os.path.isdir, sys.path))


def _make_empty(environment: pathlib.Path) -> None:
    import venv

    venv.create(environment, symlinks=True)
    own = f"filter(None, os.environ.get({config.RUN_PATH!a}, '').split(os.pathsep))"
    line = f"import os, site; list(map(site.addsitedir, [*{own}, *{_servers_path()!a}]))\n"
    (environment / _SITE / "~server.pth").write_text(line)  # Its name sorts last.
    _write_script(environment / "bin/pathways", "-m", "pathways_plugin")
    for name in ("pip", "pip3"):  # Or the host's would install into another Python.
        _write_script(environment / "bin" / name, "-c", f"exit({_NO_PIP!a})")


def _install(
    environment: pathlib.Path, packages: dict[str, Any], tree: str, has_locks: bool
) -> None:
    import importlib_metadata

    for name, own in packages["own"].items():
        (info := environment / _SITE / f"{name.replace('-', '_')}-0.dist-info").mkdir()
        text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {own['version']}\n"
        (info / "METADATA").write_text(text)
        (info / "entry_points.txt").write_text(own["entry_points"])
        for point in importlib_metadata.PathDistribution(info).entry_points:
            if point.group == "console_scripts" and re.fullmatch(r"\w[\w.-]*", point.name):
                code = f"import sys, {point.module} as m; sys.argv[0] = {point.name!a}; "
                _write_script(
                    environment / "bin" / point.name, "-c", f"{code}sys.exit(m.{point.attr}())"
                )
    if packages["wheels"] or not _server_has(packages):
        start = time.monotonic()
        console.say(f"installing the project's packages on {console.HOST}, in {environment}")
        with tempfile.TemporaryDirectory(dir=environment if has_locks else None) as scratch:
            downloads = environment.parent / "downloads" if has_locks else pathlib.Path(scratch)
            _run_uv(environment, packages, tree, pathlib.Path(scratch), downloads)
        console.say(f"installed in {time.monotonic() - start:.0f} s; later runs will reuse them")


def _server_has(packages: dict[str, Any]) -> bool:
    import importlib_metadata
    from packaging.requirements import Requirement

    def has(requirement: Requirement, if_absent: bool) -> bool:
        found = next(iter(importlib_metadata.distributions(name=requirement.name)), None)
        return requirement.specifier.contains(found.version, True) if found else if_absent

    wanted = [
        r for r in map(Requirement, packages["requirements"]) if not r.marker or r.marker.evaluate()
    ]
    return not wanted or (
        all(has(r, False) and not (r.url or r.extras) for r in wanted)
        and all(has(Requirement(f"{n}=={v}"), False) for n, v in packages["versions"].items())
        and all(has(Requirement(line), True) for line in packages["constraints"])
    )


def _run_uv(
    environment: pathlib.Path,
    packages: dict[str, Any],
    tree: str,
    scratch: pathlib.Path,
    downloads: pathlib.Path,
) -> None:
    import importlib_metadata

    from pathways_plugin.link.install import package
    from pathways_plugin.link.install.host import build

    # The program still has to be able to import JAX and the plugin.
    lines = [line for n in ("jax", package.NAME) for line in importlib_metadata.requires(n) or ()]
    ours = [re.sub(r"\[.*\]", "", line) for line in lines if ";" not in line]
    pins = [f"{name}=={version}" for name, version in packages["versions"].items()]
    wheels = [pathlib.Path(tree, name).as_uri() for name in packages["wheels"]]
    files = {  # Not on the command line, as a URL may have a password.
        "requirements": [*packages["requirements"], *wheels],
        "constraints": [*pins, *packages["constraints"], *ours],
        "excludes": [*_FROM_THE_SERVER, *packages["own"]],
    }
    for kind, content in files.items():
        (scratch / f"{kind}.txt").write_text("\n".join(content), "utf-8")
    downloads.mkdir(exist_ok=True)
    home = downloads if downloads != scratch else environment  # /tmp may allow no programs.
    os.environ["PATH"] = f"{home}:{os.path.dirname(sys.executable)}:{os.environ.get('PATH', '')}"
    uv, variables, flags = build.prepare_uv(package.UV, home / "uv", scratch)
    variables["UV_CACHE_DIR"] = str(downloads / "cache")
    command = [uv, "pip", "install", "-p", f"{environment}/bin/python", *flags]
    build.run("uv", [*command, *(f"--{kind}={kind}.txt" for kind in files)], variables, _ADVICE)
    (environment / "uv").unlink(missing_ok=True)


def _write_script(path: pathlib.Path, *arguments: str) -> None:
    python = path.with_name("python")
    path.write_text(f'#!/bin/sh\nexec {shlex.join([str(python), "-P", *arguments])} "$@"\n')
    path.chmod(0o755)


def _become(command: list[str], variables: dict[str, str], environment: pathlib.Path) -> NoReturn:
    path = f"{environment}/bin:{variables.get('PATH', os.defpath)}"
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would too.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(
            command[0], command, {**variables, "PATH": path, "VIRTUAL_ENV": str(environment)}
        )
    except OSError as error:
        advice = "Begin with `python` for the project's Python, or `sh -c` for a shell. For a "
        advice += "package's command, name the package with --with."
        console.say(f"cannot run {command[0]!r} on {console.HOST}: {error.strerror}. {advice}")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def _main() -> None:
    plan, inherited = json.loads(sys.stdin.buffer.readline()), dict(os.environ)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        environment = _find_or_make(plan["packages"], plan["tree"])
    except (console.Refusal, OSError) as error:
        console.say(f"the project's environment cannot be made on {console.HOST}. {error}")
        sys.exit(_CANNOT_START)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    if "command" in plan:
        _become(plan["command"], inherited | plan["variables"], environment)
    # For colocated Python: keeps the environment from being removed, for as long as it is wanted.
    print(json.dumps(str(environment / _SITE)), flush=True)
    sys.stdin.buffer.read()


if __name__ == "__main__":
    _main()
