"""What the core knows of one engine, and the requests that it has there."""

from __future__ import annotations

from tidegate.core.engines.breaker import Breaker
from tidegate.core.engines.load import Snapshot
from tidegate.core.pacing.decode_pace import DecodePace
from tidegate.core.pacing.prefill_pace import PrefillPace
from tidegate.core.types.reports import EngineInfo, LoadReport, Role
from tidegate.core.types.ticket import Ticket
from tidegate.core.types.work import Work


class Flight(Work, kw_only=True):
    """The core's record of one attempt: the work of one of our requests on one engine."""

    ticket: Ticket
    engine: EngineState


class EngineState:
    """Owns one engine's health, its flights, its last load report, its breaker and its pacing."""

    def __init__(
        self, name: str, role: Role = "plain", service: str | None = None, supervised: bool = False
    ) -> None:
        self.name = name
        self.role = role
        self.service = service  # the discovery source that named it
        self.supervised = supervised  # the embedded engine, which must never have to queue
        self.info = EngineInfo()
        self.healthy = False
        self.probed = False  # its first load probe has returned or failed
        self.draining = False
        self.last_snapshot: Snapshot | None = None
        self.flights: dict[Flight, None] = {}  # our own, in the order of dispatch
        self.sequences = 0  # other replicas' too
        self.prompt_tokens = 0  # other replicas' too
        self.prefill = PrefillPace()
        self.decode = DecodePace()
        self.breaker = Breaker()
        self.reserved_for: Ticket | None = None  # the waiter for which it is making room

    def __repr__(self) -> str:
        return f"EngineState({self.name!r})"

    @property
    def ready(self) -> bool:
        return self.healthy and self.probed and bool(self.info.models) and not self.draining

    def snapshot(self, now: float, stale_after_s: float) -> Snapshot | None:
        """The latest report, while it is fresh."""
        snapshot = self.last_snapshot
        return snapshot if snapshot is not None and now - snapshot.received_s <= stale_after_s else None

    def on_report(self, report: LoadReport, asked_s: float, now: float) -> None:
        self.prefill.advance(now)
        snapshot = self.last_snapshot = Snapshot(
            report, self.last_snapshot, self.flights, self.prompt_tokens, self.prefill, asked_s, now
        )
        if report.waiting is not None:
            self.prefill.on_report(snapshot.standing_queue > 0, now)

    def start(self, ticket: Ticket, uncached_tokens: int, now: float) -> Flight:
        self.sequences += ticket.sequences
        self.prompt_tokens += ticket.prompt_tokens
        flight = Flight(
            now,
            ticket.sequences,
            ticket.prompt_tokens,
            uncached_tokens,
            ticket.arrival.stream and self.role != "prefill",
            ticket.first_token_due_s,
            ticket.arrival.tpot_target_s,
            ticket.oversized,
            self.sequences,
            ticket=ticket,
            engine=self,
        )
        self.flights[flight] = None
        if self.role != "decode":
            self.prefill.on_start(flight)
        if self.last_snapshot is not None:
            self.last_snapshot.on_start(flight)
        self.breaker.on_start(flight)
        return flight

    def end(self, flight: Flight, answered: bool, now: float) -> None:
        if answered:
            self.breaker.on_success()
            self.prefill.on_output(flight, now)
            if not flight.streams and self.role != "prefill":
                prefill_s = self.prefill.seconds_for(flight.uncached_tokens)
                self.decode.on_whole_answer(flight, prefill_s, self.sequences, now)
        self.prefill.forget(flight)
        self.decode.forget(flight, now)
        self.breaker.on_end(flight)
        if self.last_snapshot is not None:
            self.last_snapshot.on_end(flight)
        del self.flights[flight]
        self.sequences -= flight.sequences
        self.prompt_tokens -= flight.prompt_tokens

    def count_peers(self, sequences: int, prompt_tokens: int) -> None:
        """Other replicas have added so much load here, or taken it away."""
        self.sequences += sequences
        self.prompt_tokens += prompt_tokens
