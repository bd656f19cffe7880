"""The places of one traffic class: how many are taken, and whose to take when none is free."""

from __future__ import annotations

from dataclasses import dataclass, field

from sortedcontainers import SortedDict

from tidegate.core.queue.fair_share import FairShare
from tidegate.core.settings import TrafficClass
from tidegate.core.types.model import Model
from tidegate.core.types.ticket import Ticket


@dataclass(slots=True)
class ModelPlaces:
    """The places that one base model holds."""

    sequences: int = 0
    by_priority: SortedDict[int, FairShare] = field(default_factory=SortedDict)


class Places:
    """Owns the count of one class's waiting sequences and bytes, by model and priority."""

    def __init__(self, bounds: TrafficClass, displaces: bool) -> None:
        self.bounds = bounds
        self.displaces = displaces
        self.sequences = 0
        self.bytes = 0
        self.by_model: dict[Model, ModelPlaces] = {}

    def fits(self, ticket: Ticket) -> bool:
        return (
            self.sequences + ticket.sequences <= self.bounds.max_sequences
            and self.bytes + ticket.arrival.body_bytes <= self.bounds.max_bytes
        )

    def fair_share(self, ticket: Ticket) -> FairShare | None:
        """`None` while nobody waits for its model at its priority."""
        held = self.by_model.get(ticket.model.base)
        return held.by_priority.get(ticket.rank[0]) if held else None

    def victim(self, ticket: Ticket) -> Ticket | None:
        """The worst waiter, if the newcomer outranks it: by model, then priority, then fair share."""
        if not self.displaces or not self.by_model:
            return None
        own, own_priority = self.by_model.get(ticket.model.base), ticket.rank[0]
        own_places = ticket.sequences + (own.sequences if own else 0)
        largest = max(self.by_model.values(), key=lambda held: held.sequences)
        priority, fair_share = largest.by_priority.peekitem(-1)
        if largest is not own and (largest.sequences, priority) > (own_places, own_priority):
            return fair_share.worst()
        if own is None:
            return None
        priority, fair_share = own.by_priority.peekitem(-1)
        if own_priority == priority:
            return fair_share.victim(ticket)
        return fair_share.worst() if own_priority < priority else None

    def take(self, ticket: Ticket) -> FairShare:
        self.sequences += ticket.sequences
        self.bytes += ticket.arrival.body_bytes
        model, priority = ticket.model.base, ticket.rank[0]
        held = self.by_model.get(model) or self.by_model.setdefault(model, ModelPlaces())
        held.sequences += ticket.sequences
        return held.by_priority.get(priority) or held.by_priority.setdefault(priority, FairShare())

    def give_back(self, ticket: Ticket) -> None:
        self.sequences -= ticket.sequences
        self.bytes -= ticket.arrival.body_bytes
        model, priority = ticket.model.base, ticket.rank[0]
        held = self.by_model[model]
        held.sequences -= ticket.sequences
        if not held.by_priority[priority].waiting:
            held.by_priority.pop(priority).close()
        if not held.sequences:
            del self.by_model[model]
