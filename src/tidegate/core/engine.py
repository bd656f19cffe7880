"""What the core knows of one engine, and the requests that it has there."""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

from msgspec import Struct

from tidegate.core.breaker import Breaker
from tidegate.core.decode_pace import DecodePace
from tidegate.core.prefill_pace import PrefillPace
from tidegate.core.reports import EngineInfo, Role
from tidegate.core.snapshot import Snapshot

if TYPE_CHECKING:
    from tidegate.core.pool import Pool
    from tidegate.core.replicas.sharing import Sharing
    from tidegate.core.request import Request


class Flight(Struct, eq=False):
    """One attempt of a request on one engine."""

    request: Request
    engine: Engine
    started_s: float
    uncached_tokens: int
    streams: bool  # whether its first token will be seen
    company: int  # the engine's sequences when it started, its own among them


class Engine:
    def __init__(
        self, name: str, role: Role = "plain", service: str | None = None, supervised: bool = False
    ) -> None:
        self.name = name
        self.role = role
        self.service = service  # the discovery source that named it
        self.supervised = supervised  # our own child, which must never have to queue
        self.info = EngineInfo()
        self.healthy = False
        self.probed = False  # its first load probe has returned or failed
        self.draining = False
        self.last_snapshot: Snapshot | None = None
        self.flights: dict[Flight, None] = {}  # in the order of dispatch
        self.sequences = 0
        self.prompt_tokens = 0
        self.prefill = PrefillPace()
        self.decode = DecodePace()
        self.breaker = Breaker()
        self.cached_blocks: OrderedDict[int, None] = OrderedDict()
        self.pools: list[Pool] = []
        self.claim: Request | None = None  # the waiter for which it is making room
        # Beside other replicas, `sequences`, `prompt_tokens` and `prefill` count their requests too.
        self.sharing: Sharing | None = None

    def __repr__(self) -> str:
        return f"Engine({self.name!r})"

    @property
    def ready(self) -> bool:
        return self.healthy and self.probed and bool(self.info.models) and not self.draining

    def snapshot(self, now: float, stale_after_s: float) -> Snapshot | None:
        """The latest report, while it is fresh."""
        snapshot = self.last_snapshot
        return snapshot if snapshot is not None and now - snapshot.received_s <= stale_after_s else None

    def start(self, request: Request, uncached_tokens: int, now: float) -> Flight:
        self.sequences += request.sequences
        self.prompt_tokens += request.prompt_tokens
        streams = request.stream and self.role != "prefill"
        flight = Flight(request, self, now, uncached_tokens, streams, self.sequences)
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
                self.decode.on_whole_answer(flight, self.prefill.seconds_for(flight.uncached_tokens), now)
        self.prefill.forget(flight)
        self.decode.forget(flight, now)
        self.breaker.on_end(flight)
        if self.last_snapshot is not None:
            self.last_snapshot.on_end(flight)
        del self.flights[flight]
        self.sequences -= flight.request.sequences
        self.prompt_tokens -= flight.request.prompt_tokens
