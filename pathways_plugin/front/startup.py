"""Puts a server together from its options."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import os
import pathlib
import shutil
from collections.abc import Mapping, Sequence

from absl import flags

from pathways_plugin.common import config, socket_folder
from pathways_plugin.common.address import Address, UnixAddress, url
from pathways_plugin.common.cache_folder import open_folder
from pathways_plugin.common.credentials import Caller
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.storage import Roots
from pathways_plugin.common.users import Users
from pathways_plugin.compat import devices
from pathways_plugin.front import own_server, runs, service
from pathways_plugin.link.far_end import Links
from pathways_plugin.rpc.connection import Router
from pathways_plugin.rpc.listener import Listener
from pathways_plugin.runs import records
from pathways_plugin.runs.server import Runs
from pathways_plugin.runtime.cache import new_cache
from pathways_plugin.runtime.machine import Machine, preload
from pathways_plugin.server.allotment import Allotments, SingleProcess
from pathways_plugin.server.early_replies import RecentPrograms
from pathways_plugin.server.limits import Limits
from pathways_plugin.server.session import Server
from pathways_plugin.transfers import upload_cache


@dataclasses.dataclass(frozen=True)
class Options:
    platform: str | None = None
    cpu_devices: int | None = None
    device_count: int | None = None  # For an embedded server: open just the first so many.
    preload: Sequence[str] = ()
    cache_dir: pathlib.Path | None = None
    storage_roots: Sequence[str] = ()
    private_paths: Sequence[pathlib.Path | None] = ()  # Its token's, users' and key's files.
    allow_python: bool = False
    private: bool = False  # Embedded in one program.
    users: Users = dataclasses.field(default_factory=Users)
    limits: Limits = dataclasses.field(default_factory=Limits)
    upload_cache: int = 0  # Its size for each token.
    own_socket: pathlib.Path | None = None  # Set for a user's own server on an ssh:// host.

    def roots(self) -> Roots:
        return Roots(self.storage_roots, [*self.private_paths, self.cache_dir])


def open_machine(options: Options) -> Allotments:
    """This process's devices."""
    flags.FLAGS.mark_as_parsed()  # Or absl warns that its flags are not parsed.
    roots, cache = options.roots(), new_cache(options.cache_dir, has_default=not options.private)
    if count := options.device_count:
        devices.show_only_first(count)
    backend = devices.open_backend(options.platform, count or options.cpu_devices, options.private)
    if count and count != (found := backend.local_device_count()):
        raise SetupError(
            f"The program asks for {count} devices, and this server has {found} {backend.platform} "
            f"devices. Change {config.DEVICES}."
        )
    preload(options.preload)
    return SingleProcess(Machine(backend, cache, roots))


def new_server(allotments: Allotments, options: Options) -> Server:
    # An embedded server has no link, and so no early replies.
    recent = RecentPrograms(None if options.private else open_folder(options.cache_dir))
    is_own = options.own_socket is not None
    size = upload_cache.DEFAULT_BYTES if is_own else options.upload_cache
    uploads = upload_cache.UploadCaches(options.cache_dir, size, is_own)
    limits, users = options.limits, options.users
    server = Server(
        allotments, limits, options.allow_python, options.private, users, recent, uploads
    )
    server.own_socket = options.own_socket
    gc.freeze()  # Or every full collection would walk all of JAX's modules.
    gc.enable()
    return server


def serve(
    listener: Listener,
    allotments: Allotments,
    options: Options,
    links: Links,
    on_exit: contextlib.ExitStack,
    for_workers: Mapping[str, Router] | None = None,
) -> Server:
    server = new_server(allotments, options)
    _take_runs(server, runs.folder_for(listener.address, bool(options.own_socket)), on_exit)
    listener.start(functools.partial(service.route, server, for_workers=for_workers), links.take)
    return server


def listen_on_socket(
    server: Server,
    path: str,
    links: Links | None = None,
    for_workers: Mapping[str, Router] | None = None,
    caller: Caller | None = None,
) -> Address:
    """Has a running server answer on a Unix socket too, or again."""
    listener = Listener(UnixAddress(path), server.limits.timeout_without_resuming)
    listener.listen()
    route = functools.partial(service.route, server, for_workers=for_workers, caller=caller)
    listener.start(route, None if links is None else links.take)
    return listener.address


def listen_privately(
    server: Server,
    on_exit: contextlib.ExitStack,
    for_workers: Mapping[str, Router] | None = None,
    caller: Caller | None = None,
) -> Address:
    """On a private Unix socket, so that this account's processes here need no TLS."""
    folder = socket_folder.make("pathways-head-")
    on_exit.callback(shutil.rmtree, folder, ignore_errors=True)
    path = os.path.join(folder, "socket")
    listen = functools.partial(listen_on_socket, server, path, None, for_workers, caller)
    address = listen()
    on_exit.callback(socket_folder.keep(path, listen))
    return address


def _take_runs(server: Server, folder: pathlib.Path, on_exit: contextlib.ExitStack) -> None:
    """Runs and sessions share their numbers, so that `pathways kill` takes either."""
    last = max(records.numbers(folder), default=0)
    server.session_numbers = itertools.count(last + 1)
    if server.own_socket:
        server.session_numbers = own_server.SessionNumbers(server.own_socket.parent, last)

    @functools.cache
    def target_for(caller: Caller) -> str:
        return url(listen_privately(server, on_exit, caller=caller))

    server.runs = Runs(folder, server.users, server.session_numbers.__next__, target_for)
