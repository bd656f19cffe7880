"""The Prometheus page, collected from plain counters when it is asked for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tidegate.core.outcomes import Reason
from tidegate.gateway.messages import HttpRequest, Reply

if TYPE_CHECKING:
    from tidegate.gateway.gateway import Gateway


def page(gateway: Gateway, http: HttpRequest) -> Reply:
    return Reply(
        200,
        generate_latest(GatewayCollector(gateway)),
        b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n",
    )


class GatewayCollector(Collector):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def collect(self) -> Iterator[Metric]:
        dispatcher = self._gateway.dispatcher
        waiting = sum(room.sequences for room in dispatcher.queue.rooms)
        yield GaugeMetricFamily("tidegate_requests_waiting", "Sequences in the queue.", waiting)
        yield GaugeMetricFamily("tidegate_requests_inflight", "Requests on engines.", dispatcher.running)
        rejected = CounterMetricFamily("tidegate_requests_rejected", "Refusals.", labels=["reason"])
        for reason in Reason:
            rejected.add_metric([reason], self._gateway.telemetry.refusals[reason])
        yield rejected
        ended = CounterMetricFamily("tidegate_requests", "Requests that have ended.", labels=["outcome"])
        for outcome, count in dispatcher.ended.items():
            ended.add_metric([outcome], count)
        yield ended
