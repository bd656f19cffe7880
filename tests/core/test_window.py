"""What late answers teach about an engine that neither streams nor reports load."""

from tests.core.world import World

WHOLE = {"tokens": 10, "stream": False, "ttft_target_s": 2.0, "tpot_target_s": 0.1}
LATE_S = 5.0


def window_after_a_late_round(together, late, **fields):
    world = World()
    requests = [world.send(**WHOLE | fields) for _ in range(together)]
    world.advance(LATE_S)
    for request in requests[:late]:
        world.finish(request)
    return world.engines[0].decode.window.sequences


def test_late_answers_narrow_the_window():
    assert 10 <= window_after_a_late_round(together=20, late=3) < 20


def test_a_single_late_answer_does_not():
    assert window_after_a_late_round(together=20, late=1) > 20


def test_an_engine_that_is_late_even_alone_is_not_throttled():
    world = World()
    for _ in range(5):
        request = world.send(**WHOLE)
        request.flight.output_tokens = 1000
        world.advance(102.0)
        world.finish(request)
    assert world.engines[0].decode.window.sequences > 20
