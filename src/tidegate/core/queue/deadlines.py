"""When a request has to start, and when one that is refused should come back."""

import math
from random import Random

from tidegate.core.queue.lanes import Lane, Lanes
from tidegate.core.types.ticket import Ticket

OVERSIZED_SHARE = 0.8  # a prompt that alone takes more of its target has no time to wait in
# A queue is allowed to hold this share of the target. The rest is for the prefill, so that long
# prompts make it as often as short ones, and for the forecast's error.
QUEUE_SHARE = 0.15
RETRY_AFTER_RANGE_S = (0.5, 60.0)  # OpenAI's clients obey no longer hint
UNKNOWN_DRAIN_S = 1.0
RETRY_JITTER = 0.5


def set_deadline(ticket: Ticket, target_s: float, uncached_tokens: int) -> None:
    prefill_s = uncached_tokens * ticket.model.prefill_token_s.value
    ticket.oversized = prefill_s > target_s * OVERSIZED_SHARE
    ticket.start_by_s = math.inf if ticket.oversized else ticket.first_token_due_s - prefill_s


def waits_too_long(ticket: Ticket, target_s: float, lanes: Lanes, own: Lane | None) -> bool:
    """A tenant above its share is held to a short queue. Any other is refused only if it would be late."""
    forecast = lanes.forecast
    floods = forecast.offered_fraction(ticket) > lanes.fair_fraction(ticket, own)
    ahead_tokens, one_round_tokens = lanes.tokens_ahead(ticket.level, own)
    wait_s = forecast.seconds_to_drain(ahead_tokens) or 0.0
    standing_s = wait_s if floods else forecast.seconds_to_drain(one_round_tokens) or 0.0
    return wait_s > target_s or standing_s > target_s * QUEUE_SHARE


def expected_wait_s(ticket: Ticket, lanes: Lanes, own: Lane | None) -> float | None:
    return lanes.forecast.seconds_to_drain(lanes.tokens_ahead(ticket.level, own)[0])


def retry_after_s(drain_s: float | None, rng: Random) -> float:
    least_s, most_s = RETRY_AFTER_RANGE_S
    wait_s = max(least_s, UNKNOWN_DRAIN_S if drain_s is None else drain_s)
    return min(wait_s, most_s / (1 + RETRY_JITTER)) * (1 + RETRY_JITTER * rng.random())
