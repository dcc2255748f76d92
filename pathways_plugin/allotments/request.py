"""A place in the queue."""

import dataclasses
import time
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
    claim: Claim | None = None  # A new allotment has none until it gets devices.
    since: float = dataclasses.field(default_factory=time.monotonic)
    note: str = ""  # The last that the client was told.
    ticket: str = ""

    @classmethod
    def to_resume(cls, claim: Claim) -> "Request":
        tenants = claim.allotment.tenants.copy()
        users, programs = {t.user for t in tenants}, {t.program for t in tenants}
        count = 0 if claim.is_shared else sum(claim.shape.values())
        return cls(count, ", ".join(sorted(users)), ", ".join(sorted(programs)), claim=claim)

    @property
    def owner(self) -> str:
        """A name that a client only states never stands for the user who has that token."""
        if self.claim:
            return self.claim.owner
        return f"token {self.caller.name}" if self.caller.name else f"stated {self.user}"
