"""The figures of a run. `--json` prints them as they are named here."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean, median
from typing import NamedTuple

from msgspec import Struct

from tidegate.core.types.outcomes import Outcome
from tidegate.sim.results import Result

IN_TIME, LATE = "in_time", "late"


class Spread(Struct):
    mean: float
    p50: float
    p90: float
    p99: float


class TenantSummary(Struct):
    requests: int
    in_time: float
    good_tokens_s: float
    endings: dict[str, int]


class Summary(Struct, kw_only=True):
    name: str
    requests: int  # every row; the other figures leave out a warm-up
    seconds: float  # the divisor of `good_requests_s` and `good_tokens_s`
    last_end_s: float  # since the first arrival
    offered_requests_s: float
    offered_tokens_s: float
    good_requests_s: float
    good_tokens_s: float
    in_time: float
    refused: float
    late_or_lost: float
    longest_tenth_in_time: float
    cached: float | None  # the share of completed prompts' tokens
    ttft_ms: Spread | None
    tpot_ms: Spread | None
    refusal_ms: Spread | None
    endings: dict[str, int]
    tenants: dict[str, TenantSummary]


class Run(NamedTuple):
    summary: Summary
    results: list[Result]


def ending(result: Result) -> str:
    if result.outcome is Outcome.COMPLETED:
        return IN_TIME if result.in_time else LATE
    return f"{result.outcome}:{result.reason}" if result.reason else result.outcome.value


def good_tokens(result: Result) -> int:
    return result.row.prompt_tokens + result.output_tokens if result.in_time else 0


def offered_tokens(result: Result) -> int:
    return result.row.prompt_tokens + result.row.output_tokens


def summarize(name: str, results: list[Result], warm_up_s: float = 0.0) -> Summary:
    scored = [result for result in results if result.row.arrival_s >= warm_up_s]
    arriving_s = max(result.row.arrival_s for result in scored) - warm_up_s
    seconds = max(arriving_s, _serving_s(scored, warm_up_s)) or 1.0
    completed = [result for result in scored if result.outcome is Outcome.COMPLETED]
    refused = [result for result in scored if result.outcome is Outcome.REFUSED]
    good = sum(result.in_time for result in scored)
    by_length = sorted(scored, key=lambda result: (result.row.prompt_tokens, result.row.arrival_s))
    by_tenant = defaultdict(list)
    for result in scored:
        by_tenant[result.row.tenant].append(result)
    return Summary(
        name=name,
        requests=len(results),
        seconds=round(seconds, 3),
        last_end_s=round(max(result.row.arrival_s + result.end_s for result in results), 3),
        offered_requests_s=_ratio(len(scored), arriving_s or seconds),
        offered_tokens_s=_ratio(sum(map(offered_tokens, scored)), arriving_s or seconds),
        good_requests_s=_ratio(good, seconds),
        good_tokens_s=_ratio(sum(map(good_tokens, scored)), seconds),
        in_time=_share_in_time(scored),
        refused=_ratio(len(refused), len(scored)),
        late_or_lost=_ratio(len(scored) - good - len(refused), len(scored)),
        longest_tenth_in_time=_share_in_time(by_length[-len(scored) // 10 :]),
        cached=cached_share(completed),
        ttft_ms=spread_ms([result.first_token_s for result in scored]),
        tpot_ms=spread_ms([result.tpot_s for result in completed]),
        refusal_ms=spread_ms([result.end_s for result in refused]),
        endings=count_endings(scored),
        tenants={
            tenant: TenantSummary(
                len(own), _share_in_time(own), _ratio(sum(map(good_tokens, own)), seconds), count_endings(own)
            )
            for tenant, own in sorted(by_tenant.items())
        },
    )


def _serving_s(results: list[Result], from_s: float) -> float:
    """How long serving took: until the last good request started, and at least one median answer.

    Dividing by the time of arrivals alone would overstate the goodput of a backlog or of a single burst.
    """
    good = [result for result in results if result.in_time]
    if not good:
        return 0.0
    last_start_s = max(result.row.arrival_s + result.started_s for result in good)
    return max(last_start_s - from_s, median(result.end_s for result in good))


def _ratio(part: float, whole: float) -> float:
    return round(part / whole, 4)


def _share_in_time(results: list[Result]) -> float:
    return _ratio(sum(result.in_time for result in results), len(results))


def cached_share(results: list[Result]) -> float | None:
    known = [
        (each.cached_tokens, each.row.prompt_tokens) for each in results if each.cached_tokens is not None
    ]
    return _ratio(*map(sum, zip(*known, strict=True))) if known else None


def count_endings(results: list[Result]) -> dict[str, int]:
    return dict(sorted(Counter(map(ending, results)).items()))


def spread_ms(seconds: Iterable[float | None]) -> Spread | None:
    known = sorted(each * 1000 for each in seconds if each is not None)
    if not known:
        return None
    percentiles = [known[len(known) * percent // 100] for percent in (50, 90, 99)]
    return Spread(*(round(value, 2) for value in (fmean(known), *percentiles)))
