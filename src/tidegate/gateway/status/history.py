"""The last minutes, sampled once a second from the counters."""

from __future__ import annotations

from collections import deque
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct

from tidegate.gateway.status.demand import Demand

if TYPE_CHECKING:
    from tidegate.gateway.gateway import Gateway

SAMPLE_S = 1.0
KEPT_SAMPLES = 300


class Moment(Struct, gc=False):
    """All but `waiting` count from the gateway's start."""

    time_s: float
    waiting: int
    tokens: int
    good_tokens: int
    refusals: dict[str, int]


class History:
    def __init__(self, gateway: Gateway) -> None:
        self.moments: deque[Moment] = deque(maxlen=KEPT_SAMPLES)
        self.demand = Demand(gateway.dispatcher)
        self._gateway = gateway
        gateway.loop.call_soon(self._sample)

    def _sample(self) -> None:
        gateway, now = self._gateway, monotonic()
        gateway.loop.call_later(SAMPLE_S, self._sample)
        totals = gateway.telemetry.by_model.values()
        moment = Moment(
            time_s=now,
            waiting=len(gateway.dispatcher.queue),
            tokens=sum(each.prompt_tokens + each.output_tokens for each in totals),
            good_tokens=sum(each.good_tokens for each in totals),
            refusals=dict(gateway.telemetry.refusals),
        )
        self.moments.append(moment)
        self.demand.sample(gateway.telemetry.by_model, now)
