"""The server's part in protocol/early_replies.py."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.common.specs import Attributes, Signature
from pathways_plugin.common.threads import Lazy
from pathways_plugin.protocol import arrays, messages, programs
from pathways_plugin.protocol.early_replies import OURS
from pathways_plugin.runtime.interface import Executable, Value

_USER_BYTES = 2**20  # Each of a user's sessions starts by getting all of it.
_PROGRAM_BYTES, _SESSION_BYTES, _USERS = 2**18, 2**22, 64


class _Known(NamedTuple):
    signature: Signature
    replies: bytes  # An EarlyReplies with one program. Concatenating them merges them.


class RecentPrograms:
    """What each user has compiled on this server, least recent first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_user: dict[str, dict[bytes, _Known]] = {}

    def of(self, user: str) -> dict[bytes, _Known]:
        with self._lock:
            return dict(self._by_user.get(user, {}))

    def update(self, user: str, digest: bytes, known: _Known | None) -> None:
        with self._lock:
            self._by_user[user] = recent = self._by_user.pop(user, {})
            recent.pop(digest, None)
            if known:
                recent[digest] = known
            size = sum(len(each.replies) for each in recent.values())
            while size > _USER_BYTES:
                size -= len(recent.pop(next(iter(recent))).replies)
            if len(self._by_user) > _USERS:
                del self._by_user[next(iter(self._by_user))]


class EarlyReplies:
    """One session's, if its near end gives them."""

    def __init__(
        self, recent: RecentPrograms, user: str, platform: str, send: Callable[[bytes], None]
    ) -> None:
        self.next_digest = b""  # Of the compile request that comes next.
        self._recent, self._user, self._send = recent, user, send
        self._known, self._added_bytes = recent.of(user), 0  # The near end has these too.
        dtypes = arrays.row_major_kinds(platform)
        first = messages.EarlyReplies(row_major_dtypes=dtypes).SerializeToString()
        send(b"".join([OURS, first, *(known.replies for known in self._known.values())]))

    def describe_plugin(self, handle: int, metadata: Any) -> None:
        self._send(OURS + _one_program(handle=handle, metadata=metadata))

    def describe(self, compile_response: Any, signature: Signature, digest: bytes) -> None:
        """With a `digest`, the near end may answer the same request by itself from now on."""
        outputs = signature.outputs
        replies = {
            "compile_response": compile_response,
            "metadata": programs.metadata(signature),
            "first_execute": programs.execute_response(outputs, [0] * len(outputs), 0),
        }
        known = _Known(signature, _one_program(digest=digest, **replies))
        if digest and len(known.replies) <= _PROGRAM_BYTES:
            self._recent.update(self._user, digest, known)
            self._added_bytes += len(known.replies)
            if (
                self._added_bytes <= _SESSION_BYTES
                and self._known.setdefault(digest, known) is known
            ):
                replies["digest"] = digest
        handle = compile_response.loaded_executable_handle
        self._send(OURS + _one_program(handle=handle, **replies))

    def promised(self, digest: bytes, compile_now: Callable[[], Executable]) -> "PromisedProgram":
        """For a compile request that the near end has answered."""
        if not (known := self._known.get(digest)):
            raise invalid("A compile request was answered early, but this server never had it.")

        def compile_and_check() -> Executable:
            self._recent.update(self._user, digest, None)  # In case it fails.
            program = compile_now()
            if _essence(program.signature) != _essence(known.signature):
                raise StatusError(
                    Code.ABORTED,
                    f"The compiler gave {known.signature.name} other layouts or shardings than "
                    "before, and this client was told the old ones. Run your program again.",
                )
            self._recent.update(self._user, digest, known)
            return program

        return PromisedProgram(known.signature, Lazy(compile_and_check))


@dataclasses.dataclass
class PromisedProgram:
    """A program that the client has been told is compiled, while that is still under way. A launch
    waits for it, which is mostly the time of a hit in the compile cache."""

    signature: Signature
    compiled: Lazy[Executable]

    def prepare(self) -> bytes:
        """In place of making the reply, which the client has had."""
        self.compiled.get()
        return b""

    def launch(self, arguments: list[Value], with_completion: bool, nested: bool) -> list[Value]:
        return self.compiled.get().launch(arguments, with_completion, nested)

    def cost_analysis(self) -> Attributes:
        return self.compiled.get().cost_analysis()

    def text(self) -> str:
        return self.compiled.get().text()


def _one_program(**fields: Any) -> bytes:
    return bytes(messages.EarlyReplies(programs=[fields]).SerializeToString())


def _essence(signature: Signature) -> Signature:
    """Without what the autotuner may change."""
    return dataclasses.replace(signature, memory_stats=None, code_bytes=0, fingerprint=None)
