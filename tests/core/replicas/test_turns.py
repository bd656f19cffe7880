"""Replicas hold one view of agents' sessions."""

from itertools import count

from tests.core.replicas.world import World
from tidegate.core.settings import Settings, TrafficClass
from tidegate.core.types.ticket import RUNNING, WAITING

HISTORY_TOKENS = 30_000
SETTINGS = Settings(interactive=TrafficClass(max_sequences=100, timeout_s=600))
_growth = count()


def turn(node, agent, lasts_s=1.0):
    blocks = [hash((agent, index)) % 2**63 for index in range(HISTORY_TOKENS // 100)]
    tokens = HISTORY_TOKENS + next(_growth) % 99
    return node.ask(lasts_s, prompt_tokens=tokens, blocks=blocks, from_agent=True, session=str(agent))


def test_a_session_keeps_its_engine_whichever_replica_it_asks():
    world = World(SETTINGS, engines="abcd", kv_tokens=100_000)
    homes = {}
    for round_number in range(4):
        for agent in range(4):
            request = turn(world.nodes[(agent + round_number) % 2], agent)
            assert homes.setdefault(agent, request.flight.engine.name) == request.flight.engine.name
            world.run(0.2)
        world.run(1)
    assert len(set(homes.values())) == 4


def test_replicas_do_not_each_fill_a_cache_and_the_older_turn_gets_the_room():
    world = World(SETTINGS, kv_tokens=100_000)
    world.token_s = 1.5e-4
    first, second = world.nodes
    for agent, lasts_s in enumerate([5, 50, 50]):
        turn(first, agent, lasts_s)
    world.run(0.2)
    older = turn(second, "older", 50)
    world.run(0.2)
    younger = turn(first, "younger", 50)
    world.run(2)
    assert (older.stage, younger.stage) == (WAITING, WAITING)
    world.run(10)
    assert (older.stage, younger.stage) == (RUNNING, WAITING)


def test_the_turns_of_a_replica_that_has_died_hold_no_room():
    world = World(SETTINGS, kv_tokens=100_000)
    dead, survivor = world.nodes
    for agent in range(3):
        turn(dead, agent, 500)
    world.run(0.2)
    waiter = turn(survivor, "waiter", 500)
    assert waiter.stage is WAITING
    dead.paused_until_s = 1e9
    world.run(30)
    assert waiter.stage is RUNNING
