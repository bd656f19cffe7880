"""Traffic from which pacing learns what an engine costs."""

from tidegate.core.types.outcomes import Usage

TARGETS = {"ttft_target_s": 2.0, "tpot_target_s": 0.1}
STEP_S = 0.02
ANSWER_TOKENS = 20
_ROUNDS = ((10,), (10_000,), (1000, 4000), (10,) * 6, (500, 500, 3000)) * 2


def teach(world, token_s=1e-4, sequence_s=0.0, prompt_scale=1, step_s=STEP_S):
    """Each engine serves prompts alone and together. They stall each other, and sequences lengthen a step."""
    for engine in world.engines:
        for prompts in _ROUNDS:
            for tokens in prompts:
                world.send(tokens=tokens * prompt_scale, pinned_engine=engine.name)
            while running := world.running(engine):
                _step(world, running, token_s, sequence_s, step_s)


def _step(world, running, token_s, sequence_s, step_s):
    streams = [request for request in running if request.first_token_s is not None]
    read = [request for request in running if request.first_token_s is None][:1]
    prompt_s = sum(request.prompt_tokens for request in read) * token_s
    world.now += step_s + sequence_s * (len(running) - 1) + prompt_s
    for request in streams + read:
        world.emit(request)
        if request.flight.events == ANSWER_TOKENS:
            world.finish(request, usage=Usage(request.prompt_tokens, ANSWER_TOKENS))


def start_stream(world, **fields):
    request = world.send(**{"tokens": 10} | TARGETS | fields)
    world.now += STEP_S
    world.emit(request)
    return request
