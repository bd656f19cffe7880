"""The Prometheus page, collected from plain counters when it is asked for.

No label takes more values than the fleet or the configuration names, but for a bounded set of tenants.
docs/observability.md lists the series.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from time import monotonic
from typing import TYPE_CHECKING, Any

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tidegate.core.outcomes import Outcome, Reason
from tidegate.gateway.messages import HttpRequest, Reply
from tidegate.gateway.status.census import Census
from tidegate.gateway.status.engines import EngineReading, read_engine
from tidegate.gateway.tasks import TASK_BYTES
from tidegate.gateway.telemetry import BOUNDS_S, OTHER_TENANTS, Histogram, Totals

if TYPE_CHECKING:
    from tidegate.gateway.gateway import Gateway

CONTENT_TYPE = b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n"
CLASSES = ("interactive", "batch")
Series = Mapping[Any, float | None]  # by a label's value, or by a tuple of several; an unknown is left out

_TOTALS = {
    "requests": "Requests that have ended.",
    "refused": "Requests that were refused.",
    "good_requests": "Answers that were complete and met their targets.",
    "good_tokens": "Prompt and output tokens of the answers that met their targets.",
    "prompt_tokens": "Prompt tokens of the requests that reached an engine.",
    "output_tokens": "Output tokens.",
}
_LOADS = {
    "inflight_requests": "Our own requests on it.",
    "running_requests": "Sequences that it runs, by its report.",
    "waiting_requests": "Sequences in its own queue, by its report.",
    "kv_tokens": "KV cache in use, by its report.",
    "pending_prefill_tokens": "Prompt tokens that it has yet to read.",
}


@dataclass
class _OneFamily(Collector):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


async def page(gateway: Gateway, http: HttpRequest) -> Reply:
    census, now = await gateway.census.take(), monotonic()
    engines = [read_engine(worker, gateway.dispatcher, now) for worker in gateway.registry.workers.values()]
    parts = []
    for families in (
        _queue(gateway, census, now),
        _requests(gateway),
        _models(gateway, census),
        _tenants(gateway, census),
        _engines(engines),
        _process(gateway),
    ):
        for family in families:
            parts.append(generate_latest(_OneFamily(family)))
            await asyncio.sleep(0)  # a large fleet has thousands of series
    return Reply(200, b"".join(parts), CONTENT_TYPE)


def _queue(gateway: Gateway, census: Census, now: float) -> list[Metric]:
    """A list, so that its gauges are all read at one moment."""
    dispatcher = gateway.dispatcher
    rooms = dict(zip(CLASSES, dispatcher.queue.rooms, strict=True))
    longest_s = dict.fromkeys(CLASSES, 0.0)
    for group, arrival_s in census.first_arrival_s.items():
        longest_s[CLASSES[group.batch]] = max(longest_s[CLASSES[group.batch]], now - arrival_s)
    sequences = {name: room.sequences for name, room in rooms.items()}
    places = {name: room.bounds.max_sequences for name, room in rooms.items()}
    return [
        _gauge("requests_waiting", "Sequences in the queue.", {(): sum(sequences.values())}),
        _gauge("requests_inflight", "Requests on engines.", {(): dispatcher.running}),
        _gauge("queue_sequences", "Sequences that wait.", sequences, "class"),
        _gauge("queue_max_sequences", "Sequences that may wait.", places, "class"),
        _gauge(
            "queue_bytes", "Bodies that wait.", {name: room.bytes for name, room in rooms.items()}, "class"
        ),
        _gauge("queue_longest_wait_seconds", "Age of the oldest waiter.", longest_s, "class"),
    ]


def _requests(gateway: Gateway) -> Iterator[Metric]:
    telemetry, ended = gateway.telemetry, gateway.dispatcher.ended
    by_outcome = {outcome: ended[outcome] for outcome in Outcome}
    yield _counter("requests", "Requests that have ended.", by_outcome, "outcome")
    by_reason = {reason: telemetry.refusals[reason] for reason in Reason}
    yield _counter("requests_rejected", "Refusals.", by_reason, "reason")
    yield _counter(
        "requests_invalid", "Errors before the queue, such as 401.", {(): telemetry.invalid_requests}
    )
    yield _histogram(
        "queue_wait_seconds", "Wait of the requests that reached an engine.", telemetry.queue_wait
    )
    yield _histogram("time_to_first_token_seconds", "Of streams, from arrival.", telemetry.first_token)
    yield _histogram("token_gap_seconds", "Each stream's mean time between tokens.", telemetry.token_gap)


def _models(gateway: Gateway, census: Census) -> Iterator[Metric]:
    demand = gateway.history.demand.by_model()
    yield _gauge("demand_ratio", "Demand over capacity, refused work included.", demand, "model")
    for state, counts in (("waiting", census.waiting_by_model), ("running", census.running_by_model)):
        models = gateway.dispatcher.fleet.models
        by_model = {(name, model.base.card.name): counts[name] for name, model in models.items()}
        yield _gauge(f"model_requests_{state}", f"Requests {state}, adapters too.", by_model, "model", "base")
    known = {name: Totals() for name in gateway.dispatcher.fleet.models}
    yield from _totals("model", known | gateway.telemetry.by_model)


def _tenants(gateway: Gateway, census: Census) -> Iterator[Metric]:
    named = dict(gateway.telemetry.by_tenant)
    waiting = Counter(dict.fromkeys((*named, OTHER_TENANTS), 0))
    for group, count in census.waiting.items():
        waiting[group.tenant if group.tenant in named else OTHER_TENANTS] += count
    yield _gauge("tenant_requests_waiting", "Requests waiting.", waiting, "tenant")
    yield from _totals("tenant", named)


def _totals(label: str, totals: dict[str, Totals]) -> Iterator[Metric]:
    for field, meaning in _TOTALS.items():
        values = {name: getattr(each, field) for name, each in totals.items()}
        yield _counter(f"{label}_{field}", meaning, values, label)


def _engines(engines: list[EngineReading]) -> Iterator[Metric]:
    def each(name: str, meaning: str, values: list[float | None]) -> Metric:
        return _gauge(f"engine_{name}", meaning, dict(zip(urls, values, strict=True)), "engine")

    urls = [engine.url for engine in engines]
    yield each("ready", "1 if it is given requests.", [e.state == "ready" for e in engines])
    yield each("draining", "1 if it is being drained.", [e.state == "draining" for e in engines])
    yield each("breaker_open", "1 if it keeps failing.", [e.state == "breaker_open" for e in engines])
    yield each("report_age_seconds", "Since its last whole load report.", [e.report_age_s for e in engines])
    yield each(
        "utilization_ratio", "Share in use of its scarcest resource.", [e.utilization for e in engines]
    )
    for name, meaning in _LOADS.items():
        yield each(name, meaning, [getattr(e.load, name) for e in engines])
    yield each("prefill_tokens_per_second", "Its learned speed.", [e.prefill_tokens_per_s for e in engines])
    yield each("decode_tokens_per_second", "Its learned speed.", [e.decode_tokens_per_s for e in engines])
    limits = {(e.url, limit.name): limit for e in engines for limit in e.limits}
    most, used = (
        {k: limit.most for k, limit in limits.items()},
        {k: limit.used for k, limit in limits.items()},
    )
    yield _gauge("engine_limit", "Its limits: reported, set or learned.", most, "engine", "limit")
    yield _gauge("engine_limit_used", "Its load, in the unit of each limit.", used, "engine", "limit")
    held = {(e.url, cause): 1 for e in engines for cause in e.held_by}
    yield _gauge("engine_held", "1 while this cause keeps a waiter from it.", held, "engine", "cause")


def _process(gateway: Gateway) -> Iterator[Metric]:
    connections = {"client": len(gateway.clients), "engine": len(gateway.upstreams.connections)}
    yield _gauge("connections", "Open connections, idle ones too.", connections, "side")
    intake_bytes = gateway.intake_bytes - TASK_BYTES  # without this scrape's own
    yield _gauge("intake_bytes", "Bodies that are being received or measured.", {(): intake_bytes})
    dropped = sum(writer.dropped for writer in gateway.telemetry.logs.writers)
    yield _counter("log_lines_dropped", "Lines that a slow or failing log did not take.", {(): dropped})
    yield _gauge("reload_failed", "1 if the last reload was refused.", {(): bool(gateway.reloader.problem)})
    if gateway.rounds is not None:
        replica = gateway.rounds.replica
        yield _gauge("replicas", "Replicas last seen, this one among them.", {(): len(replica.peers) + 1})
        yield _gauge("shared_state_up", "0 while it goes on without the store.", {(): not replica.alone})
    yield from PROCESS_COLLECTOR.collect()


def _gauge(name: str, meaning: str, series: Series, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"tidegate_{name}", meaning, labels=labels), series)


def _counter(name: str, meaning: str, series: Series, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"tidegate_{name}", meaning, labels=labels), series)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, series: Series) -> Metric:
    for key, value in series.items():
        if value is not None:
            family.add_metric(key if isinstance(key, tuple) else (key,), value)
    return family


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    buckets = list(zip([*map(str, BOUNDS_S), "+Inf"], accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"tidegate_{name}", meaning, buckets, histogram.sum_s)
