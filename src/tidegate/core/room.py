"""The places of one traffic class: how many are taken, and whose to take when none is free."""

from __future__ import annotations

from dataclasses import dataclass, field

from sortedcontainers import SortedDict

from tidegate.core.fair_share import Share
from tidegate.core.models import Model
from tidegate.core.request import Request
from tidegate.core.settings import TrafficClass


@dataclass(slots=True)
class Holding:
    """One base model's part of the room."""

    sequences: int = 0
    shares: SortedDict[int, Share] = field(default_factory=SortedDict)  # by priority


class Room:
    def __init__(self, bounds: TrafficClass, displaces: bool) -> None:
        self.bounds = bounds
        self.displaces = displaces
        self.sequences = 0
        self.bytes = 0
        self.holdings: dict[Model, Holding] = {}

    def fits(self, request: Request) -> bool:
        return (
            self.sequences + request.sequences <= self.bounds.max_sequences
            and self.bytes + request.body_bytes <= self.bounds.max_bytes
        )

    def share(self, model: Model, priority: int) -> Share | None:
        holding = self.holdings.get(model)
        return holding.shares.get(priority) if holding else None

    def take(self, request: Request, model: Model) -> Share:
        self.sequences += request.sequences
        self.bytes += request.body_bytes
        holding = self.holdings.get(model) or self.holdings.setdefault(model, Holding())
        holding.sequences += request.sequences
        priority = request.rank[0]
        return holding.shares.get(priority) or holding.shares.setdefault(priority, Share())

    def give_back(self, request: Request, model: Model) -> None:
        self.sequences -= request.sequences
        self.bytes -= request.body_bytes
        holding = self.holdings[model]
        holding.sequences -= request.sequences
        priority = request.rank[0]
        if not holding.shares[priority].waiting:
            holding.shares.pop(priority).close()
        if not holding.sequences:
            del self.holdings[model]

    def victim(self, arrival: Request, model: Model) -> Request | None:
        """The worst waiter, if the arrival outranks it: by model, then priority, then fair share."""
        if not self.displaces or not self.holdings:
            return None
        own = self.holdings.get(model)
        own_places = arrival.sequences + (own.sequences if own else 0)
        largest = max(self.holdings.values(), key=lambda holding: holding.sequences)
        priority, share = largest.shares.peekitem(-1)
        if largest is not own and (largest.sequences, priority) > (own_places, arrival.rank[0]):
            return share.worst()
        if own is None:
            return None
        priority, share = own.shares.peekitem(-1)
        if arrival.rank[0] < priority or (arrival.rank[0] == priority and share.is_outranked_by(arrival)):
            return share.worst()
        return None
