"""Who is refused for a deadline, and when to come back."""

import pytest

from tests.core.pacing.lessons import TARGETS, teach
from tests.core.world import World, engine_of, reason_of, slots
from tidegate.core.types.ticket import RUNNING


def test_a_flood_is_refused_on_arrival_and_a_quiet_tenant_is_not():
    world = World(**slots(1))
    quiet, flood = [], []
    for step in range(300):
        flood += [world.send("flood", **TARGETS) for _ in range(5)]
        if step % 5 == 0:
            quiet.append(world.send("quiet", **TARGETS))
        world.advance(0.1)
        world.finish(world.running()[0])
    assert not any(request.refusal for request in quiet)
    assert {reason_of(request) for request in flood[500:]} == {None, "deadline"}
    assert all(
        not request.has_waited for request in flood[500:] if request.refusal
    )  # it never stood in a lane


def test_a_waiter_is_refused_once_it_cannot_be_in_time_unless_it_never_could():
    world = World(**slots(1))
    teach(world)
    blocker = world.send()
    short, long, outsize = (world.send(tokens=tokens, **TARGETS) for tokens in (10, 10_000, 100_000))
    world.advance(1.5)
    assert [reason_of(request) for request in (short, long, outsize)] == [None, "deadline", None]
    world.advance(10)
    world.finish(blocker)
    assert (reason_of(short), outsize.stage) == ("deadline", RUNNING)


@pytest.mark.parametrize(("service_s", "least_s", "most_s"), [(0.001, 0.5, 0.75), (0.5, 9, 16), (50, 40, 60)])
def test_retry_after_follows_the_drain_rate_with_jitter(service_s, least_s, most_s):
    world = World(**slots(1, waiting=20, timeout_s=None))
    for _ in range(40):
        while not world.send(max_output_tokens=0).refusal:
            pass
        world.advance(service_s)
        world.finish(world.running()[0])
    hints = [request.refusal.retry_after_s for request in world.refused[-20:]]
    assert least_s <= min(hints) < max(hints) <= most_s


def test_a_flood_that_cannot_wait_for_its_prefix_does_not_recompute_it_on_a_busy_engine():
    world = World(0)
    holder = world.add_engine(max_sequences=1)
    teach(world)
    world.send("flood", tokens=20_000, prefix="agent", stream=False)
    world.advance(1.0)
    world.engines = [world.add_engine()]
    teach(world)
    world.send(tokens=10)
    turns = []
    for _ in range(40):
        turns.append(world.send("flood", tokens=20_000, prefix="agent", **TARGETS))
        quiet = world.send("quiet", tokens=1000)
        world.advance(0.02)
        world.finish(quiet)
    assert {reason_of(turn) for turn in turns} == {None, "deadline"}
    assert {engine_of(turn) for turn in turns} <= {holder, None}
