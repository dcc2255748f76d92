"""What `pathways status` and waiting clients are told about allotments and the queue."""

import time
from collections.abc import Sequence
from typing import Any

from pathways_plugin.allotments.claim import Claim, State
from pathways_plugin.allotments.placement import Slot
from pathways_plugin.allotments.request import Request

_MAX_NAMED = 8


def allotment(claim: Claim, slots: Sequence[Slot]) -> dict[str, Any]:
    is_starting = claim.state is State.RUNNING and not claim.cluster.membership.is_open
    return {
        "number": claim.allotment.number,
        "shared": claim.is_shared,
        "state": "starting" if is_starting else claim.state.value,
        "devices": [id for id, slot in enumerate(slots) if slot in claim.held],
        "sessions": sorted(tenant.number for tenant in claim.allotment.tenants.copy()),
        "seconds": round(time.monotonic() - claim.since, 1),
        "stays_because": claim.stays_because,
    }


def request(waiting: Request, total: int) -> dict[str, Any]:
    return {
        "user": waiting.user,
        "program": waiting.program,
        "devices": waiting.count or total,
        "shared": not waiting.count,
        "resumes": waiting.client is None,
        "seconds": round(time.monotonic() - waiting.since, 1),
    }


def name(user: str, program: str) -> str:
    return f"{program or 'a program'} of {user or 'an unnamed user'}"


def note(
    waiting: Request, place: int, claims: Sequence[Claim], limit: int | None, total: int
) -> str:
    """Empty if nobody is in the way but an allotment that is leaving. `limit` is its user's, if the
    request is over that."""
    holders = [_holder(claim) for claim in claims if claim.state is State.RUNNING]
    is_anyone_leaving = any(claim.held and claim.state is not State.RUNNING for claim in claims)
    if not holders and is_anyone_leaving:
        return ""
    what = _devices(waiting.count) if waiting.count else f"all {_devices(total)}, to share them"
    text = f"waiting {'again ' * (waiting.client is None)}for {what}: number {place} in line."
    if limit:
        text += f" One user may hold {limit} at most."
    if len(holders) > _MAX_NAMED:
        holders[_MAX_NAMED:] = ["and more, which `pathways status` lists"]
    return f"{text} In use: {'; '.join(holders)}." if holders else f"{text} A worker is down."


def _holder(claim: Claim) -> str:
    tenants = sorted(claim.allotment.tenants.copy(), key=lambda tenant: tenant.number)
    names = [name(tenant.user, tenant.program) for tenant in tenants[:_MAX_NAMED]]
    return f"{_devices(len(claim.held))} by {', '.join(names) or claim.name or 'a new session'}"


def _devices(count: int) -> str:
    return f"{count} device{'s' * (count != 1)}"
