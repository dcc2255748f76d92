"""Where a device process waits for others: for their mail, or for the news that they are lost."""

import threading
from collections.abc import Callable, Collection, Hashable
from typing import Any

from pathways_plugin.common.errors import StatusError, as_status


class Mailbox:
    """Mail that is a `StatusError` stands for a failure."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.mail: dict[Hashable, Any] = {}
        self._lost: dict[int, StatusError] = {}
        self._expected: dict[Hashable, tuple[int, Callable[[Any], None]]] = {}

    def post(self, key: Hashable, mail: Any) -> None:
        with self.changed:
            if not (expected := self._expected.pop(key, None)):
                self.mail[key] = mail
                self.changed.notify_all()
                return
        expected[1](mail)

    def expect(self, key: Hashable, sender: int, receive: Callable[[Any], None]) -> None:
        """`receive` must not wait."""
        with self.changed:
            if key not in self.mail and sender not in self._lost:
                self._expected[key] = sender, receive
                return
            mail = self.mail.pop(key, self._lost.get(sender))
        receive(mail)

    def wait(self, key: Hashable, needs: Collection[int] = ()) -> Any:
        """Raises if one of the workers in `needs` is lost first."""
        with self.changed:
            while key not in self.mail:
                if error := self.loss(needs):
                    raise as_status(error)
                self.changed.wait()
            return self.mail.pop(key)

    def loss(self, ranks: Collection[int]) -> StatusError | None:
        return next((as_status(e) for rank, e in self._lost.items() if rank in ranks), None)

    def lose(self, ranks: Collection[int], error: StatusError) -> None:
        with self.changed:
            self._lost = dict.fromkeys(ranks, error) | self._lost
            failed = [key for key, (sender, _) in self._expected.items() if sender in ranks]
            self.changed.notify_all()
        for key in failed:
            self.post(key, error)
