"""Each engine against its limits: those that it reports, those that were set, and those that were learned."""

import math
from collections.abc import Iterator, Mapping

from msgspec import Struct, structs

from tidegate.core.dispatcher import Dispatcher
from tidegate.core.engines.caps import EngineMetrics
from tidegate.core.engines.state import EngineState
from tidegate.core.placement import holds as pacing
from tidegate.core.settings import Settings
from tidegate.fleet.worker import Worker


class Limit(Struct):
    name: str  # that of the cap or hold that stops requests there
    used: float
    most: float


class EngineReading(Struct):
    """`None` is unknown."""

    url: str
    role: str
    dialect: str
    models: list[str]
    state: str
    problem: str | None
    load: EngineMetrics
    report_age_s: float | None
    limits: list[Limit]
    utilization: float
    held_by: list[str]
    prefill_tokens_per_s: float
    decode_tokens_per_s: float | None


def read_engines(workers: Mapping[str, Worker], dispatcher: Dispatcher, now: float) -> list[EngineReading]:
    return [read_engine(worker, dispatcher, now) for worker in workers.values()]


def read_engine(worker: Worker, dispatcher: Dispatcher, now: float) -> EngineReading:
    engine, settings = worker.engine, dispatcher.settings
    load = _load(engine, settings, now)
    return EngineReading(
        url=worker.url,
        role=engine.role,
        dialect=worker.dialect.name,
        models=[card.name for card in engine.info.models],
        state=_state(engine, now),
        problem=worker.problem,
        load=load,
        report_age_s=now - engine.last_snapshot.received_s if engine.last_snapshot else None,
        limits=[*_fixed_limits(engine, load, dispatcher), *_learned_limits(engine, settings, now)],
        utilization=utilization(engine, dispatcher, now),
        held_by=held_by(engine, dispatcher),
        prefill_tokens_per_s=1 / max(engine.prefill.token_s, 1e-9),
        decode_tokens_per_s=engine.decode.tokens_per_s or None,
    )


def held_by(engine: EngineState, dispatcher: Dispatcher) -> list[str]:
    """The caps and holds that keep a waiter from it. With no waiter, a closed engine tells nothing."""
    causes = (
        pool.closed.get(engine)
        for pool in dispatcher.directory.pools_of(engine)
        if engine in pool.closed and any(pool in route.pools for route in dispatcher.queue.backlogged)
    )
    return sorted({str(cause) for cause in causes})


def utilization(engine: EngineState, dispatcher: Dispatcher, now: float) -> float:
    """The share in use of its scarcest resource, from 0 to 1."""
    if held_by(engine, dispatcher):
        return 1.0
    if not engine.flights and engine.snapshot(now, dispatcher.settings.report_stale_s) is None:
        return 0.0
    settings = dispatcher.settings
    limits = _fixed_limits(engine, _load(engine, settings, now), dispatcher)
    shares = [limit.used / limit.most for limit in (*limits, _prefill_limit(engine))]
    return min(1.0, max(*shares, _pace_share(engine, now)))


def _state(engine: EngineState, now: float) -> str:
    if engine.draining:
        return "draining"
    if not engine.ready:
        return "down"
    return "breaker_open" if engine.breaker.is_open(now) else "ready"


def _load(engine: EngineState, settings: Settings, now: float) -> EngineMetrics:
    return EngineMetrics.observe(engine, engine.snapshot(now, settings.report_stale_s))


def _fixed_limits(engine: EngineState, load: EngineMetrics, dispatcher: Dispatcher) -> Iterator[Limit]:
    if slots := engine.info.max_sequences:
        yield Limit(pacing.Hold.SLOTS, max(engine.sequences, load.running_requests or 0), slots)
    if (capacity_tokens := engine.info.kv_capacity_tokens) and load.kv_tokens is not None:
        yield Limit(pacing.Hold.KV, load.kv_tokens, capacity_tokens)
    # An engine in several buckets is full only at the highest of their caps.
    by_group = {pool.limits for pool in dispatcher.directory.pools_of(engine)} or {dispatcher.settings.limits}
    for metric, used in structs.asdict(load).items():
        caps = [getattr(limits, f"max_{metric}") for limits in by_group]
        if used is not None and all(caps):
            yield Limit(f"max_{metric}", used, max(caps))


def _learned_limits(engine: EngineState, settings: Settings, now: float) -> Iterator[Limit]:
    if settings.pacing:
        yield _prefill_limit(engine)
        snapshot, gap_s = engine.snapshot(now, settings.report_stale_s), engine.decode.target_gap_s(None, now)
        most = pacing.sequence_limit(engine, snapshot, gap_s)
        if math.isfinite(most):
            yield Limit(pacing.Hold.STREAMS, engine.sequences, max(1, int(most)))


def _prefill_limit(engine: EngineState) -> Limit:
    """In prompt tokens that it has yet to read."""
    prefill = engine.prefill
    most_tokens = prefill.horizon_s / max(prefill.token_s, 1e-9)
    return Limit(pacing.Hold.PREFILL, prefill.pending_work_tokens, max(1, round(most_tokens)))


def _pace_share(engine: EngineState, now: float) -> float:
    """How far its gap between tokens has gone, from its best toward the target."""
    decode = engine.decode
    target_s = decode.target_gap_s(None, now)
    if target_s is None or not decode.tokens_per_s or target_s <= decode.best_gap_s:
        return 0.0
    return (engine.sequences / decode.tokens_per_s - decode.best_gap_s) / (target_s - decode.best_gap_s)
