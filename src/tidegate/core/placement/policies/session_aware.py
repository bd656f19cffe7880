"""A session stays on its engine. Its first choice is by rendezvous hash, so that replicas agree."""

from collections.abc import Iterator
from functools import cached_property

from xxhash import xxh3_64_intdigest

from tidegate.core.engines.state import EngineState
from tidegate.core.placement.policies.contract import Candidate
from tidegate.core.placement.policies.power_of_two import PowerOfTwo
from tidegate.core.types.lru import Lru
from tidegate.core.types.ticket import Ticket

MAX_SESSIONS = 50_000


class SessionAware(PowerOfTwo):
    """Owns the engine of each recent session, by the hash of its id."""

    @cached_property
    def bindings(self) -> Lru[int, EngineState]:
        return Lru(MAX_SESSIONS)

    def rank(self, ticket: Ticket, now: float) -> Iterator[Candidate]:
        if ticket.arrival.session is None:
            return super().rank(ticket, now)
        session = xxh3_64_intdigest(ticket.arrival.session.encode())
        if (bound := self._bound_engine(session)) is not None:
            return iter([Candidate(bound, "session")])
        ranking = sorted(self.pool.open, key=lambda engine: xxh3_64_intdigest(engine.name.encode(), session))
        return (Candidate(engine, "new_session") for engine in ranking)

    def on_choice(self, ticket: Ticket, chosen: Candidate | None) -> None:
        if ticket.arrival.session is not None:
            session = xxh3_64_intdigest(ticket.arrival.session.encode())
            # A full engine keeps its session: this request goes elsewhere, and the next one comes back.
            if (engine := chosen.engine if chosen else self._bound_engine(session)) is not None:
                self.bindings.put(session, engine)

    def _bound_engine(self, session: int) -> EngineState | None:
        engine = self.bindings.get(session)
        return engine if engine in self.pool.members else None
