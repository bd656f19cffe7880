from random import Random

import pytest

from tests.core.world import World, engine_of, reason_of, slots
from tidegate.core.types.reports import ModelCard
from tidegate.core.types.ticket import RUNNING, WAITING

TARGETS = {"ttft_target_s": 2.0, "tpot_target_s": 0.1}


def teach_prefill(world, token_s):
    for tokens in (10, 10_000) * 5:
        request = world.send(tokens=tokens)
        world.now += tokens * token_s
        world.emit(request)
        world.finish(request)


def start_stream(world, **fields):
    request = world.send(**{"tokens": 10} | TARGETS | fields)
    world.now += 0.001
    world.emit(request)
    return request


@pytest.mark.parametrize("token_s", [5e-6, 1e-4, 2e-3])
def test_the_prefill_speed_is_learned(token_s):
    world = World()
    teach_prefill(world, token_s)
    assert world.engines[0].prefill.token_s == pytest.approx(token_s, rel=0.05)


def test_a_prompt_waits_here_while_the_engine_is_reading_another():
    world = World()
    teach_prefill(world, 1e-4)
    first, second = world.send(tokens=10_000), world.send(tokens=10_000)
    assert second.stage is WAITING
    world.advance(1.0)
    world.emit(first)
    assert second.stage is RUNNING


def test_without_streams_or_reports_the_prefill_is_presumed_done_when_due():
    world = World()
    teach_prefill(world, 1e-4)
    _, second = (world.send(tokens=10_000, stream=False) for _ in range(2))
    world.advance(0.9)
    assert second.stage is WAITING
    world.advance(0.2)
    assert second.stage is RUNNING


def test_a_distant_engine_is_not_mistaken_for_a_slow_one():
    """It takes half a second for every first token, however many it is sent."""
    world = World()
    for _ in range(300):
        world.send(tokens=500)
    for _ in range(12):
        world.advance(0.5)
        for request in world.running():
            world.emit(request)
    assert len(world.running()) == 300


def test_a_long_prefill_waits_until_the_streams_can_bear_it():
    world = World()
    teach_prefill(world, 1e-4)
    stream = start_stream(world)
    world.advance(0.7)
    world.emit(stream, 10)
    long = world.send(tokens=12_000, **TARGETS)
    assert long.stage is WAITING
    world.now += 0.12
    world.emit(stream, 20)
    world.advance(0.01)
    assert long.stage is RUNNING


def test_a_slow_reader_does_not_hold_the_engine():
    world = World()
    stream = start_stream(world)
    world.tell(world.dispatcher.on_slow_reader, stream.flight)
    world.advance(2.0)
    assert world.send(**TARGETS).stage is RUNNING


@pytest.mark.parametrize("tokens_per_s", [100, 400])
def test_it_keeps_as_many_streams_as_stay_on_pace(tokens_per_s):
    """The engine shares a fixed number of tokens a second among its streams, of 100 tokens each."""
    world, rng, counts = World(), Random(0), []
    for _ in range(900):
        while len(world.dispatcher.queue) < 2:
            world.send(tokens=10, tpot_target_s=0.1, max_output_tokens=rng.randint(50, 150))
        running = world.running()
        world.advance(max(len(running), 2) / tokens_per_s)
        for request in running:
            world.emit(request)
            if request.output_tokens == request.max_output_tokens:
                world.finish(request)
        counts.append(len(running))
    settled = counts[400:]
    assert 0.7 * tokens_per_s * 0.1 <= min(settled) <= max(settled) <= tokens_per_s * 0.1


def test_a_target_that_the_engine_misses_even_alone_does_not_throttle_it():
    world = World()
    stream = start_stream(world)
    for _ in range(5):
        world.advance(0.3)
        world.emit(stream)
    assert {world.send(**TARGETS).stage for _ in range(5)} == {RUNNING}


def test_one_clients_impossible_target_does_not_switch_pacing_off():
    world = World()
    stream = start_stream(world)
    for _ in range(40):
        world.advance(0.02)
        world.emit(stream)
    start_stream(world)
    assert WAITING in {world.send(tokens=10, tpot_target_s=1e-6).stage for _ in range(10)}


def test_an_engine_short_of_kv_gets_nothing_until_some_is_freed():
    world = World(0)
    engine = world.add_engine(kv_capacity_tokens=10_000)
    first, _ = start_stream(world, tokens=4000), start_stream(world, tokens=4000)
    world.report(engine, running=2, waiting=0, kv_tokens=8000)
    large, small = world.send(tokens=3000), world.send(tokens=10)
    assert (large.stage, small.stage) == (WAITING, WAITING)  # the small one would fit, but may not overtake
    world.finish(first)
    assert (large.stage, small.stage) == (RUNNING, RUNNING)


def test_no_room_is_made_for_a_prompt_that_the_engine_will_turn_down():
    world = World(0)
    engine = world.add_engine(ModelCard("m", 8000), kv_capacity_tokens=10_000)
    start_stream(world, tokens=5000)
    world.report(engine, running=1, waiting=0, kv_tokens=5000)
    assert world.send(tokens=20_000).stage is RUNNING


def test_one_engine_makes_room_for_a_large_prompt_while_the_others_serve():
    world = World(0)
    for _ in range(2):
        engine = world.add_engine(kv_capacity_tokens=10_000)
        start_stream(world, tokens=5000)
        world.report(engine, running=1, waiting=0, kv_tokens=5000)
    large = world.send(tokens=8000)
    world.advance(0.1)
    (serving,) = {engine_of(world.send(tokens=10)) for _ in range(10)}
    (draining,) = set(world.engines) - {serving}
    world.finish(world.running(draining)[0])
    assert engine_of(large) is draining


def test_a_request_waits_a_while_for_the_holder_of_its_prefix_and_blocks_nobody():
    world = World(2)
    teach_prefill(world, 1e-4)
    start_stream(world), start_stream(world)
    first = world.send(tokens=20_000, prefix="agent")
    holder = engine_of(first)
    world.now += 2.0
    world.emit(first)
    assert engine_of(world.send(tokens=25_000, prefix="agent")) is holder
    turn = world.send(tokens=20_100, prefix="agent")
    assert turn.stage is WAITING
    assert engine_of(world.send(tokens=10)) not in (holder, None)
    world.advance(1.1)
    assert engine_of(turn) not in (holder, None)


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
    teach_prefill(world, 1e-4)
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


@pytest.mark.parametrize("seed", range(20))
def test_no_engine_stays_idle_while_a_request_waits(seed):
    rng, world = Random(seed), World(0, seed)
    for _ in range(rng.randint(1, 6)):
        world.add_engine(kv_capacity_tokens=rng.choice([None, 20_000]), max_sequences=rng.choice([None, 2]))
    waited = 0
    for _ in range(600):
        action, running = rng.random(), world.running()
        if action < 0.35:
            fields = {"batch": rng.random() < 0.2, "stream": rng.random() < 0.7} | rng.choice([{}, TARGETS])
            world.send(rng.choice("ab"), rng.choice([10, 3000, 40_000]), prefix=rng.randint(0, 2), **fields)
        elif action < 0.55 and running:
            world.finish(rng.choice(running))
        elif action < 0.7 and (streams := [request for request in running if request.stream]):
            world.emit(rng.choice(streams), rng.randint(1, 9))
        elif action < 0.8:
            load = {
                "running": rng.randint(0, 9),
                "waiting": rng.randint(0, 3),
                "kv_tokens": rng.randint(0, 20_000),
            }
            world.report(rng.choice(world.engines), **load)
        else:
            world.advance(rng.random() / 10)
        if len(world.dispatcher.queue):
            waited += 1
            assert all(engine.flights for engine in world.engines)
    assert waited


def test_an_empty_queue_does_not_make_an_engine_look_faster_unless_prompts_are_held_back():
    world = World()
    (engine,) = world.engines
    guess_s = engine.prefill.token_s
    for _ in range(20):
        world.send(tokens=1000, stream=False)
        world.report(engine, running=len(world.running()), waiting=0)
        world.advance(0.2)
    assert engine.prefill.token_s == guess_s


def test_a_flood_that_cannot_wait_for_its_prefix_does_not_recompute_it_on_a_busy_engine():
    world = World(0)
    holder = world.add_engine(max_sequences=1)
    world.send("flood", tokens=20_000, prefix="agent", stream=False)
    world.advance(1.0)
    world.add_engine()
    world.send(tokens=10)
    turns = []
    for _ in range(40):
        turns.append(world.send("flood", tokens=20_000, prefix="agent", **TARGETS))
        quiet = world.send("quiet", tokens=1000)
        world.advance(0.02)
        world.finish(quiet)
    assert {reason_of(turn) for turn in turns} == {None, "deadline"}
    assert {engine_of(turn) for turn in turns} <= {holder, None}
