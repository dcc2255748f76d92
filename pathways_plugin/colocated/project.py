"""Gives colocated functions on another machine the program's own modules and its packages."""

import os
import pathlib
import sys
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from pathways_plugin.client import servers
from pathways_plugin.common import config
from pathways_plugin.common.errors import SetupError, StatusError
from pathways_plugin.common.logs import logger
from pathways_plugin.compat import sources
from pathways_plugin.protocol import extensions
from pathways_plugin.rpc import client as rpc
from pathways_plugin.rpc import exchange
from pathways_plugin.runs import manifest, packages, project, transfer

_copies = weakref.WeakKeyDictionary[servers.ConnectedServer, "_Copy"]()
_lock = threading.Lock()


def path_on(server: servers.ConnectedServer, own_path: list[str], is_new: bool) -> list[str]:
    """The server's folders for those in `own_path`. It first sends any edits, for a function that
    `is_new` or after a module of the program's own has been imported."""
    with _lock:
        if server not in _copies:
            _copies[server] = _Copy(server)
        return _copies[server].path_for(own_path, is_new)


def _is_a_command(script: str) -> bool:
    return os.path.basename(os.path.dirname(script)) == "bin" and not script.endswith(".py")


class _Copy:
    def __init__(self, server: servers.ConnectedServer) -> None:
        script = getattr(sys.modules["__main__"], "__file__", None)
        self._folder = pathlib.Path.cwd()
        # pytest, a kernel and the like are in the environment, and not in the project.
        if script and not (sources.is_installed(script) or _is_a_command(script)):
            self._folder = pathlib.Path(script).resolve().parent
        self._root, self._name = project.find_root(self._folder), str(server.endpoint)
        stream = rpc.Stream(server.endpoint, extensions.RUNS_METHOD, {})
        server.on_close.callback(stream.close)
        self._call = exchange.Exchange(stream)
        self._call.send(action="imports", protocol=extensions.PROTOCOL)
        self._version: object = None
        self._modules: Mapping[str, sources.ModuleFile] = {}  # The program's own, by file.
        self._sent: object = None
        self._imported: dict[sources.ModuleFile, bytes] = {}
        self._tree, self._more = "", list[str]()
        self._own_path, self._names = list[str](), list[str]()  # And its folders in the project.
        self._said = set[str]()

    def path_for(self, own_path: list[str], is_new: bool) -> list[str]:
        if self._version != (version := sources.version()) or is_new:
            loaded = [s for s in sources.loaded().values() if s.is_python and not s.is_installed]
            modules = {name: s for s in loaded if (name := self._name_of(s.path)) is not None}
            if modules != self._modules or is_new:
                self._send(modules)
            self._version, self._modules = version, modules
        if own_path != self._own_path:  # Every call comes here, and resolving reads the disk.
            self._own_path = own_path
            self._names = [name for name in map(self._name_of, own_path) if name is not None]
        inside = [os.path.normpath(os.path.join(self._tree, name)) for name in self._names]
        return [*inside, *self._more] if self._tree else []

    def _send(self, modules: Mapping[str, sources.ModuleFile]) -> None:
        """A function may need none of this, so what cannot be sent is only a warning."""
        try:
            found = project.read(self._root)
        except SetupError as error:
            self._warn(f"get only the modules that this program has imported. {error}")
            found = project.read_files(self._root, filter(self._exists, modules))
        self._undo_later_edits(found, modules)
        wanted = packages.NONE
        try:
            if config.ssh_install():
                wanted = packages.describe(found, self._folder)
        except SetupError as error:
            self._warn(f"get none of the project's packages. {error}")
        if self._sent == (found.files, wanted):
            return
        try:
            answer = self._exchange(found, wanted)
        except (StatusError, exchange.ServersError) as error:
            self._warn(f"get none of the project's files. {error}")
            return
        self._sent, self._tree = (found.files, wanted), answer["tree"]
        self._more = [*(f"{self._tree}/{n}" for n in wanted["import_folders"]), *answer["path"]]

    def _undo_later_edits(
        self, found: project.Project, modules: Mapping[str, sources.ModuleFile]
    ) -> None:
        """A module goes as the program imported it, until the program reloads it."""
        for name, module in modules.items():
            if module in self._imported:
                digest = manifest.digest(data := self._imported[module])
                found.contents[digest] = data
                found.files[name] = digest, False
            elif name in found.files and not module.has_changed():
                self._imported[module] = found.contents[found.files[name][0]]

    def _exchange(self, found: project.Project, wanted: Mapping[str, Any]) -> exchange.Fields:
        self._call.send(packages=wanted)
        transfer.send(self._call, found.files, found.contents)
        while "is_note" in (answer := self._call.receive())[0]:
            logger.warning("%s", answer[1].decode(errors="replace").removeprefix("pathways: "))
        return answer[0]

    def _name_of(self, path: str) -> str | None:
        if not sources.is_installed(path) and (real := pathlib.Path(path).resolve()).is_relative_to(
            self._root
        ):
            return str(real.relative_to(self._root))
        return None

    def _exists(self, name: str) -> bool:
        return (self._root / name).exists()

    def _warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning("colocated functions on %s %s", self._name, text)
