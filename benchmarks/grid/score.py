"""The one judge of all contenders. It knows only the requests, and when their tokens came."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from benchmarks.grid.cell import QUIET, URGENT, Cell
from benchmarks.grid.traffic import decode_allowance_s
from tidegate.sim.traces.rows import Row

_ROUNDING_S = 1e-6


class Ending(NamedTuple):
    """Its times count from its arrival."""

    row: Row
    completed: bool
    refused: bool
    first_token_s: float | None
    end_s: float


class Score(Struct, frozen=True, kw_only=True):
    """`in_time`, `refused` and `late` are shares that add up to 1. What was given up counts as late."""

    requests: int
    good_tokens: int  # prompts and answers of the requests in time
    in_time: float
    refused: float
    late: float
    urgent_in_time: float
    quiet_in_time: float


def score(cell: Cell, endings: Iterable[Ending]) -> Score:
    scored = _in_window(cell, endings)
    good = [ending.row for ending in scored if is_in_time(cell, ending)]
    refused = sum(ending.refused for ending in scored)

    def share_in_time(tenant: str) -> float:
        sent = sum(ending.row.tenant == tenant for ending in scored)
        return sum(row.tenant == tenant for row in good) / max(1, sent)

    requests = max(1, len(scored))
    return Score(
        requests=len(scored),
        good_tokens=sum(row.prompt_tokens + row.output_tokens for row in good),
        in_time=len(good) / requests,
        refused=refused / requests,
        late=(requests - len(good) - refused) / requests,
        urgent_in_time=share_in_time(URGENT),
        quiet_in_time=share_in_time(QUIET),
    )


def is_in_time(cell: Cell, ending: Ending) -> bool:
    row, targets = ending.row, cell.targets.get(ending.row.tenant)
    if not ending.completed or targets is None:
        return ending.completed
    # An answer that does not stream gets the sum of both targets.
    seen_s = ending.first_token_s if row.stream else None
    first_token_s = targets.first_token_s if seen_s is None else seen_s
    decode_s = ending.end_s - first_token_s
    return first_token_s <= targets.first_token_s and decode_s <= decode_allowance_s(
        targets, row.output_tokens
    )


def _in_window(cell: Cell, endings: Iterable[Ending]) -> list[Ending]:
    schedule = cell.schedule
    from_s = schedule.clock_s(schedule.warm_up_s)
    if cell.targets:
        until_s = schedule.clock_s(schedule.warm_up_s + schedule.scored_s)
        return [ending for ending in endings if from_s <= ending.row.arrival_s < until_s]
    # Without targets a queue could hold anything for later, so requests count by when they ended.
    # One that the end of the run cut off counts only if it had had time enough.
    until_s = schedule.clock_s(schedule.busy_s) - _ROUNDING_S
    return [
        ending
        for ending in endings
        if (ended_s := ending.row.arrival_s + ending.end_s) >= from_s
        and (ended_s < until_s or ending.end_s > cell.slowest_answer_s)
    ]
