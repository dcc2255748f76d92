"""Who a session is for, and what it is busy with."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator, Mapping

from pathways_plugin.common import config
from pathways_plugin.common.errors import invalid
from pathways_plugin.protocol import extensions

_MAX_NAME_CHARACTERS = 100
_RATE_SECONDS = 1.0


def as_name(text: str) -> str:
    """A client's text, made safe for logs and terminals."""
    return "".join(c if c.isprintable() else "?" for c in text[:_MAX_NAME_CHARACTERS])


@dataclasses.dataclass(frozen=True)
class Identity:
    """What a client says about itself. A client without the plugin says nothing. A user's token
    overrides `user`."""

    user: str = ""
    program: str = ""
    jax: str = ""
    share: float | None = None  # Setting it is an offer to share accelerators.
    lineage: tuple[str, ...] = ()  # Names its process, and then that one's ancestors.

    @classmethod
    def read(cls, data: Mapping[str, bytes]) -> "Identity":
        def text(key: str) -> str:
            return as_name(data.get(key, b"").decode(errors="replace"))

        names = map(text, (extensions.USER_KEY, extensions.PROGRAM_KEY, extensions.JAX_KEY))
        lineage = data.get(extensions.LINEAGE_KEY, b"").decode(errors="replace").split(",")
        lowest, highest = config.SHARES
        with contextlib.suppress(ValueError):
            if lowest <= (share := float(text(extensions.SHARE_KEY) or 1)) <= highest:
                given = share if text(extensions.SHARE_KEY) else None
                return cls(next(names), next(names), next(names), given, (*filter(None, lineage),))
        raise invalid(f"A share is from {lowest} to {highest}, not {text(extensions.SHARE_KEY)!r}.")


class Meter:
    """One kind of a session's work. `done` counts its bytes since the session began."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._under_way = self._total = self.done = 0
        self._started = 0.0

    def begin(self, size: int) -> None:
        with self._lock:
            if not self._under_way:
                self._started = time.monotonic()
            self._under_way += 1
            self._total += size

    def end(self) -> None:
        with self._lock:
            self._under_way -= 1
            if not self._under_way:  # Some bytes are never counted, such as a refused upload's.
                self.done = self._total

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.begin(0)
        try:
            yield
        finally:
            self.end()

    def seconds(self) -> float:
        """For how long there has been work under way. Zero if there is none."""
        with self._lock:
            return time.monotonic() - self._started if self._under_way else 0.0


class Rate:
    """A counter's recent growth a second. It costs nothing until somebody asks."""

    def __init__(self) -> None:
        self._older = self._newer = time.monotonic(), 0

    def sample(self, count: int) -> float:
        now = time.monotonic()
        if now - self._newer[0] >= _RATE_SECONDS:
            self._older, self._newer = self._newer, (now, count)
        then, before = self._older
        return (count - before) / max(now - then, 1e-6)
