"""The ranges that engines are drawn from."""

import math
from random import Random
from typing import Any, NamedTuple

from benchmarks.grid.cell import UNLIMITED_SLOTS, Traffic
from tidegate.sim.profile import Profile

STEP_S = (0.005, 0.1)
PREFILL_TOKENS_PER_S = (300, 100_000)
MIXED_SHARE = 0.2
MIXED_SPEED_RATIO = (1 / 3, 3)


class Kind(NamedTuple):
    name: str
    weight: float
    slots: tuple[int, int]
    unlimited_share: float
    traits: dict[str, Any]


REPORTING = (
    Kind("vllm", 5, (1, 256), 0.3, {"dialect": "vllm"}),
    Kind("vllm", 1, (1, 256), 0, {"dialect": "vllm", "slots_known": True}),
    Kind("tidegate", 1.5, (1, 256), 0.3, {"dialect": "tidegate"}),
    Kind("llama-server", 2.5, (1, 64), 0, {"dialect": "llama-server", "heeds_priority": False}),
)
SILENT = (
    Kind("ollama", 3.5, (1, 32), 0, {"dialect": "openai", "heeds_priority": False}),
    Kind("silent", 2.5, (1, 256), 0.4, {"dialect": "openai"}),
    Kind("silent", 1.5, (1, 256), 0, {"dialect": "openai", "slots_known": True, "heeds_priority": False}),
    Kind("hosted", 2.5, (4, 256), 0, {"dialect": "openai", "hosted": True, "heeds_priority": False}),
)


class Speed(NamedTuple):
    step_s: float
    prefill_tokens_per_s: float


def log_uniform(rng: Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def log_uniform_count(rng: Random, low: int, high: int) -> int:
    return int(log_uniform(rng, low, high + 1))


def draw_kinds(rng: Random, reports: bool) -> list[Kind]:
    """One kind, or two for a mixed fleet."""
    kinds = REPORTING if reports else SILENT
    return rng.choices(kinds, [kind.weight for kind in kinds], k=2 if rng.random() < MIXED_SHARE else 1)


def draw_speeds(rng: Random, count: int) -> list[Speed]:
    """The engines of one fleet serve one model, so their speeds are not far apart."""

    def near(value: float, low: float, high: float) -> float:
        return min(max(value * log_uniform(rng, *MIXED_SPEED_RATIO), low), high)

    first = Speed(log_uniform(rng, *STEP_S), log_uniform(rng, *PREFILL_TOKENS_PER_S))
    second = Speed(near(first.step_s, *STEP_S), near(first.prefill_tokens_per_s, *PREFILL_TOKENS_PER_S))
    return [first, second][:count]


def draw_profile(rng: Random, kind: Kind, speed: Speed, traffic: Traffic) -> Profile:
    step_s, token_s = speed.step_s, 1 / speed.prefill_tokens_per_s
    hosted = kind.traits.get("hosted", False)
    longest_tokens = traffic.longest_prompt_tokens + traffic.answers.longest_tokens
    return Profile(
        version=1,
        name=kind.name,
        step_s=step_s,
        prefill_token_s=token_s,
        # A decoded token costs at least the arithmetic of a prompt's.
        sequence_s=max(token_s, step_s * log_uniform(rng, 0.002, 0.2)),
        context_token_s=step_s * log_uniform(rng, 1e-6, 3e-5),
        # At so many tokens of context, attention doubles the cost of the next.
        attention_s=token_s / log_uniform(rng, 8000, 80_000),
        kv_tokens=round(longest_tokens * log_uniform(rng, 2, 500)) + (traffic.max_output_tokens or 0),
        max_sequences=(
            UNLIMITED_SLOTS if rng.random() < kind.unlimited_share else log_uniform_count(rng, *kind.slots)
        ),
        step_tokens=log_uniform_count(rng, 512, 8192),
        event_tokens=log_uniform_count(rng, 2, 8) if rng.random() < (0.5 if hosted else 0.15) else 1,
        latency_s=log_uniform(rng, 0.1, 1) if hosted else 0.0,
        **kind.traits,
    )
