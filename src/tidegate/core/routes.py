"""A route is a model and the buckets that fit. It places requests, and its waiters stand in lanes."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from tidegate.core.engine import Engine
from tidegate.core.lanes import Lanes
from tidegate.core.models import Model
from tidegate.core.policies.contract import Pick
from tidegate.core.pool import Pool

if TYPE_CHECKING:
    from tidegate.core.request import Request

CAUSES_SAMPLED = 8  # of each pool, so that a refusal costs the same in any fleet


class Stages(NamedTuple):
    """One bucket's pools: the one that answers, and in a pair the one that reads the prompt."""

    answer: Pool
    prefill: Pool | None


class Placement(Struct):
    engine: Engine
    prefill_engine: Engine | None
    why: str


@dataclass(eq=False)
class Route:
    model: Model
    buckets: list[Stages]
    pinned_engine: str | None
    lanes: Lanes = field(default_factory=Lanes)

    def __post_init__(self) -> None:
        self.pools = [pool for stages in self.buckets for pool in stages if pool is not None]

    def has_engine(self) -> bool:
        return any(
            answer.members and (prefill is None or prefill.members) for answer, prefill in self.buckets
        )

    def may_have_room(self) -> bool:
        return any(answer.open and (prefill is None or prefill.open) for answer, prefill in self.buckets)

    def admits(self, request: Request, now: float) -> bool:
        return any(
            all(_any_admitted(pool, request, now) for pool in stages if pool is not None)
            for stages in self.buckets
        )

    def held_by(self) -> tuple[str, ...]:
        """The caps and holds that keep its engines closed."""
        causes = (cause for pool in self.pools for cause in islice(pool.closed.values(), CAUSES_SAMPLED))
        # A wait ends on a tick or a report, which has just reopened them.
        return tuple(dict.fromkeys([*causes] or [pool.last_cause for pool in self.pools if pool.last_cause]))

    def place(self, request: Request, may_wait: bool, now: float) -> Placement | None:
        """Ask each bucket's policy in turn, and then take any engine that passes."""
        for choose in (_by_pin,) if self.pinned_engine else (_by_policy, _any_admitted):
            for answer, prefill in self.buckets:
                # Decode is admitted first: a prefill that finds no room there would hold its blocks.
                pick = choose(answer, request, now)
                if pick is None or (pick.later and not may_wait):
                    continue
                if pick.later:
                    return None
                if prefill is None:
                    return Placement(pick.engine, None, pick.why)
                first = _by_policy(prefill, request, now)
                if first is None or first.later:
                    first = _any_admitted(prefill, request, now)
                if first is not None:
                    return Placement(pick.engine, first.engine, first.why)
        return None


def _by_policy(pool: Pool, request: Request, now: float) -> Pick | None:
    return pool.policy.pick(pool, request, now) if pool.open else None


def _any_admitted(pool: Pool, request: Request, now: float) -> Pick | None:
    engines = pool.sample(len(pool.open), pool.policy.rng)
    return pool.policy.first_admitted(pool, engines, request, "spill", now)


def _by_pin(pool: Pool, request: Request, now: float) -> Pick | None:
    pinned = [engine for engine in pool.open if engine.name == request.pinned_engine]
    return pool.policy.first_admitted(pool, pinned, request, "pinned", now)
