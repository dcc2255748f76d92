"""How much of the devices' time a session's steps take.

The clock cannot tell while sessions run side by side: one may not slow the other at all, or stop
it. So steps are timed while their session has the devices to itself, and counted at that price.
"""

_UNTIMED_STEPS = 3  # They fill the queue, or share the devices with the end of the last turn.
_LEAST_STEPS, _LEAST_SECONDS = 4, 0.05


class Pace:
    def __init__(self) -> None:
        self._seconds_a_step = 0.0
        self._timed_at: float | None = None
        self._steps, self._since = 0, 0.0
        self._unpaid = 0.0

    def is_known_since(self, moment: float) -> bool:
        return self._timed_at is not None and self._timed_at >= moment

    def restart(self) -> None:
        """The next step does not follow the last one directly."""
        self._steps, self._unpaid = 0, 0.0

    def step_alone(self, now: float) -> None:
        self._steps, self._unpaid = self._steps + 1, 0.0
        timed = self._steps - _UNTIMED_STEPS
        if timed <= 0:
            self._since = now
        elif timed >= _LEAST_STEPS and now - self._since >= _LEAST_SECONDS:
            self._seconds_a_step, self._timed_at = (now - self._since) / timed, now

    def step_beside_others(self) -> None:
        self._steps = 0
        self._unpaid += self._seconds_a_step

    def pay(self, elapsed: float) -> float:
        """For the steps taken beside others, but no more than the time that has passed."""
        paid = min(self._unpaid, elapsed)
        self._unpaid -= paid
        return paid
