"""A model beside its fallback, and chat beside batch work, in virtual time."""

from benchmarks.front_door.overflow import SLOW, Case, measure
from tests.sim.paced import TARGETS, chats, select, share_in_time, simulation


def test_with_an_ample_fallback_nearly_all_is_in_time_and_the_first_model_stays_full():
    in_time, kept, overflowed = measure(Case(SLOW, 4, 500, True, 7, 200), seed=7)
    assert in_time > 0.97 and kept > 0.93 and overflowed < 0.02


def test_batch_work_leaves_chat_a_slot_of_an_engine_whose_limit_is_hidden():
    lines = chats(3, 400, seed=1, batch=True, stream=False, tenant="night")
    results = simulation(SLOW, chats(0.5, 400, tenant="day") + lines, **TARGETS).run()
    assert share_in_time(select(results, 100, tenant="day")) > 0.95
