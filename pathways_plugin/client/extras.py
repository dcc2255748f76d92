"""Switches on what our client layer adds to jaxlib's client."""

import functools
import importlib
import json
import threading
from collections.abc import Callable
from typing import Any

import jax

from pathways_plugin.address import Address
from pathways_plugin.client import forks
from pathways_plugin.client.reads import Reads
from pathways_plugin.log import logger
from pathways_plugin.wire import extensions

_servers: dict[int, Address] = {}  # By session, for servers that announce our extensions.
_reads: dict[int, Reads] = {}
_channels: dict[int, Any] = {}
_channels_lock = threading.Lock()


def switch_on(client: Any, server: Address) -> None:
    if getattr(client, extensions.VERSION_ATTRIBUTE, 0) >= extensions.VERSION:
        _servers[_session_of(client)] = server
        _reads[_session_of(client)] = Reads(server, _session_of(client))
        forks.disconnect_children(server)
    install_patches()
    _attempt("platforms by name", lambda: _patch("platforms").add_names(client))


@functools.cache
def install_patches() -> None:
    memory = _question(extensions.MEMORY_STATS_REQUEST, "device")
    liveness = _question(extensions.LIVENESS_REQUEST, "devices")
    patches: dict[str, Callable[[], None]] = {
        "host callbacks": lambda: _patch("callbacks").install(_open_channel),
        "strided and reused numpy inputs": lambda: _patch("numpy_inputs").install(),
        "copies to and from local devices": lambda: _patch(
            "platforms"
        ).allow_copies_between_backends(),
        "fast reads": lambda: _patch("reads").install(lambda c: _reads.get(_session_of(c))),
        "results that match to the last bit": lambda: _patch("exact_programs").install(
            extensions.PROGRAM_OPTION, _has_our_jaxlib
        ),
        "DLPack": lambda: _patch("interchange").install_dlpack(),
        "errors for buffer pointers": lambda: _patch("interchange").install_pointer_errors(),
        "memory_stats": lambda: _patch("introspection").install_memory_stats(memory),
        "is_deleted on aliases": lambda: _patch("introspection").install_is_deleted(liveness),
        "the buffer protocol": lambda: _patch("interchange").install_buffer_protocol(),
        "Lowered.cost_analysis": lambda: _patch("introspection").install_lowered_cost_analysis(),
        "hlo_modules": lambda: _patch("introspection").install_hlo_modules(),
        "a late pathwaysutils.initialize()": lambda: _patch("platforms").allow_registering_again(),
        "a silent exit": lambda: _patch("quiet").install_silent_exit(),
    }
    for feature, install in patches.items():
        _attempt(feature, install)


def _patch(name: str) -> Any:
    """Imported here, so that a name which a new JAX has dropped fails only its own patch."""
    return importlib.import_module(f"pathways_plugin.compat.patches.{name}")


def _attempt(feature: str, install: Callable[[], None]) -> None:
    try:
        install()
    except Exception as error:
        logger.warning(
            "%s will not work with jax %s (%r); everything else will. Upgrade pathways-plugin.",
            *(feature, jax.__version__, error),
        )


def _session_of(client: Any) -> int:
    return getattr(client, extensions.SESSION_ATTRIBUTE, 0)


def _has_our_jaxlib(client: Any) -> bool:
    version = getattr(client, extensions.JAXLIB_ATTRIBUTE, None)
    return _session_of(client) in _servers and version == jax.lib.__version__


def _open_channel(client: Any) -> Any:
    session = _session_of(client)
    if session not in _servers:
        return None
    from pathways_plugin.client.callbacks import CallbackChannel

    with _channels_lock:
        if session not in _channels:
            _channels[session] = CallbackChannel(_servers[session], session)
        return _channels[session]


def _question(key: str, field: str) -> Callable[[Any, Any], str | None]:
    def text(client: Any, value: Any) -> str | None:
        return json.dumps({key: {field: value}}) if _session_of(client) in _servers else None

    return text
