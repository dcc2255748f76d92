"""Calls a colocated function, and tells the server the program's state as of each call.

A call carries only arrays. So the state (JAX's settings, modules' digests, the import path) goes as
JSON in the function's name, and the function is compiled again whenever that state changes.
"""

import atexit
import collections
import contextlib
import functools
import itertools
import json
import os
import signal
import sys
import threading
import types
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import jax

from pathways_plugin.client import servers, state_losses
from pathways_plugin.client.patches import wait_ignoring_errors
from pathways_plugin.common import config, versions
from pathways_plugin.common.logs import logger
from pathways_plugin.compat import colocated_settings, default_layouts, sources
from pathways_plugin.protocol import extensions

_RECENT_STATES = 4  # Cached for each function, beside its first. A miss costs a round trip.
_MAX_UNFINISHED_CALLS = 16  # A thread's limit, kept low as Ctrl-C has to wait for those calls.

_embedded = weakref.WeakSet[servers.ConnectedServer]()
_numbers = itertools.count(1)
# The tokens of the last calls, for each process, thread and server.
_last_calls = collections.defaultdict[tuple[int, int, int], collections.deque[Any]](
    collections.deque
)


class ColocatedExecutable:
    """Replaces jaxlib's. `compile_with` compiles the function with a suffix to its name."""

    def __init__(self, client: Any, compile_with: Callable[[str], Any]) -> None:
        server = servers.of(client)
        assert server
        self._client, self._server, self._compile_with = client, server, compile_with
        self._key = uuid.uuid4().hex
        self._recent = collections.deque[tuple[dict[str, Any], Any]](maxlen=_RECENT_STATES)
        state = self._state(is_new=True)
        # Never evicted: the server drops the function and its globals with its last executable.
        self._first = state, self._compile(state)
        self._read_answer(self._first[1].cost_analysis()[extensions.PYTHON_ANSWER])

    def execute_sharded(self, arguments: Any, with_tokens: bool) -> Any:
        seen = set(state_losses.seen)
        results = self._for_this_state().execute_sharded(arguments, with_tokens=True)
        _wait_at_exit()
        caller = os.getpid(), threading.get_ident(), self._server.session_id
        (tokens := _last_calls[caller]).append(results.consume_token())
        if len(tokens) > _MAX_UNFINISHED_CALLS:
            try:
                tokens.popleft().block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                # Other failures are left for whoever reads the results. This one counts as seen.
                if state_losses.note(str(error)) and state_losses.seen != seen:
                    raise
        consume = default_layouts.fetched_for_results(results.consume_with_handlers)
        return types.SimpleNamespace(consume_with_handlers=consume)

    def _for_this_state(self) -> Any:
        state = self._state()
        for known, executable in (*self._recent, self._first):
            if known == state:
                return executable
        self._recent.appendleft((state, executable := self._compile(state)))
        return executable

    def _compile(self, state: dict[str, Any]) -> Any:
        fields = {"python": versions.PYTHON, "key": self._key, **state}
        return self._compile_with(extensions.PYTHON_SETTINGS_MARK + json.dumps(fields))

    def _state(self, is_new: bool = False) -> dict[str, Any]:
        everywhere, in_this_thread = colocated_settings.capture()
        state: dict[str, Any] = {
            "config": everywhere,
            "thread_config": in_this_thread,
            "placement": colocated_settings.capture_placement(self._client),
            "modules": _modules(sources.version()),
            "seen_losses": sorted(state_losses.seen),
        }
        with contextlib.suppress(FileNotFoundError):  # The working folder was deleted.
            folder = os.getcwd()
            state["path"] = _absolute(folder, *(e for e in sys.path if isinstance(e, str)))
            if self._server in _embedded:
                state["folder"] = folder
            elif config.is_in_a_run():
                state["on_server"] = {"path": state["path"], "folder": folder}
            elif self._server.endpoint.is_over_ssh:
                from pathways_plugin.colocated import project

                state["on_server"] = {"path": project.path_on(self._server, state["path"], is_new)}
        if self._server in _embedded:  # These may hold secrets, so no other server gets them.
            state["environment"] = dict(os.environ)
            state["arguments"] = list(map(str, sys.argv))
            state["files"] = _own_files(sources.version())
        return state

    def _read_answer(self, text: str) -> None:
        where = f"the server at {self._server.endpoint}"
        answer = json.loads(text)
        if answer["embedded"] and self._server.endpoint.is_on_this_machine:
            _embedded.add(self._server)
        for package in answer["packages"]:
            _warn_once(
                f"colocated functions use the package {package}, of which {where} has another "
                "version than this program. Install the same one on both sides."
            )
        # With the same JAX, an unknown setting only means that the server has yet to import it.
        if answer["settings"] and answer["jax"] != jax.__version__:
            _warn_once(
                f"{where} has jax {answer['jax']}, so colocated functions do not get these "
                f"settings of jax {jax.__version__}: {', '.join(answer['settings'])}."
            )


@functools.lru_cache(1)
def _absolute(folder: str, *entries: str) -> list[str]:
    return [os.path.normpath(os.path.join(folder, entry)) for entry in entries]


@functools.lru_cache(1)
def _modules(version: object) -> dict[str, Any]:
    """The fields of `ClientModules` in colocated/modules.py. `version` is only the cache's key."""
    loaded = {name: source for name, source in sources.loaded().items() if source.is_python}
    return {
        "number": next(_numbers),
        "digests": {name: source.digest for name, source in loaded.items()},
        "own": [name for name, source in loaded.items() if not source.is_installed],
    }


@functools.lru_cache(1)
def _own_files(version: object) -> dict[str, str]:
    loaded = sources.loaded().items()
    return {name: s.path for name, s in loaded if s.is_python and not s.is_installed}


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


@functools.cache
def _wait_at_exit() -> None:
    """Plain JAX finishes each call before it returns, so a program that calls a function only for
    its effects may exit without waiting."""

    @atexit.register
    def wait() -> None:
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            return
        tokens = [last[-1] for (pid, *_), last in _last_calls.copy().items() if pid == os.getpid()]
        # Python's handler for Ctrl-C cannot interrupt jaxlib's wait, but the default action can.
        handler = signal.getsignal(signal.SIGINT)
        if handler is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        for token in tokens:
            wait_ignoring_errors(token)
        if handler is signal.default_int_handler:
            signal.signal(signal.SIGINT, handler)
