"""How this process reaches a server."""

import dataclasses
from collections.abc import Callable

from pathways_plugin.address import Address


@dataclasses.dataclass(frozen=True)
class Endpoint:
    address: Address
    token: str = dataclasses.field(default="", repr=False)
    tunnel_to: str = ""  # The real target, if `address` is only the near end of a tunnel.
    close: Callable[[], object] = lambda: None
    is_private: bool = False  # Then the socket is a helper's, which restores it if it is removed.

    @property
    def is_on_this_machine(self) -> bool:
        return self.address.is_local and not self.tunnel_to

    def __str__(self) -> str:
        return self.tunnel_to or str(self.address)
