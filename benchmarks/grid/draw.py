"""Draws a cell from a seed."""

import math
from random import Random
from typing import NamedTuple, get_args

from msgspec import structs

from benchmarks.grid.capacity import Capacity, capacity, mean_answer_tokens, mean_context_tokens
from benchmarks.grid.cell import BULK, QUIET, URGENT, Cell, Lengths, Schedule, Targets, Traffic, TrafficKind
from benchmarks.grid.engines import (
    Kind,
    draw_kinds,
    draw_profile,
    draw_speeds,
    log_uniform,
    log_uniform_count,
)
from benchmarks.grid.traffic import BLOCK_TOKENS, decode_allowance_s, prefix_count
from tidegate.sim.profile import Profile

LOAD = (0.5, 5)
ENGINES = (1, 32)
GAP_TARGET_STEPS = (1.2, 15)
FIRST_TOKEN_TARGET_PREFILLS = (2, 20)
NO_TARGETS_SHARE = 0.2  # of the cells whose tenants need none
SIGNAL_WEIGHTS = {(True, True): 2, (True, False): 1, (False, True): 1, (False, False): 1}  # streams, reports
LONG_PROMPT_DEVIATIONS = 2.33  # one prompt in a hundred would be longer

SCORED_REQUESTS = 700
SCORED_LIFETIMES, LEAST_SCORED_S = 8, 15.0
MOST_SCORED_LIFETIMES = 24
WARM_UP_LIFETIMES, LEAST_WARM_UP_S = 3, 5.0
USUAL_WORK, MOST_WORK = 0.7, 1.6  # roughly seconds of CPU: a fleet shrinks to the first, if it can


class Outline(NamedTuple):
    """What a redraw keeps, so that redraws favour no kind of cell."""

    seed: int
    kinds: list[Kind]
    engines: int
    streams: bool
    reports: bool
    traffic_kind: TrafficKind
    has_targets: bool
    load: float


def draw_cell(seed: int, stretch: float = 1.0) -> Cell:
    """`stretch` makes the same cell score so many times as long, which leaves less to chance."""
    rng = Random(f"cell {seed}")
    ((streams, reports),) = rng.choices(list(SIGNAL_WEIGHTS), list(SIGNAL_WEIGHTS.values()))
    traffic_kind = rng.choice(get_args(TrafficKind))
    has_targets = traffic_kind == "tenants" or rng.random() >= NO_TARGETS_SHARE
    kinds = draw_kinds(rng, reports)
    engines = max(len(kinds), log_uniform_count(rng, *ENGINES))
    load = log_uniform(rng, *LOAD)
    outline = Outline(seed, kinds, engines, streams, reports, traffic_kind, has_targets, load)
    while (cell := _fill_in(rng, outline)) is None:
        pass
    schedule = structs.replace(cell.schedule, scored_s=cell.schedule.scored_s * stretch)
    return structs.replace(cell, schedule=schedule)


def _fill_in(rng: Random, outline: Outline) -> Cell | None:
    """None if an idle fleet would fail it, or if it is too much work to run."""
    speeds = draw_speeds(rng, len(outline.kinds))
    traffic = _draw_traffic(rng, outline, min(speed.prefill_tokens_per_s for speed in speeds))
    profiles = tuple(
        draw_profile(rng, kind, speed, traffic) for kind, speed in zip(outline.kinds, speeds, strict=True)
    )
    targets = _draw_targets(rng, profiles, traffic) if outline.has_targets else {}
    tightest_gap_s = min((each.gap_s for each in targets.values()), default=math.inf)
    longest_tokens = traffic.longest_prompt_tokens + traffic.answers.longest_tokens
    if any(profile.lone_step_s(longest_tokens) > tightest_gap_s for profile in profiles):
        return None
    capacities = [capacity(profile, traffic, tightest_gap_s) for profile in profiles]
    slowest_answer_s = max(
        profile.lone_first_token_s(traffic.longest_prompt_tokens)
        + traffic.answers.longest_tokens * each.gap_s
        for profile, each in zip(profiles, capacities, strict=True)
    )
    burst_lifetimes = (log_uniform(rng, 1, 4), log_uniform(rng, 2, 30)) if traffic.kind == "bursts" else None
    for engines in range(outline.engines, len(profiles) - 1, -1):
        fleet = [capacities[index % len(capacities)] for index in range(engines)]
        cell = Cell(
            seed=outline.seed,
            profiles=profiles,
            engines=engines,
            reports=outline.reports,
            traffic=traffic,
            targets=targets,
            load=outline.load,
            schedule=_plan(outline.load, fleet, traffic, targets, burst_lifetimes),
            slowest_answer_s=slowest_answer_s,
        )
        if _work(cell, fleet) <= (MOST_WORK if engines == len(profiles) else USUAL_WORK):
            return cell
    return None


def _draw_traffic(rng: Random, outline: Outline, prefill_tokens_per_s: float) -> Traffic:
    kind = outline.traffic_kind
    shared = kind == "shared"
    median_tokens = log_uniform(rng, 50, 400) if shared else log_uniform(rng, 100, 3000)
    median_tokens, spread = min(median_tokens, 1.5 * prefill_tokens_per_s), rng.uniform(0.3, 1.0)
    prompts = Lengths(
        round(median_tokens), spread, round(median_tokens * math.exp(spread * LONG_PROMPT_DEVIATIONS))
    )
    answer_tokens = log_uniform_count(rng, 20, 100)
    answers = Lengths(answer_tokens, rng.uniform(0.3, 0.7), min(3 * answer_tokens, 250))
    loose_bound_tokens = round(answers.longest_tokens * log_uniform(rng, 1.5, 16))
    prefix_tokens = min(log_uniform(rng, 2000, 20_000), 6 * prefill_tokens_per_s)
    return Traffic(
        kind=kind,
        streams=outline.streams,
        prompts=prompts,
        answers=answers,
        max_output_tokens=rng.choice((None, loose_bound_tokens)),
        prefix_tokens=int(prefix_tokens // BLOCK_TOKENS) * BLOCK_TOKENS if shared else 0,
        prefixes_per_engine=log_uniform(rng, 0.5, 6) if shared else 0.0,
        embedding_share=log_uniform(rng, 0.05, 0.6) if kind == "embeddings" else 0.0,
    )


def _draw_targets(rng: Random, profiles: tuple[Profile, ...], traffic: Traffic) -> dict[str, Targets]:
    """They are multiples of what the slower engine needs."""
    prefill_s = max(profile.lone_first_token_s(traffic.longest_prompt_tokens) for profile in profiles)
    step_s = max(profile.lone_step_s(mean_context_tokens(traffic)) for profile in profiles)

    def draw() -> Targets:
        first_token_s = prefill_s * log_uniform(rng, *FIRST_TOKEN_TARGET_PREFILLS)
        return Targets(first_token_s, step_s * log_uniform(rng, *GAP_TARGET_STEPS))

    general = draw()
    own = {tenant: draw() if traffic.kind == "tenants" else general for tenant in (URGENT, QUIET)}
    return {BULK: general, **own}


def _plan(
    load: float,
    fleet: list[Capacity],
    traffic: Traffic,
    targets: dict[str, Targets],
    burst_lifetimes: tuple[float, float] | None,
) -> Schedule:
    capacity_per_s = sum(each.requests_per_s for each in fleet)
    requests_per_s = load * capacity_per_s
    # A lifetime is a request's time on an engine, and half the longest wait that leaves it in time.
    lifetime_s = sum(each.sequences for each in fleet) / capacity_per_s
    if targets:
        longest_wait_s = targets[BULK].first_token_s
        if not traffic.streams:  # it may also wait for the time that its tokens do not need
            allowance_s = decode_allowance_s(targets[BULK], traffic.answers.median_tokens)
            longest_wait_s += max(0, allowance_s - lifetime_s)
        lifetime_s += longest_wait_s / 2
    caches_fill_s = 3 * prefix_count(traffic.prefixes_per_engine, len(fleet)) / capacity_per_s
    # Under overload most requests are refused, and it is the served ones that must outweigh chance.
    enough_requests_s = max(SCORED_REQUESTS / requests_per_s, SCORED_REQUESTS / 2 / capacity_per_s)
    # Just above capacity a queue grows slowly, and a short run would end before it is too long.
    growing_lifetimes = min(3 / (load - 1), MOST_SCORED_LIFETIMES) if targets and load > 1 else 0
    scored_lifetimes = max(SCORED_LIFETIMES, 0 if burst_lifetimes else growing_lifetimes)
    return Schedule(
        requests_per_s=requests_per_s,
        warm_up_s=max(WARM_UP_LIFETIMES * lifetime_s, LEAST_WARM_UP_S, caches_fill_s, enough_requests_s / 10),
        scored_s=max(scored_lifetimes * lifetime_s, LEAST_SCORED_S, enough_requests_s),
        cool_down_s=lifetime_s,
        burst_s=burst_lifetimes[0] * lifetime_s if burst_lifetimes else None,
        silence_s=burst_lifetimes[1] * lifetime_s if burst_lifetimes else 0.0,
    )


def _work(cell: Cell, fleet: list[Capacity]) -> float:
    """A guess at a run's CPU seconds, from counts alone, so that every machine draws the same cells."""
    schedule = cell.schedule
    requests = schedule.requests_per_s * schedule.busy_s
    served = requests / max(1, cell.load)
    flushes_per_token = min(1, max(each.gap_s for each in fleet) / 0.05)
    flushes = served * mean_answer_tokens(cell.traffic) * flushes_per_token
    engine_flushes = flushes * len(fleet) / sum(each.sequences for each in fleet)
    return (
        requests * 60e-6
        + served * 150e-6
        + flushes * (2e-6 if cell.traffic.streams else 0.6e-6)
        + engine_flushes * 8e-6
        + schedule.busy_s * (400e-6 + 100e-6 * cell.engines)  # ticks and probes
    )
