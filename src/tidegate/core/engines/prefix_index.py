"""Which engine probably holds which prefix: each cache is mirrored as an LRU of its capacity."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Container, Sequence

from tidegate.core.engines.state import EngineState
from tidegate.core.types.ticket import Ticket

ASSUMED_CAPACITY_TOKENS = 256_000
MAX_BLOCKS_PER_ENGINE = 32_768


class PrefixIndex:
    """Owns all that is known of the engines' caches."""

    def __init__(self) -> None:
        self._mirrors: dict[EngineState, OrderedDict[int, None]] = {}  # least recently used first
        self._latest: dict[int, EngineState] = {}  # where each block was last sent

    def __len__(self) -> int:
        return len(self._latest)

    def blocks_on(self, engine: EngineState) -> int:
        return len(self._mirrors.get(engine, ()))

    def holder(self, ticket: Ticket) -> EngineState | None:
        """The engine that was last sent the longest known prefix of this prompt."""
        blocks = ticket.size.blocks
        known = _known_blocks(blocks, self._latest) if blocks else 0
        return self._latest[blocks[known - 1]] if known else None

    def cached_tokens(self, engine: EngineState, ticket: Ticket) -> int:
        blocks = ticket.size.blocks
        if not blocks:
            return 0
        tokens = round(_known_blocks(blocks, self._mirrors.get(engine, ())) * ticket.block_tokens)
        return tokens if tokens < ticket.prompt_tokens else ticket.prompt_tokens

    def on_dispatch(self, engine: EngineState, blocks: Sequence[int], block_tokens: float) -> None:
        if not blocks:
            return
        mirror = self._mirrors.get(engine) or self._mirrors.setdefault(engine, OrderedDict())
        last_first = dict.fromkeys(reversed(blocks), engine)
        self._latest.update(last_first)
        for block in last_first:
            if block in mirror:
                mirror.move_to_end(block)
            else:
                mirror[block] = None
        capacity_tokens = engine.info.kv_capacity_tokens or ASSUMED_CAPACITY_TOKENS
        self._trim(engine, min(int(capacity_tokens / block_tokens + 1e-6), MAX_BLOCKS_PER_ENGINE))

    def forget(self, engine: EngineState) -> None:
        if engine in self._mirrors:
            self._trim(engine, 0)
            del self._mirrors[engine]

    def _trim(self, engine: EngineState, blocks: int) -> None:
        mirror, latest = self._mirrors[engine], self._latest
        while len(mirror) > blocks:
            block, _ = mirror.popitem(last=False)
            if latest.get(block) is engine:
                del latest[block]


def _known_blocks(blocks: Sequence[int], known: Container[int]) -> int:
    """A prompt's later blocks are evicted before its earlier ones, so what is known is always a prefix."""
    if blocks[0] not in known:
        return 0
    if blocks[-1] in known:
        return len(blocks)
    return bisect_left(blocks, True, key=lambda block: block not in known)
