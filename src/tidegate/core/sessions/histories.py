"""Agents' histories: where each one is, who claims it, and what its return teaches."""

import math
from collections.abc import Sequence

from msgspec import Struct

from tidegate.core import tuning
from tidegate.core.engines.cache_mirror import Extent, Mirror
from tidegate.core.engines.prefix_index import PrefixIndex
from tidegate.core.engines.state import EngineState
from tidegate.core.sessions.pauses import Pause, Pauses
from tidegate.core.sessions.tuning import MAX_SESSIONS
from tidegate.core.types.lru import Lru
from tidegate.core.types.request import Tenant
from tidegate.core.types.turn import Claim, Turn

VisitKey = tuple[str, int]  # a replica, and the serial of a request there


class History(Struct, eq=False):
    """The prompt of an agent's last turn. A subagent, a fork and a compacted session each have their own."""

    tenant: str
    mark: int  # a block near its end: clients may rewrite the very end
    tokens: float
    engine: EngineState
    extent: Extent
    pause: Pause


class Visit(Struct):
    """A turn that an engine is serving."""

    turn: Turn
    started_s: float
    mirror: Mirror
    extent: Extent
    history: History | None  # that it continues
    depth_tokens: float | None  # of that history, if it was on this engine


class Histories:
    """Owns the table of histories, the ids of agents' sessions, and the turns that are being served."""

    def __init__(self, prefixes: PrefixIndex) -> None:
        self.by_mark: Lru[int, History] = Lru(MAX_SESSIONS)
        self.agent_ids: Lru[str, None] = Lru(MAX_SESSIONS)
        self.visits: dict[VisitKey, Visit] = {}
        self._prefixes = prefixes
        self._pauses: dict[tuple[str, bool], Pauses] = {}  # by model, and whether a tool was called

    def continued_by(self, blocks: Sequence[int], tenant: Tenant) -> History | None:
        marks = filter(self.by_mark.__contains__, reversed(blocks))
        found = (history for mark in marks if (history := self.by_mark[mark]).tenant == tenant.name)
        return next(found, None)

    def refill_s(self, engine: EngineState) -> float:
        """How long it takes to read as much as its cache holds."""
        return self._prefixes.mirror(engine).capacity.tokens * engine.pacer.costs.token_s

    def on_return(self, history: History, turn: Turn, is_resident: bool, now: float) -> None:
        """What is left of a history that was evicted is not worth keeping."""
        if history.pause.took_s is None:
            history.pause.took_s = now - history.pause.began_s
        if (claim := self._prefixes.mirror(history.engine).claims.get(history.extent)) is not None:
            claim.until_s = now + is_resident * self._keep_s(turn, history.engine, True, now)

    def on_start(self, key: VisitKey, turn: Turn, engine: EngineState, read_tokens: int, now: float) -> None:
        self.on_abort(key)
        history, mirror = self.continued_by(turn.blocks, turn.tenant), self._prefixes.mirror(engine)
        depth_tokens = None
        if history is not None:
            self.on_return(history, turn, False, now)
            if history.engine is engine and history.extent.has_depth:
                depth_tokens = mirror.depth_tokens(history.extent)
        extent = self._prefixes.on_dispatch(engine, turn.blocks, turn.block_tokens, is_pinned=True)
        mirror.claims[extent] = Claim(turn.tenant, turn.level, math.inf, now)
        mirror.rests_until_s = max(mirror.rests_until_s, now + 2 * read_tokens * engine.pacer.costs.token_s)
        self.visits[key] = Visit(turn, now, mirror, extent, history, depth_tokens)

    def on_abort(self, key: VisitKey) -> None:
        if (visit := self.visits.pop(key, None)) is not None:
            visit.mirror.release(visit.extent)

    def on_answer(
        self, key: VisitKey, turn: Turn, engine: EngineState, calls_tool: bool, hit: float | None, now: float
    ) -> None:
        """`hit` is the share of the prompt that the engine says it had cached."""
        visit, prompt_tokens = self.visits.get(key), len(turn.blocks) * turn.block_tokens
        self.on_abort(key)
        if visit is not None and (history := visit.history) is not None:
            if self.by_mark.get(history.mark) is history:
                del self.by_mark[history.mark]
            if hit is not None and visit.depth_tokens is not None:
                _learn_capacity(visit, history, visit.depth_tokens, hit)
        if turn.session is not None:
            self.agent_ids.put(turn.session, None)
        if not turn.blocks:
            return
        extent = self._prefixes.on_dispatch(engine, turn.blocks, turn.block_tokens)
        if extent.blocks:
            until_s = now + self._keep_s(turn, engine, calls_tool, now)
            self._prefixes.mirror(engine).claims[extent] = Claim(turn.tenant, turn.level, until_s, now)
        mark = turn.blocks[-1 - len(turn.blocks) // 16]
        pause = self._pauses_of(turn, calls_tool).begin(now)
        self.by_mark.put(mark, History(turn.tenant.name, mark, prompt_tokens, engine, extent, pause))

    def _keep_s(self, turn: Turn, engine: EngineState, calls_tool: bool, now: float) -> float:
        return self._pauses_of(turn, calls_tool).keep_s(self.refill_s(engine), now)

    def _pauses_of(self, turn: Turn, calls_tool: bool) -> Pauses:
        key = turn.model, calls_tool
        return self._pauses.get(key) or self._pauses.setdefault(key, Pauses(calls_tool / 2))


def _learn_capacity(visit: Visit, history: History, depth_tokens: float, cached_share: float) -> None:
    turn, capacity = visit.turn, visit.mirror.capacity
    lost_tokens = max(0.0, history.tokens - cached_share * len(turn.blocks) * turn.block_tokens)
    if lost_tokens <= history.tokens * tuning.SMALL_PART:
        capacity.on_kept(depth_tokens - lost_tokens)
    else:
        capacity.on_lost(depth_tokens - lost_tokens, history.pause.began_s, visit.started_s)
