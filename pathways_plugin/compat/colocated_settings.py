"""A client's JAX settings, in force only for its colocated functions and the threads they start."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from jax._src import config

# What a session's functions have passed to `jax.config.update`: for each name, the client's value
# at that time and the new one. It holds until the client's changes.
Updates = dict[str, tuple[Any, Any]]


@dataclasses.dataclass(frozen=True)
class Settings:
    """An enum's member is given by its name."""

    everywhere: Mapping[str, Any]
    in_this_thread: Mapping[str, Any]  # Set by context managers.

    def unknown(self) -> list[str]:
        return sorted(self.everywhere.keys() - config.config._value_holders.keys())


class _Scope:
    def __init__(self, settings: Settings, updates: Updates, undo: contextlib.ExitStack) -> None:
        self.settings, self.updates, self._undo = settings, updates, undo
        self.flags: dict[str, Any] = {}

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
def applied(settings: Settings, updates: Updates) -> Iterator[None]:
    _install()
    with contextlib.ExitStack() as undo:
        scope = _Scope(settings, updates, undo)
        undo.callback(_scope.reset, _scope.set(scope))
        for name, holder in config.config._value_holders.copy().items():
            scope.take_from_client(name, holder)
        yield


@functools.cache
def _install() -> None:
    _give_flags_a_value_in_each_scope()
    _keep_updates_in_their_session(config.State)
    _keep_updates_in_their_session(config.Flag)
    _cover_settings_defined_later()
    _pass_on_to_new_threads()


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
    """A function that turned `jax_enable_x64` off for the server would narrow everyone's arrays."""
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
    """Some are defined only when a part of JAX is imported, which a function may be first to do."""
    add_option = config.Config.add_option

    def add(self: Any, name: str, holder: Any, *args: Any, **kwargs: Any) -> None:
        add_option(self, name, holder, *args, **kwargs)
        if scope := _scope.get():
            scope.take_from_client(name, holder)

    config.Config.add_option = add


def _pass_on_to_new_threads() -> None:
    """As on plain JAX, a new thread has the program's settings without its context managers."""
    start = threading.Thread.start

    def start_in_scope(thread: Any) -> None:
        if scope := _scope.get():
            settings, updates = Settings(scope.settings.everywhere, {}), scope.updates
            run = applied(settings, updates)(thread.run)
            thread.run = functools.partial(contextvars.copy_context().run, run)
        start(thread)

    threading.Thread.start = start_in_scope  # type: ignore[method-assign, assignment]
