"""How one engine is shared: this replica's leases there, and the load of its peers."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from tidegate.core.engine import Engine, Flight
from tidegate.core.outcomes import Reason
from tidegate.core.pacing import Hold
from tidegate.core.prefixes import PrefixIndex
from tidegate.core.replicas.leases import Lease
from tidegate.core.replicas.posts import Load, Start
from tidegate.core.request import Request
from tidegate.core.settings import Tenant

if TYPE_CHECKING:
    from tidegate.core.lanes import Level

# A replica sees its own requests end first, and would refill every place. It yields once it has this
# much more than a peer that waits; any closer, and they would spend their time on taking turns.
LEAD_FACTOR, LEAD_SEQUENCES = 2, 2
_PEER = Tenant(name="")


class Sharing:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.caps: dict[int, Lease] = {}  # by `max_inflight_requests`, of which buckets may have several
        self.slots: Lease | None = None
        # The peers' parts of the engine's own counts.
        self.sequences = self.prompt_tokens = 0
        self._pending: dict[str, deque[Flight]] = {}
        self._waiting: list[tuple[Level, int]] = []

    @property
    def own_sequences(self) -> int:
        return self.engine.sequences - self.sequences

    def own_load(self, waiting_level: Level | None) -> Load:
        engine = self.engine
        pending = sum(flight in engine.flights for flight in engine.prefill.pending)
        return Load(self.own_sequences, engine.prompt_tokens - self.prompt_tokens, pending, waiting_level)

    def hold(self, request: Request, cap: int | None, paced: bool, now: float) -> str | None:
        """What keeps the request from the engine, on the other replicas' account."""
        engine, own = self.engine, self.own_sequences
        if cap is not None:
            wanted = len(engine.flights) + 1
            binding = (lease for lease in self.caps.values() if lease.cap >= cap)
            if cap not in self.caps or not all(lease.covers(wanted, now) for lease in binding):
                return Reason.MAX_INFLIGHT_REQUESTS
        if paced and (slots := known_slots(engine)) is not None:
            wanted = own + min(request.sequences, slots)
            if self.slots is None or not self.slots.covers(wanted, now):
                return Hold.SLOTS
        if own and not request.owed:
            for level, theirs in self._waiting:
                if level < request.level or (
                    level == request.level and own > theirs * LEAD_FACTOR + LEAD_SEQUENCES
                ):
                    return Hold.RESERVED
        return None

    def grantable(self, held_by: str, cap: int | None) -> int:
        """How many more requests the engine could take, if all that held them back was our share."""
        if held_by is Reason.MAX_INFLIGHT_REQUESTS and cap in self.caps:
            return self.caps[cap].unused(len(self.engine.flights))
        if held_by is Hold.SLOTS and self.slots is not None:
            return self.slots.unused(self.own_sequences)
        return 0

    def on_start(self, peer: str, start: Start, prefixes: PrefixIndex, now: float) -> None:
        """Count a peer's dispatch as one of ours whose first token we will not see."""
        engine, started_s = self.engine, now - start.age_s
        request = Request("", started_s, "", _PEER, sequences=start.sequences, stream=False)
        request.prompt_tokens = start.prompt_tokens
        request.blocks, request.block_tokens = start.blocks, start.block_tokens
        flight = Flight(request, engine, started_s, start.uncached_tokens, False, engine.sequences)
        self._count(start.sequences, start.prompt_tokens)
        if engine.last_snapshot is not None:
            engine.last_snapshot.on_start(flight)
        if engine.role != "decode":
            prefixes.remember(engine, request)
            engine.prefill.on_start(flight)
            self._pending.setdefault(peer, deque()).append(flight)

    def on_loads(self, loads: dict[str, Load], prompt_peers: set[str], now: float) -> None:
        """Only a peer that answers promptly can use a place that is left for it."""
        engine = self.engine
        sequences = sum(load.sequences for load in loads.values()) - self.sequences
        self._count(sequences, sum(load.prompt_tokens for load in loads.values()) - self.prompt_tokens)
        if engine.last_snapshot is not None:
            engine.last_snapshot.added_sequences += sequences
        for peer, flights in list(self._pending.items()):
            while len(flights) > (loads[peer].pending_requests if peer in loads else 0):
                engine.prefill.on_output(flights.popleft(), now)
            if not flights:
                del self._pending[peer]
        self._waiting = [
            (load.waiting_level, load.sequences)
            for peer, load in loads.items()
            if load.waiting_level is not None and peer in prompt_peers
        ]

    def _count(self, sequences: int, prompt_tokens: int) -> None:
        self.sequences += sequences
        self.prompt_tokens += prompt_tokens
        self.engine.sequences += sequences
        self.engine.prompt_tokens += prompt_tokens


def known_slots(engine: Engine) -> int | None:
    """An embedded engine belongs to one gateway, whatever its address."""
    return None if engine.supervised else engine.info.max_sequences
