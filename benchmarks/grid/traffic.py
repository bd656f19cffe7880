"""A cell's requests. Every contender gets the same ones."""

import math
from itertools import count, islice
from random import Random

from benchmarks.grid.cell import BULK, QUIET, URGENT, Cell, Lengths, Targets
from tidegate.sim.traces.rows import Row

TENANT_SHARES = {URGENT: 0.1, QUIET: 0.1, BULK: 0.8}
BLOCK_TOKENS = 256  # about the kilobyte of text that the gateway hashes at a time
GRACE_TOKENS = 16  # a shorter answer gets the time of this many
PATIENCE_RATIO = 3  # a client hangs up after so many times what its answer should take
USUAL_QUEUE_TIMEOUT_S = 60.0  # without targets, clients allow for it, and the capped proxy keeps to it


def tokens_at(lengths: Lengths, deviation: float) -> int:
    tokens = round(lengths.median_tokens * math.exp(lengths.spread * deviation))
    return min(max(tokens, 2), lengths.longest_tokens)


def decode_allowance_s(targets: Targets, output_tokens: int) -> float:
    return targets.gap_s * max(output_tokens - 1, GRACE_TOKENS)


def prefix_count(prefixes_per_engine: float, engines: int) -> int:
    return math.ceil(prefixes_per_engine * engines)


def make_rows(cell: Cell) -> list[Row]:
    """Poisson arrivals, each with a tenant and lengths of its own."""
    rng, traffic, schedule = Random(f"traffic {cell.seed}"), cell.traffic, cell.schedule
    tenants, shares = list(TENANT_SHARES), list(TENANT_SHARES.values())
    block_ids = count()
    prefixes = [
        tuple(islice(block_ids, traffic.prefix_tokens // BLOCK_TOKENS))
        for _ in range(prefix_count(traffic.prefixes_per_engine, cell.engines))
    ]
    rows: list[Row] = []
    busy_s = 0.0
    while busy_s < schedule.busy_s:
        arrival_s = schedule.clock_s(busy_s)
        (tenant,) = rng.choices(tenants, shares)
        own_tokens = tokens_at(traffic.prompts, rng.gauss(0, 1))
        embeds = rng.random() < traffic.embedding_share
        output_tokens = 0 if embeds else tokens_at(traffic.answers, rng.gauss(0, 1))
        blocks = (*rng.choice(prefixes), *islice(block_ids, own_tokens // BLOCK_TOKENS)) if prefixes else ()
        rows.append(
            Row(
                arrival_s,
                traffic.prefix_tokens + own_tokens,
                output_tokens,
                blocks,
                BLOCK_TOKENS,
                tenant=tenant,
                priority=0 if tenant == URGENT else 1,
                stream=traffic.streams and not embeds,
                max_output_tokens=0 if embeds else traffic.max_output_tokens,
                leaves_after_s=_patience_s(cell, tenant, output_tokens, arrival_s),
            )
        )
        busy_s += rng.expovariate(schedule.requests_per_s)
    return rows


def _patience_s(cell: Cell, tenant: str, output_tokens: int, arrival_s: float) -> float:
    if targets := cell.targets.get(tenant):
        return PATIENCE_RATIO * (targets.first_token_s + decode_allowance_s(targets, output_tokens))
    # What completes after the end does not count, so all clients leave then.
    until_end_s = cell.schedule.clock_s(cell.schedule.busy_s) - arrival_s
    return min(USUAL_QUEUE_TIMEOUT_S + PATIENCE_RATIO * cell.slowest_answer_s, until_end_s)
