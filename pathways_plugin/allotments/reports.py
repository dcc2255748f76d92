"""What `pathways status` and waiting clients are told about allotments and the queue."""

import time
from typing import Any

from pathways_plugin.allotments.claim import Claim, State
from pathways_plugin.allotments.line import Line
from pathways_plugin.common import config, lineage
from pathways_plugin.server.allotment import Allotment

_MAX_NAMED = 8


def allotment(claim: Claim, own: Allotment, pids: list[int]) -> dict[str, Any]:
    return {
        "number": own.number,
        "shared": claim.is_shared,
        "state": claim.state.value,
        "devices": list(own.server_ids if claim.held else ()),
        "sessions": sorted(tenant.number for tenant in own.tenants.copy()),
        "pids": pids,
        "seconds": round(time.monotonic() - claim.since, 1),
        "stays_because": claim.stays_because,
    }


def waiting(claim: Claim, total: int) -> dict[str, Any]:
    return {
        "user": claim.maker.user,
        "program": claim.maker.program,
        **lineage.place(claim.maker.lineage),
        "devices": claim.count or total,
        "shared": claim.is_shared,
        "resumes": claim.state is not State.WAITING,
        "seconds": round(time.monotonic() - claim.since, 1),
    }


def note(claim: Claim, line: Line, can_share: bool) -> str:
    """Empty if nobody is in the way but an allotment that is leaving."""
    holders = [c for c in line.claims if c.state in (State.STARTING, State.RUNNING)]
    outside = [line.used_outside[slot] for slot in sorted(line.busy()) if claim.count]
    outside = [f"1 device by {user}" for user in outside if user]
    if not (holders or outside or claim.waits_because):
        return ""
    what = _devices(claim.count) if claim.count else f"all {_devices(len(line.slots))}"
    what += ", to share them" * claim.is_shared
    again, place = "again " * (claim.state is not State.WAITING), line.waiting.index(claim) + 1
    sentences = [f"waiting {again}for {what}: number {place} in line.", claim.waits_because]
    names = [f"{_devices(len(c.held))} by {_name(c)}" for c in holders[:_MAX_NAMED]]
    if names := names + outside:
        names += ["and more, which `pathways status` lists"] * (len(holders) > _MAX_NAMED)
        sentences.append(f"In use: {'; '.join(names)}.")
    if can_share and outside and not claim.is_shared:
        sentences.append(f"With {config.SHARE}=1 it would use a device that is not free.")
    elif can_share and not all(c.is_shared for c in (claim, *holders)):
        sentences.append(f"Programs that each set {config.SHARE}=1 run side by side.")
    return " ".join(filter(None, sentences))


def _name(claim: Claim) -> str:
    return f"{claim.maker.program or 'a program'} of {claim.maker.user or 'an unnamed user'}"


def _devices(count: int) -> str:
    return f"{count} device{'s' * (count != 1)}"
