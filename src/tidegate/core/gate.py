"""Whether an engine may have a request now: its breaker, the caps, then pacing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import structs

from tidegate.core import pacing
from tidegate.core.admission import AdmissionLimits, EngineAdmission, EngineMetrics, UsageLimits
from tidegate.core.engine import Engine
from tidegate.core.pacing import Hold
from tidegate.core.prefixes import cached_tokens
from tidegate.core.request import WAITING, Request
from tidegate.core.settings import Group, Settings

if TYPE_CHECKING:
    from tidegate.core.pool import Pool

CHAT_MEMORY_S = 60.0  # batch work leaves room for chat that was seen this recently
LARGE_KV_SHARE = 1 / 8
_ABOUT_SIZE = (Hold.SLOTS, Hold.KV, Hold.STREAMS)  # a smaller request might still have passed


def group_limits(group: Group, settings: Settings) -> AdmissionLimits:
    own = {name: cap for name, cap in structs.asdict(group.admission).items() if cap is not None}
    return structs.replace(settings.limits, **own)


class Gate:
    def __init__(self, group: Group, settings: Settings) -> None:
        self.settings = settings
        self.admissions: list[EngineAdmission] = []
        if (limits := group_limits(group, settings)) != AdmissionLimits():
            self.admissions.append(limits)
        self.inflight_cap = limits.max_inflight_requests
        if group.max_running_usage or group.max_kv_usage:
            self.admissions.append(UsageLimits(group.max_running_usage, group.max_kv_usage))
        if settings.admission is not None:
            self.admissions.append(settings.admission)

    def admits(self, pool: Pool, engine: Engine, request: Request, now: float) -> bool:
        """An engine that says no is closed, so that smaller requests cannot overtake this one."""
        if engine in pool.closed or (engine is request.avoid and _has_alternative(pool, engine, now)):
            return False
        cause = self._cause(engine, request, now)
        if cause is None:
            return True
        if cause is Hold.TOO_LATE:
            return False
        if cause in _ABOUT_SIZE:
            if _is_large(request, engine):
                # Making room for it takes long, so one engine does, and the others go on serving.
                if request.claimed is not engine and request.claimed in pool.members:
                    return False
                request.claimed = engine
            engine.claim = request
        pool.close(engine, cause)
        return False

    def _cause(self, engine: Engine, request: Request, now: float) -> str | None:
        breaker = engine.breaker
        if breaker.is_open(now):
            return Hold.BREAKER
        if now < breaker.busy_until_s:
            return Hold.BUSY
        engine.prefill.advance(now)
        snapshot = engine.snapshot(now, self.settings.report_stale_s)
        if self.admissions:
            metrics = EngineMetrics.observe(engine, snapshot)
            for admission in self.admissions:
                if (cap := admission.check(engine, metrics)) is not None:
                    return cap
        sharing = engine.sharing
        if sharing is not None and (
            held := sharing.hold(request, self.inflight_cap, self.settings.pacing, now)
        ):
            return held
        if not engine.flights:
            return None
        if engine.claim is not None and _must_yield(request, engine.claim):
            return Hold.RESERVED
        # No room is made for a prompt that the engine will most likely turn down on sight.
        if not self.settings.pacing or (request.route and request.route.model.seems_too_long(request)):
            return Hold.SLOTS if engine.supervised and pacing.lacks_slots(engine, request) else None
        uncached_tokens = (
            0 if engine.role == "decode" else request.prompt_tokens - cached_tokens(engine, request)
        )
        return pacing.hold(engine, snapshot, request, uncached_tokens, _share(request, now), now)


def _share(request: Request, now: float) -> float:
    if request.batch and not request.owed and request.route is not None:
        return pacing.BATCH_CEILING if now - request.route.model.base.interactive_s < CHAT_MEMORY_S else 1.0
    return 1.0


def _must_yield(request: Request, claim: Request) -> bool:
    if claim is request or claim.stage is not WAITING or request.owed:
        return False
    return claim.owed or request.level >= claim.level


def _is_large(request: Request, engine: Engine) -> bool:
    capacity_tokens = engine.info.kv_capacity_tokens
    return request.outsize or (
        capacity_tokens is not None and request.prompt_tokens > capacity_tokens * LARGE_KV_SHARE
    )


def _has_alternative(pool: Pool, engine: Engine, now: float) -> bool:
    return any(other is not engine and not other.breaker.is_open(now) for other in pool.members)
