"""The server's part in protocol/early_replies.py."""

import dataclasses
import hashlib
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pathways_plugin.common import versions
from pathways_plugin.common.cache_folder import CacheFolder
from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.common.specs import ArraySpec, Attributes, Signature
from pathways_plugin.common.threads import Lazy
from pathways_plugin.protocol import arrays, extensions, messages, programs
from pathways_plugin.protocol.early_replies import pack
from pathways_plugin.runtime.interface import Executable, Runtime, Value

_SCOPE_BYTES = 2**20  # Each session starts by getting all of its scope's replies.
_PROGRAM_BYTES, _SESSION_BYTES, _SCOPES_IN_MEMORY = 2**18, 2**22, 64


class _Known(NamedTuple):
    signature: bytes  # Pickled already, which makes saving a scope quick.
    replies: bytes  # An EarlyReplies with one program. Concatenating them merges them.


def _scope(user: str, runtime: Runtime) -> str:
    """Names the sessions that are told of each other's programs: one user's, whose compilers give
    the same answers. The default options hold the session's XLA flags."""
    platform = runtime.platform
    devices = platform.name, platform.version, [device.kind for device in platform.all_devices]
    parts = user, versions.summary(), extensions.PROTOCOL, devices, runtime.default_options
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class RecentPrograms:
    """What was compiled in each scope, least recent first. In a folder, it outlasts the server."""

    def __init__(self, folder: CacheFolder | None = None) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._by_scope: dict[str, dict[bytes, _Known]] = {}

    def of(self, scope: str) -> dict[bytes, _Known]:
        data = self._folder and scope not in self._by_scope and self._folder.read(scope)
        with self._lock:
            return dict(self._use(scope, pickle.loads(data) if data else {}))

    def update(self, scope: str, digest: bytes, known: _Known | None) -> None:
        with self._lock:
            recent = self._use(scope, {})
            is_news = recent.pop(digest, None) != known
            if known:
                recent[digest] = known
            size = sum(len(each.replies) for each in recent.values())
            while size > _SCOPE_BYTES:
                size -= len(recent.pop(next(iter(recent))).replies)
            recent = dict(recent)
        if self._folder and is_news:
            self._folder.write(scope, pickle.dumps(recent))

    def _use(self, scope: str, if_absent: dict[bytes, _Known]) -> dict[bytes, _Known]:
        self._by_scope[scope] = recent = self._by_scope.pop(scope, if_absent)
        if len(self._by_scope) > _SCOPES_IN_MEMORY:
            del self._by_scope[next(iter(self._by_scope))]
        return recent


class EarlyReplies:
    """Tells one session's near end what it needs to reply early."""

    def __init__(
        self, recent: RecentPrograms, user: str, runtime: Runtime, send: Callable[[bytes], None]
    ) -> None:
        self.next_digest = b""  # The digest of the compile request that comes next.
        self._recent, self._scope, self._send = recent, _scope(user, runtime), send
        self._known, self._added_bytes = recent.of(self._scope), 0  # The near end has these too.
        dtypes = arrays.row_major_kinds(runtime.platform.name)
        first = messages.EarlyReplies(row_major_dtypes=dtypes).SerializeToString()
        send(pack(b"".join([first, *(known.replies for known in self._known.values())])))

    def describe_plugin(
        self, handle: int, metadata: Any, outputs: Sequence[ArraySpec] | None
    ) -> None:
        first = None if outputs is None else _first_execute(outputs)
        self._send(pack(_one_program(handle=handle, metadata=metadata, first_execute=first)))

    def describe(self, compile_response: Any, signature: Signature, digest: bytes) -> None:
        """With a `digest`, the near end may answer the same request by itself from now on."""
        replies = {
            "compile_response": compile_response,
            "metadata": programs.metadata(signature),
            "first_execute": _first_execute(signature.outputs),
        }
        known = _Known(pickle.dumps(signature), _one_program(digest=digest, **replies))
        if digest and len(known.replies) <= _PROGRAM_BYTES:
            self._recent.update(self._scope, digest, known)
            self._added_bytes += len(known.replies)
            if (
                self._added_bytes <= _SESSION_BYTES
                and self._known.setdefault(digest, known) is known
            ):
                replies["digest"] = digest
        handle = compile_response.loaded_executable_handle
        self._send(pack(_one_program(handle=handle, **replies)))

    def promised(self, digest: bytes, compile_now: Callable[[], Executable]) -> "PromisedProgram":
        """The program of a compile request that the near end has answered."""
        if not (known := self._known.get(digest)):
            raise invalid("A compile request was answered early, but this server never had it.")
        signature: Signature = pickle.loads(known.signature)

        def compile_and_check() -> Executable:
            try:
                program = compile_now()
                if _essence(program.signature) != _essence(signature):
                    raise StatusError(
                        Code.ABORTED,
                        f"The compiler gave {signature.name} other layouts or shardings than "
                        "before, and this client was told the old ones. Run your program again.",
                    )
            except Exception:
                self._recent.update(self._scope, digest, None)
                raise
            self._recent.update(self._scope, digest, known)
            return program

        return PromisedProgram(signature, Lazy(compile_and_check))


@dataclasses.dataclass(eq=False)
class PromisedProgram:
    """A program that the client has been told is compiled, while that is still under way. A launch
    waits for it, which is mostly the time of a hit in the compile cache."""

    signature: Signature
    compiled: Lazy[Executable]

    def prepare(self) -> bytes:
        """Compiles the program. It makes no reply, as the client has had one."""
        self.compiled.get()
        return b""

    def launch(self, arguments: list[Value], with_completion: bool, nested: bool) -> list[Value]:
        return self.compiled.get().launch(arguments, with_completion, nested)

    def cost_analysis(self) -> Attributes:
        return self.compiled.get().cost_analysis()

    def text(self) -> str:
        return self.compiled.get().text()


def _first_execute(outputs: Sequence[ArraySpec]) -> Any:
    return programs.execute_response(outputs, [0] * len(outputs), 0)


def _one_program(**fields: Any) -> bytes:
    return bytes(messages.EarlyReplies(programs=[fields]).SerializeToString())


def _essence(signature: Signature) -> Signature:
    """The signature without what the autotuner may change."""
    return dataclasses.replace(signature, memory_stats=None, code_bytes=0, fingerprint=None)
