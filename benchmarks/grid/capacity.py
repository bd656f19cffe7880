"""What one engine can serve in time at its best: always full, with an even flow, and no time lost.

It is computed from the profile alone. Chance makes any real gateway reach somewhat less.
"""

import math
from functools import lru_cache
from statistics import NormalDist, fmean
from typing import NamedTuple

from benchmarks.grid.cell import Lengths, Traffic
from benchmarks.grid.traffic import tokens_at
from tidegate.sim.profile import Profile

_DEVIATIONS = [NormalDist().inv_cdf((index + 0.5) / 32) for index in range(32)]
PREFIX_KV_SHARE = 0.5  # of a cache, which keeps prefixes while the rest serves running requests


class Capacity(NamedTuple):
    requests_per_s: float
    sequences: int
    gap_s: float


@lru_cache(maxsize=16)
def _quantiles(lengths: Lengths) -> list[int]:
    return [tokens_at(lengths, deviation) for deviation in _DEVIATIONS]


def mean_answer_tokens(traffic: Traffic) -> float:
    """Embeddings count as answers of none."""
    return fmean(_quantiles(traffic.answers)) * (1 - traffic.embedding_share)


def mean_context_tokens(traffic: Traffic) -> float:
    return traffic.prefix_tokens + fmean(_quantiles(traffic.prompts)) + fmean(_quantiles(traffic.answers)) / 2


def capacity(profile: Profile, traffic: Traffic, gap_target_s: float = math.inf) -> Capacity:
    prompts = [traffic.prefix_tokens + tokens for tokens in _quantiles(traffic.prompts)]
    context_tokens = mean_context_tokens(traffic)
    steps = mean_answer_tokens(traffic) + traffic.embedding_share
    if profile.hosted:
        gap_s = profile.lone_step_s(context_tokens)
        answer_s = fmean(map(profile.lone_first_token_s, prompts)) + (steps - 1) * gap_s
        return Capacity(profile.max_sequences / answer_s, profile.max_sequences, gap_s)

    # At best each prefix has one engine, which keeps it and stores it once.
    own_prefix_tokens = traffic.prefix_tokens * max(1, traffic.prefixes_per_engine)
    kept_tokens = min(own_prefix_tokens, profile.kv_tokens * PREFIX_KV_SHARE)
    hit_share = kept_tokens / own_prefix_tokens if own_prefix_tokens else 0.0
    prefill_s = fmean(
        hit_share * profile.chunk_s(traffic.prefix_tokens, tokens)
        + (1 - hit_share) * profile.chunk_s(0, tokens)
        for tokens in prompts
    )
    private_tokens = context_tokens - hit_share * traffic.prefix_tokens + profile.block_tokens / 2
    most_sequences = min(profile.max_sequences, int((profile.kv_tokens - kept_tokens) / private_tokens))
    # Each sequence adds its decoding to a step, and its prefill spread over its steps.
    sequence_s = profile.sequence_s + profile.context_token_s * context_tokens + prefill_s / steps
    # A stream is not stalled by its own prefill.
    room_s = gap_target_s - profile.step_s + prefill_s / steps
    sequences = max(1, int(min(most_sequences, room_s / sequence_s)))
    gap_s = profile.step_s + sequences * sequence_s
    return Capacity(sequences / (gap_s * steps), sequences, gap_s)
