"""A client's Python function, as a task that runs beside the devices."""

import contextlib
import dataclasses
import functools
import io
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pathways_plugin.client.patches import installing, table
from pathways_plugin.colocated.modules import ClientModules, Modules
from pathways_plugin.colocated.process_state import ProcessState, adopt
from pathways_plugin.common.errors import Code, StatusError, not_as_slice_loss
from pathways_plugin.common.specs import ArraySpec
from pathways_plugin.common.user_folders import UserFolder
from pathways_plugin.compat import colocated_settings, imports
from pathways_plugin.compat.colocated_settings import JaxSettings
from pathways_plugin.runtime.tasks import TaskContext

# Called before a session's first call, with its source's `seen_losses`, and with the number of each
# object that is about to be constructed. It may raise.
BeforeMaking = Callable[[int | None, Sequence[str] | None], object]

_MISSING_MODULE = (
    "An ssh:// host gets the project's files that git does not ignore, and the packages in its "
    "requirements.txt or pyproject.toml. Add it there, and define the function again. On another "
    "server, it has to be installed."
)


@dataclasses.dataclass(frozen=True)
class FunctionSource:
    """A function, and the client's state at the calls that it is for."""

    name: str
    key: str  # Sources with one key are one function, which is unpickled once.
    pickled: bytes
    devices: tuple[int, ...]
    outputs: Sequence[ArraySpec]
    settings: JaxSettings
    placement: Mapping[str, Any]  # The default device and the current mesh.
    modules: ClientModules
    process_state: ProcessState | None  # Only where the server has the program's files.
    seen_losses: Sequence[str] | None = None  # See cluster/head/python_state.py.
    user: UserFolder | None = None  # For `pathways://` paths, unless others share the process.


@dataclasses.dataclass(frozen=True)
class Differences:
    """Mismatches with the client that deserve a warning there, but no error."""

    packages: Sequence[str] = ()  # Installed on both sides, in different versions.
    settings: Sequence[str] = ()


class _Unpickled:
    """A function, unpickled on first use and shared by all the sources with its key."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.call: Any = None


class Functions:
    """One session's colocated functions."""

    def __init__(self, devices: Sequence[Any], before_making: BeforeMaking) -> None:
        from pathways_plugin.compat import colocated

        colocated.number_devices(devices)
        installing.install(table.FOR_COLOCATED_SERVERS, required=True)
        self.unpickle = functools.partial(
            colocated.LoadedFunction,
            stores=colocated.Stores(lambda uid: before_making(uid, None)),
            devices=devices,
        )
        self.before_making, self.has_run = before_making, False
        self.modules, self.updates = Modules(), colocated_settings.Updates()
        self._by_key = weakref.WeakValueDictionary[str, _Unpickled]()
        self._lock = threading.Lock()
        if isinstance(sys.stdout, io.TextIOWrapper):  # Servers are killed, and never flush it.
            sys.stdout.reconfigure(line_buffering=True)

    def load(self, source: FunctionSource) -> "Function":
        with self._lock:
            unpickled = self._by_key.setdefault(source.key, _Unpickled())
        if source.user:
            _know_paths_of(source.user)
        function = Function(self, source, unpickled)
        # With a process state, loading waits for the call: earlier calls may need the old state.
        if not source.process_state:
            function.load()
        return function


class Function:
    """The task for one source: it calls the function in that state of the client."""

    def __init__(self, session: Functions, source: FunctionSource, unpickled: _Unpickled) -> None:
        self._session, self._source, self._unpickled = session, source, unpickled

    @property
    def differences(self) -> Differences:
        packages = sorted(self._session.modules.other_versions)
        return Differences(packages, self._source.settings.unknown())

    def load(self) -> Any:
        source, unpickled = self._source, self._unpickled
        with unpickled.lock:
            if unpickled.call is None:
                failure = (
                    f"The server cannot load the colocated function {source.name}. What it imports "
                    "has to be installed for the server too, in the same version."
                )
                with _reported(Code.FAILED_PRECONDITION, failure), self._as_in_the_client():
                    call = self._session.unpickle(source.pickled)
                unpickled.call = call
        return unpickled.call

    def __call__(self, context: TaskContext, values: list[Any]) -> list[Any]:
        self._session.modules.session_ended = context.session_ended
        source, call = self._source, self.load()
        for value in values:  # Outside `_reported`, so that a lost input keeps its DATA_LOSS.
            value.block_until_ready()
        if not self._session.has_run:
            self._session.before_making(None, source.seen_losses)
            self._session.has_run = True
        arguments = [context.shards.split(value) for value in values]
        with _reported(Code.UNKNOWN, f"The colocated function {source.name} failed on the server."):
            results = call(arguments, source.placement, self._as_in_the_client())
        return [context.shards.join(*pair) for pair in zip(source.outputs, results, strict=True)]

    @contextlib.contextmanager
    def _as_in_the_client(self) -> Iterator[None]:
        source, session = self._source, self._session
        if source.process_state:
            adopt(source.process_state)
        try:
            with (
                colocated_settings.applied(source.settings, session.updates),
                session.modules.checked(source.modules),
            ):
                yield
        finally:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):  # Nobody reads it any more.
                    stream.flush()


@functools.cache
def _know_paths_of(user: UserFolder) -> None:
    def register() -> None:
        from pathways_plugin.files import path_classes

        path_classes.register_as_local(user)

    imports.when_imported("etils.epath", register)


@contextlib.contextmanager
def _reported(code: Code, failure: str) -> Iterator[None]:
    """Turns whatever the client's code raises into an error for the client."""
    try:
        yield
    except BaseException as error:  # Even SystemExit has to be answered.
        if not isinstance(error, StatusError):
            details = traceback.format_exc() + _MISSING_MODULE * isinstance(
                error, ModuleNotFoundError
            )
        elif error.code == Code.DATA_LOSS:  # Ours: a colocated object was lost with its worker.
            raise StatusError(error.code, error.message) from None
        else:
            details = error.message
        raise StatusError(code, not_as_slice_loss(f"{failure} {details}")) from None
