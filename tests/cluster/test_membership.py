"""The membership logic, under generated orders of events."""

from hypothesis import given, settings
from hypothesis import strategies as st

from pathways_plugin.cluster.head.membership import (
    EndJob,
    Form,
    Lose,
    Membership,
    Open,
    Reset,
    WorkerState,
)

SHAPES = [0], [0, 0], [0, 1, 2], [0, 0, 1], [0, 0, 1, 1, 2, 2]  # Each rank's slice.


class World:
    """Workers that do as they are told, and what each knows."""

    def __init__(self, slices):
        self.cluster = Membership(slices)
        self.doing = dict.fromkeys(range(len(slices)), "absent")
        self.has_arrays, self.job = set(self.doing), None
        self.has_opened = False
        for rank in self.doing:
            self.happen("join", rank)
        self.happen("resume")

    def possible(self):
        steps = {"absent": "join", "starting": "stand_by", "forming": "formed"}
        return [(steps[doing], rank) for rank, doing in self.doing.items() if doing in steps]

    def happen(self, event, *rank):
        after = {"join": "starting", "stand_by": "standby", "formed": "serving", "leave": "absent"}
        self.doing.update((r, after[event]) for r in rank)
        if event == "leave":
            self.has_arrays -= set(rank)
        for instruction in getattr(self.cluster, event)(*rank):
            self.obey(instruction)
        up = self.cluster.ranks_of(*self.cluster.up)
        self.has_arrays |= set() if self.has_opened else set(up)  # They have none to lose yet.
        assert self.has_arrays == set(up), (
            "a slice that is up has all its arrays, and no other has any"
        )
        assert (self.job is not None) == self.cluster.is_open
        assert set(self.job or up) >= set(up)
        assert all(self.doing[rank] == "serving" for rank in (up if self.job else ()))

    def obey(self, instruction):
        match instruction:
            case EndJob(ranks):
                assert self.job is not None
                assert all(self.doing[rank] == "serving" for rank in ranks)
                self.job = None
                self.doing.update(dict.fromkeys(ranks, "starting"))
            case Reset(rank, keeps_arrays):
                assert self.doing[rank] != "absent"
                assert not (keeps_arrays and self.job), "arrays in a live process would be killed"
                self.doing[rank] = "starting"
                self.has_arrays -= set() if keeps_arrays else {rank}
            case Form(ranks):
                assert self.job is None
                assert all(self.doing[rank] == "standby" for rank in ranks)
                assert self.has_arrays <= set(ranks)
                self.doing.update(dict.fromkeys(ranks, "forming"))
            case Open(ranks):
                assert all(self.doing[rank] == "serving" for rank in ranks)
                self.job, self.has_arrays, self.has_opened = ranks, set(ranks), True
            case Lose(lost):
                assert lost not in self.cluster.up


@settings(max_examples=300)
@given(st.sampled_from(SHAPES), st.randoms(use_true_random=True))
def test_any_order_keeps_the_invariants_and_ends_whole(shape, randomness):
    world = World(shape)
    for _ in range(150):
        present = [rank for rank, doing in world.doing.items() if doing != "absent"]
        if present and (randomness.random() < 0.07 or not world.possible()):
            world.happen(*randomness.choice([("end_job",), *[("leave", rank) for rank in present]]))
        else:
            world.happen(*randomness.choice(world.possible()))
    for _ in range(1000):  # Without replacements, the slices that are whole come up.
        if steps := [step for step in world.possible() if step[0] != "join"]:
            world.happen(*randomness.choice(steps))
    assert world.cluster.is_open or not world.cluster.up
    for _ in range(1000):
        if world.possible():
            world.happen(*randomness.choice(world.possible()))
    assert world.job == tuple(range(len(shape)))
    assert set(world.cluster.states) == {WorkerState.SERVING}
