"""What one client may ask of a server. Each is set above real use, and has a flag."""

import dataclasses
import os

from pathways_plugin.common import config, sizes
from pathways_plugin.common.errors import Code, StatusError

HOST_MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@dataclasses.dataclass(frozen=True)
class Limits:
    max_sessions: int = 256
    max_message_size: int = 2**26  # A step with 10,000 arrays takes 160 kB.
    max_program_size: int = 2**31 - 1  # Protobuf's own limit. Constants are part of a program.
    max_transfer_size: int = HOST_MEMORY_BYTES
    max_queued_steps: int = 1024
    session_memory: int | None = None
    max_share: float | None = None
    link_timeout: float | None = None
    default_devices: int | None = None
    max_devices: int | None = None
    idle_timeout: float = 300
    callback_timeout: float = 10

    @property
    def timeout_to_resume(self) -> float:
        return self.link_timeout or config.TIMEOUT_TO_RESUME

    @property
    def timeout_without_resuming(self) -> float:
        return self.link_timeout or config.TIMEOUT_WITHOUT_RESUMING

    def check_share(self, share: float | None) -> None:
        if self.max_share and (share := share or 1.0) > self.max_share:
            raise StatusError(
                Code.RESOURCE_EXHAUSTED,
                f"This client's share is {share:g}, and this server's --max-share is "
                f"{self.max_share:g}. Lower {config.SHARE}, or ask an admin to raise that limit.",
            )

    def refusal(self, name: str, what: str, advice: str) -> StatusError:
        limit = getattr(self, name)
        flag, shown = name.replace("_", "-"), limit if name == "max_sessions" else sizes.show(limit)
        return StatusError(
            Code.RESOURCE_EXHAUSTED,
            f"{what}, and this server's --{flag} is {shown}. {advice}, or raise that limit.",
        )
