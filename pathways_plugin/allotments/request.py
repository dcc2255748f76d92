"""A place in the queue."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Protocol

from pathways_plugin.allotments.claim import Claim
from pathways_plugin.common.credentials import ADMIN, Caller
from pathways_plugin.common.errors import StatusError


class Client(Protocol):
    """One that has no session yet. No method waits."""

    def tell(self, note: str) -> bool:
        """False if the client is not reading."""

    def give(self, ticket: str) -> None: ...

    def refuse(self, error: StatusError) -> None: ...


@dataclasses.dataclass(eq=False)
class Request:
    count: int  # Of devices. 0 means the shared allotment.
    user: str
    program: str
    caller: Caller = ADMIN
    xla_flags: str = ""
    client: Client | None = None  # None for a spilled allotment that wants its devices back.
    lineage: Sequence[str] = ()  # Names the client's process, and then its ancestors.
    claim: Claim | None = None  # A new allotment has none until it gets devices.
    since: float = dataclasses.field(default_factory=time.monotonic)
    note: str = ""  # The last that the client was told.
    ticket: str = ""
    asked: int = 0  # The count that the client gave. Without one, `count` is the server's default.
    goes_first: bool = False  # Those before it may be waiting for its parent's devices.
    joins: bool = False  # It goes into an allotment that a relative of its process has.

    @classmethod
    def to_resume(cls, claim: Claim) -> "Request":
        tenants = claim.allotment.tenants.copy()
        users, programs = {t.user for t in tenants}, {t.program for t in tenants}
        count = 0 if claim.is_shared else sum(claim.shape.values())
        return cls(count, ", ".join(sorted(users)), ", ".join(sorted(programs)), claim=claim)

    def descends_from(self, claim: Claim) -> bool:
        """Whether a session there is of this same process, or of an ancestor."""
        return any(names[0] in self.lineage for names in self._lineages_in(claim))

    def is_ancestor_of(self, claim: Claim) -> bool:
        return any(name in names for name in self.lineage[:1] for names in self._lineages_in(claim))

    def suits(self, claim: Claim) -> bool:
        """Whether that allotment has whatever count and flags it asks for."""
        own = 0 if claim.is_shared else len(claim.last_held)
        return self.asked in (0, own) and self.xla_flags in ("", claim.xla_flags)

    def _lineages_in(self, claim: Claim) -> list[Sequence[str]]:
        own = (t for t in claim.allotment.tenants.copy() if t.caller.is_same_user(self.caller))
        return [tenant.lineage for tenant in own if tenant.lineage]

    @property
    def owner(self) -> str:
        """A name that a client only states never stands for the user who has that token."""
        if self.claim:
            return self.claim.owner
        return f"token {self.caller.name}" if self.caller.name else f"stated {self.user}"
