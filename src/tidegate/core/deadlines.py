"""When a request has to start, and when one that is refused should come back."""

import math
from random import Random

from tidegate.core.lanes import Lane, Lanes
from tidegate.core.models import Model
from tidegate.core.request import Request

OUTSIZE_SHARE = 0.8  # a prompt that alone takes more of its target has no time to wait in
# A queue is allowed to hold this share of the target. The rest is for the prefill, so that long
# prompts make it as often as short ones, and for the forecast's error.
QUEUE_SHARE = 0.15
RETRY_AFTER_RANGE_S = (0.5, 60.0)  # OpenAI's clients obey no longer hint
UNKNOWN_DRAIN_S = 1.0
RETRY_JITTER = 0.5


def set_deadline(request: Request, model: Model, uncached_tokens: int) -> None:
    if request.ttft_target_s is None:
        return
    prefill_s = uncached_tokens * model.prefill_token_s.value
    request.outsize = prefill_s > request.ttft_target_s * OUTSIZE_SHARE
    request.start_by_s = math.inf if request.outsize else request.first_token_due_s - prefill_s


def waits_too_long(request: Request, lanes: Lanes, own: Lane | None) -> bool:
    """A tenant above its share is held to a short queue. Any other is refused only if it would be late."""
    if request.ttft_target_s is None:
        return False
    forecast = lanes.forecast
    floods = forecast.note_offer(request) > lanes.fair_part(request, own)
    ahead_tokens, crowd_tokens = lanes.tokens_ahead(request, own)
    wait_s = forecast.seconds_to_drain(ahead_tokens) or 0.0
    standing_s = wait_s if floods else forecast.seconds_to_drain(crowd_tokens) or 0.0
    return wait_s > request.ttft_target_s or standing_s > request.ttft_target_s * QUEUE_SHARE


def expected_wait_s(request: Request, lanes: Lanes, own: Lane | None) -> float | None:
    return lanes.forecast.seconds_to_drain(lanes.tokens_ahead(request, own)[0])


def retry_after_s(drain_s: float | None, rng: Random) -> float:
    least_s, most_s = RETRY_AFTER_RANGE_S
    wait_s = max(least_s, UNKNOWN_DRAIN_S if drain_s is None else drain_s)
    return min(wait_s, most_s / (1 + RETRY_JITTER)) * (1 + RETRY_JITTER * rng.random())
