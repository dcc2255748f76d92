"""Carries a client's JAX settings to its colocated functions.

The client calls `capture`. On the server, `applied` puts them in force for one call and the threads
that it starts, and not for the server's own work.
"""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from jax._src import config, mesh

from pathways_plugin.common import threads

# These describe a process's own backend, files and peers, so the server keeps its own.
_KEPT_BY_THE_SERVER = re.compile(
    "jax_(platforms|platform_name|xla_backend|backend_target|pjrt_client_create_options"
    "|num_cpu_devices|.*_visible_devices|mock_.*|mtls_.*|default_device|compilation_cache_dir"
    "|share_binary_between_hosts|thread_guard)"
)
_PLAIN_TYPES = {bool, int, float, str, type(None)}

# What a session's functions have passed to `jax.config.update`: for each name, the client's value
# at that time, and the new one. An update holds until the client's value changes.
Updates = dict[str, tuple[Any, Any]]


@dataclasses.dataclass(frozen=True)
class JaxSettings:
    """An enum's member is given by its name."""

    everywhere: Mapping[str, Any]
    in_this_thread: Mapping[str, Any]  # Set by context managers.

    def unknown(self) -> list[str]:
        return sorted(self.everywhere.keys() - config.config._value_holders.keys())


def capture() -> tuple[dict[str, Any], dict[str, Any]]:
    """All of JAX's settings, and then those that context managers have changed in this thread."""
    everywhere, in_this_thread = {}, {}
    for name, holder, has_context in _holders(len(config.config._value_holders)):
        value = holder.value
        shared = holder.get_global() if has_context else value
        everywhere[name] = shared if type(shared) in _PLAIN_TYPES else _plain(shared)
        if value is not shared:
            in_this_thread[name] = _plain(value)
    return everywhere, in_this_thread


@functools.lru_cache(1)
def _holders(count: int) -> list[tuple[str, Any, bool]]:
    """`count` is only the cache's key. It grows as parts of JAX are imported and define more."""
    return [
        (name, holder, isinstance(holder, config.State))
        for name, holder in config.config._value_holders.copy().items()
        if isinstance(holder.value, (*_PLAIN_TYPES, enum.Enum))
        and not _KEPT_BY_THE_SERVER.fullmatch(name)
    ]


def _plain(value: Any) -> Any:
    return value.name if isinstance(value, enum.Enum) else value


def capture_placement(client: Any) -> dict[str, Any]:
    """The default device and the current meshes, if they are that client's."""
    found: dict[str, Any] = {}
    if getattr(default := config.default_device.value, "client", None) is client:
        found["default_device"] = [default.id]
    legacy = mesh.thread_resources.env.physical_mesh
    for kind, current in {"mesh": mesh.get_concrete_mesh(), "legacy_mesh": legacy}.items():
        if (
            not current.empty
            and current.devices.flat[0].client is client
            and all(isinstance(name, str) for name in current.axis_names)
        ):
            found[kind] = {
                "devices": current.device_ids.ravel().tolist(),
                "shape": current.devices.shape,
                "names": current.axis_names,
                "types": [axis.name for axis in current.axis_types],
            }
    return found


class _Scope:
    """The settings of one call, or of a thread that it started."""

    def __init__(self, settings: JaxSettings, updates: Updates, undo: contextlib.ExitStack) -> None:
        self.settings, self.updates, self._undo = settings, updates, undo
        self.flags: dict[str, Any] = {}

    def enter(self) -> None:
        self._undo.callback(_scope.reset, _scope.set(self))
        for name, holder in config.config._value_holders.copy().items():
            self.take_from_client(name, holder)

    def take_from_client(self, name: str, holder: Any) -> None:
        everywhere, in_this_thread = self.settings.everywhere, self.settings.in_this_thread
        update = self.updates.get(name)
        if name not in in_this_thread and update and update[0] == everywhere.get(name):
            self.set(name, holder, update[1])
        elif name in everywhere:
            value = in_this_thread.get(name, everywhere[name])
            if value != (ours := holder.value):
                is_member = isinstance(ours, enum.Enum) and isinstance(value, str)
                self.set(name, holder, type(ours)[value] if is_member else value)

    def set(self, name: str, holder: Any, value: Any) -> None:
        if isinstance(holder, config.State):
            self._undo.enter_context(holder(value))
        else:
            self.flags[name] = value


_scope = contextvars.ContextVar[_Scope | None]("settings", default=None)


@contextlib.contextmanager
def applied(settings: JaxSettings, updates: Updates) -> Iterator[None]:
    # A new thread cannot tell which thread started it, so it follows the call that began last.
    threading.setprofile(functools.partial(_start_with_settings, settings, updates))
    with contextlib.ExitStack() as undo:
        _Scope(settings, updates, undo).enter()
        yield


def install_scopes() -> None:
    _give_flags_a_value_in_each_scope()
    _keep_updates_in_their_session(config.State)
    _keep_updates_in_their_session(config.Flag)
    _cover_settings_defined_later()


def _give_flags_a_value_in_each_scope() -> None:
    """Unlike JAX's other settings, a flag has no context manager."""
    slot = config.Flag.value

    def value(flag: Any) -> Any:
        scope = _scope.get()
        return (
            scope.flags[flag._name] if scope and flag._name in scope.flags else slot.__get__(flag)
        )

    config.Flag.value = property(value, slot.__set__)


def _keep_updates_in_their_session(kind: Any) -> None:
    """Or a function that turned `jax_enable_x64` off would narrow other sessions' arrays."""
    set_everywhere = kind._set

    def update(holder: Any, value: Any) -> None:
        name = holder._name
        if (scope := _scope.get()) and name in config.config._value_holders:
            scope.set(name, holder, value)
            scope.updates[name] = scope.settings.everywhere.get(name), value
        else:
            set_everywhere(holder, value)

    kind._set = update


def _cover_settings_defined_later() -> None:
    """JAX defines some settings only as a submodule is imported, which may be during a call."""
    add_option = config.Config.add_option

    def add(self: Any, name: str, holder: Any, *args: Any, **kwargs: Any) -> None:
        add_option(self, name, holder, *args, **kwargs)
        if scope := _scope.get():
            scope.take_from_client(name, holder)

    config.Config.add_option = add


def _start_with_settings(settings: JaxSettings, updates: Updates, *event: object) -> None:
    """A profile function, which Python calls first thing in each new thread. As on plain JAX, the
    thread has the program's settings without its context managers. They go when it ends."""
    sys.setprofile(None)
    if not threads.is_ours():
        _Scope(JaxSettings(settings.everywhere, {}), updates, contextlib.ExitStack()).enter()
