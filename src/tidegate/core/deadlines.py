"""When a request has to start, and when one that is refused should come back."""

import math
from random import Random

from tidegate.core.models import Model
from tidegate.core.pacing import ESTIMATE_MARGIN
from tidegate.core.request import Request

OUTSIZE_SHARE = 0.8  # a prompt that alone takes more of its target has no time to wait in
# A queue is allowed to hold this share of the target. The rest is for the prefill, so that long
# prompts make it as often as short ones, and for the forecast's error.
QUEUE_SHARE = 0.3
RETRY_AFTER_RANGE_S = (0.5, 60.0)  # OpenAI's clients obey no longer hint
UNKNOWN_DRAIN_S = 1.0
RETRY_JITTER = 0.5


def set_deadline(request: Request, model: Model, uncached_tokens: int) -> None:
    if request.ttft_target_s is None:
        return
    prefill_s = uncached_tokens * model.prefill_token_s.value * ESTIMATE_MARGIN
    request.outsize = prefill_s > request.ttft_target_s * OUTSIZE_SHARE
    request.start_by_s = (
        math.inf if request.outsize else request.arrival_s + request.ttft_target_s - prefill_s
    )


def waits_too_long(request: Request, wait_s: float | None, floods: bool) -> bool:
    """A tenant that is not the one to fill the queue may use twice the time."""
    if request.ttft_target_s is None or wait_s is None:
        return False
    return wait_s > request.ttft_target_s * QUEUE_SHARE * (1 if floods else 2)


def retry_after_s(drain_s: float | None, rng: Random) -> float:
    least_s, most_s = RETRY_AFTER_RANGE_S
    wait_s = max(least_s, UNKNOWN_DRAIN_S if drain_s is None else drain_s)
    return min(wait_s, most_s / (1 + RETRY_JITTER)) * (1 + RETRY_JITTER * rng.random())
