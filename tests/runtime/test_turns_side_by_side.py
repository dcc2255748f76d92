"""Turns on a simulated device that has room for more than one program."""

import concurrent.futures
import itertools
import math
import threading
import types

import pytest

from pathways_plugin.runtime import fair_share
from pathways_plugin.runtime.fair_share import Scheduler, Share

SECONDS = 12
# How fast each of `count` running programs goes, by the order in which they started.
SPEEDS = {
    "spare cores": lambda count: [1] * count,
    "hyperthreads": lambda count: [min(1.4 / count, 1)] * count,
    "no spare core": lambda count: [1 / count] * count,
    "one at a time": lambda count: [1] + [0] * (count - 1),
}


class Device:
    """Its clock moves only while every client is in a program or in line."""

    def __init__(self, monkeypatch, kind, room, devices=(0,)):
        self.now, self.most_at_once = 0.0, 0
        monkeypatch.setattr(fair_share, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        self._table, self._speeds, self._running = Scheduler(math.inf, room), SPEEDS[kind], {}
        self._devices = frozenset(devices)

    def share(self, *clients):
        """Each is a weight and a step's seconds, or a function of the time that gives those.
        Returns the part of the device's time that each one's finished work would take alone."""
        seats = {Share(self._table, weight): step for weight, step in clients}
        with concurrent.futures.ThreadPoolExecutor(len(seats)) as pool:
            work = [pool.submit(self._keep_busy, *client) for client in seats.items()]
            while self._table.seats:
                with self._table.changed:
                    self._advance()
                threading.Event().wait(1e-5)
        return [one.result() / self.now for one in work]

    def _keep_busy(self, seat, step):
        done = []

        def program():
            done.append(step(self.now) if callable(step) else step)
            running = types.SimpleNamespace(left=done[-1], ended=threading.Event())
            with self._table.changed:
                self._running[seat] = running
            running.ended.wait()
            return [types.SimpleNamespace(block_until_ready=lambda: None)]

        try:
            while self.now < SECONDS:
                seat.launch(self._devices, program, lambda: True)
        finally:
            seat.leave()
        return sum(done)

    def _advance(self):
        others = self._table.seats - self._running.keys()
        if not all(seat._wants for seat in others):
            return
        if not self._running or any(seat._seconds_to_wait() is None for seat in others):
            self._table.changed.notify_all()
            return
        self.most_at_once = max(self.most_at_once, len(self._running))
        speeds = list(zip(self._running.items(), self._speeds(len(self._running)), strict=True))
        seconds = min(program.left / speed for (_, program), speed in speeds if speed)
        self.now += seconds
        for (seat, program), speed in speeds:
            program.left -= seconds * speed
            if program.left < 1e-9:
                self._running.pop(seat).ended.set()


@pytest.mark.parametrize(
    ("kind", "steps"), list(itertools.product(SPEEDS, [(0.012, 0.004), (0.004, 0.012)]))
)
def test_work_goes_by_weight_however_programs_slow_each_other(monkeypatch, kind, steps):
    device = Device(monkeypatch, kind, room=2)
    light, heavy = device.share((1, steps[0]), (4, steps[1]))
    assert device.most_at_once == 2
    assert heavy / light == pytest.approx(4, rel=0.1)
    assert light + heavy > {"spare cores": 1.1, "hyperthreads": 1.05}.get(kind, 0.999)


@pytest.mark.parametrize("room", [1, 2, 3])
def test_equals_fill_the_room_and_no_more(monkeypatch, room):
    device = Device(monkeypatch, "spare cores", room)
    parts = device.share((1, 0.01), (1, 0.007), (1, 0.011))
    assert device.most_at_once == room
    assert sum(parts) > 0.7 * room
    assert max(parts) / min(parts) < 1.15


@pytest.mark.parametrize("steps", [(0.002, 0.2), (0.012, 0.001)])
def test_a_client_whose_steps_change_length_is_soon_timed_again(monkeypatch, steps):
    device = Device(monkeypatch, "one at a time", room=2)
    changing, steady = device.share((1, lambda now: steps[now > 1]), (1, 0.005))
    assert abs(changing - steady) * SECONDS < 2.2  # A timing is trusted for 2 s.


def test_programs_on_several_devices_have_their_turns_to_themselves(monkeypatch):
    device = Device(monkeypatch, "spare cores", room=2, devices=(0, 1))
    assert device.share((1, 0.01), (1, 0.01)) == pytest.approx([0.5, 0.5], abs=0.02)
    assert device.most_at_once == 1
