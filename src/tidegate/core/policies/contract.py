"""What every placement policy is given, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from random import Random

from msgspec import Struct

from tidegate.core.engine import Engine
from tidegate.core.gate import Gate
from tidegate.core.pool import Pool
from tidegate.core.prefixes import PrefixIndex
from tidegate.core.request import Request


class Pick(Struct):
    engine: Engine
    why: str
    later: bool = False  # it has no room now, but is worth waiting for


class Policy(ABC):
    """Picks only members of its pool, and for now only one that its gate has admitted."""

    def __init__(self, gate: Gate, prefixes: PrefixIndex, rng: Random) -> None:
        self.gate = gate
        self.prefixes = prefixes
        self.rng = rng

    @abstractmethod
    def pick(self, pool: Pool, request: Request, now: float) -> Pick | None:
        """`None` sends the request on to the next bucket."""

    def first_admitted(
        self, pool: Pool, engines: Iterable[Engine], request: Request, why: str, now: float
    ) -> Pick | None:
        for engine in engines:
            if self.gate.admits(pool, engine, request, now):
                return Pick(engine, why)
        return None

    def less_loaded_of_two(self, pool: Pool, request: Request, now: float) -> Engine | None:
        pair = pool.sample(2, self.rng)
        return min(pair, key=lambda engine: self.load(engine, request, now), default=None)

    def load(self, engine: Engine, request: Request, now: float) -> float:
        """Sequences on the engine, other clients' too. One that must first load the adapter counts more."""
        snapshot = engine.snapshot(now, self.gate.settings.report_stale_s)
        if snapshot is None:
            return engine.sequences
        sequences = snapshot.reported_sequences + snapshot.added_sequences
        if sequences < engine.sequences:
            sequences = engine.sequences
        if request.route is not None and request.route.model.card.parent is not None:
            return sequences if request.model in snapshot.report.active_adapters else 2 * sequences + 4
        return sequences
