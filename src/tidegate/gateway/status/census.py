"""Counts who waits and who runs. It goes in slices, so that a full queue stalls no stream."""

from __future__ import annotations

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tidegate.core.request import RUNNING, WAITING, Request
from tidegate.gateway.exchange import Exchange
from tidegate.gateway.telemetry import OTHER_TENANTS

if TYPE_CHECKING:
    from tidegate.gateway.gateway import Gateway

SLICE = 512
MAX_GROUPS = 512  # clients choose priorities, and often tenants


class Group(NamedTuple):
    batch: bool
    priority: int | None  # None in the group of all those past `MAX_GROUPS`
    tenant: str


@dataclass(slots=True)
class Census:
    waiting: Counter[Group] = field(default_factory=Counter)
    first_arrival_s: dict[Group, float] = field(default_factory=dict)
    waiting_by_model: Counter[str] = field(default_factory=Counter)
    running_by_model: Counter[str] = field(default_factory=Counter)

    def count(self, request: Request) -> None:
        if request.stage is RUNNING:
            self.running_by_model[request.model] += 1
        elif request.stage is WAITING:
            self.waiting_by_model[request.model] += 1
            group = Group(request.batch, request.priority, request.tenant.name)
            if group not in self.waiting and len(self.waiting) >= MAX_GROUPS:
                group = Group(request.batch, None, OTHER_TENANTS)
            self.waiting[group] += 1
            if request.arrival_s < self.first_arrival_s.setdefault(group, request.arrival_s):
                self.first_arrival_s[group] = request.arrival_s


class CensusTaker:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._one_at_a_time = (
            asyncio.Lock()
        )  # however many ask, one slice runs between two turns of the relay

    async def take(self) -> Census:
        """It asks the connections, which also know the streams of engines that have been removed."""
        async with self._one_at_a_time:
            census, clients = Census(), list(self._gateway.clients)
            for start in range(0, len(clients), SLICE):
                await asyncio.sleep(0)
                for client in clients[start : start + SLICE]:
                    if isinstance(client.responder, Exchange):
                        census.count(client.responder.request)
            return census
