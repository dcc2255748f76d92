"""Switches on what our client layer adds to jaxlib's client."""

import importlib
from collections.abc import Callable
from typing import Any

import jax

from pathways_plugin.client import monitor, registration, servers, unused_settings
from pathways_plugin.colocated import client as colocated
from pathways_plugin.common import config
from pathways_plugin.common.address import Endpoint
from pathways_plugin.common.logs import logger
from pathways_plugin.profiling import client as profiling
from pathways_plugin.protocol import extensions, marks

_attempted = set[str]()


def switch_on(client: Any, server: Endpoint, embedded_cache: str | None) -> None:
    """`embedded_cache` is an embedded server's cache folder, which may be empty, or else None."""
    features = config.features()
    ours = servers.add(client, server, embedded_cache)
    close = ours.close if ours else server.close
    _attempt("clear_backends", lambda: _patch("lifetime").when_dropped(client, close))
    if features.cloud_logging:
        importlib.import_module("pathways_plugin.client.cloud_logging").start()
    if ours:
        monitor.start(ours, ours.sockets, is_embedded=embedded_cache is not None)
        if features.persistence:  # If this fails, checkpoints must not quietly take another way.
            importlib.import_module("pathways_plugin.checkpoints.client").switch_on()
        if features.profiler_hook:
            _attempt("profiles of the workers", lambda: profiling.switch_on(ours, _attempt))
    install_patches()
    _attempt("platforms by name", lambda: _patch("platforms").add_names(client))


def install_patches() -> None:
    memory = _question(extensions.MEMORY_STATS_REQUEST)
    liveness = _question(extensions.LIVENESS_REQUEST)
    lanes = _of_server(lambda server: server.lanes)
    # Of two patches on one function, the later runs first.
    patches: dict[str, Callable[[], None]] = {
        "results that match to the last bit": lambda: _patch("exact_programs").install(
            extensions.PROGRAM_OPTION, _of_server(lambda server: server.has_our_jaxlib)
        ),
        "JAX's settings for the compiler": lambda: _patch("compile_options").install(
            _of_server(lambda server: unused_settings.check_at_compile(server.embedded_cache))
        ),
        "a limit on running ahead": lambda: _patch("dispatch").install(
            marks.REQUEST, servers.throttle_of
        ),
        "clear_backends": lambda: _patch("lifetime").install(registration.warn_if_bypassed),
        "host callbacks": lambda: _patch("callbacks").install(_of_server(servers.Server.callbacks)),
        "buffer_callback": lambda: _patch("buffer_callbacks").install(),
        "errors for compiler passes": lambda: _patch("compiler_passes").install(),
        "strided and reused numpy inputs": lambda: _patch("numpy_inputs").install(),
        "copies to and from local devices": lambda: _patch(
            "platforms"
        ).allow_copies_between_backends(),
        "fast reads": lambda: _patch("reads").install(lanes),
        "fast uploads": lambda: _patch("uploads").install(lanes),
        "resharding on the server": lambda: _patch("moves").install(
            extensions.MOVE_REQUEST, servers.of
        ),
        "colocated Python": colocated.switch_on,
        "DLPack": lambda: _patch("interchange").install_dlpack(),
        "errors for buffer pointers": lambda: _patch("interchange").install_pointer_errors(),
        "memory_stats": lambda: _patch("introspection").install_memory_stats(memory),
        "is_deleted on aliases": lambda: _patch("introspection").install_is_deleted(liveness),
        "the buffer protocol": lambda: _patch("interchange").install_buffer_protocol(),
        "Lowered.cost_analysis": lambda: _patch("introspection").install_lowered_cost_analysis(),
        "hlo_modules": lambda: _patch("introspection").install_hlo_modules(),
        "a late pathwaysutils.initialize()": lambda: _patch("platforms").allow_registering_again(),
        "Orbax's safetensors and saves on preemption": lambda: _patch("orbax_features").install(),
        "a silent exit": lambda: _patch("quiet").install_silent_exit(),
    }
    for feature, install in patches.items():
        if feature not in _attempted:  # One at a time, as Ctrl-C may end this loop.
            _attempt(feature, install)
            _attempted.add(feature)


def _patch(name: str) -> Any:
    """Imported here, so that a name which a new JAX has dropped fails only its own patch."""
    return importlib.import_module(f"pathways_plugin.compat.patches.{name}")


def _attempt(feature: str, install: Callable[[], None]) -> None:
    try:
        install()
    except TimeoutError:  # A signal handler's.
        raise
    except Exception as error:
        logger.warning(
            "%s will not work with jax %s (%r); everything else will. Use a tested version.",
            *(feature, jax.__version__, error),
        )


def _of_server(get: Callable[[servers.Server], Any]) -> Callable[[Any], Any]:
    """A function of a client, which gives None unless its server is ours."""
    return lambda client: (server := servers.of(client)) and get(server)


def _question(key: str) -> Callable[[Any, tuple[int, ...]], dict[str, Any] | None]:
    return lambda client, ids: (
        {key: {"devices": {"device_ids": ids}}} if servers.of(client) else None
    )
