"""Which engine probably holds which prefix: each cache is mirrored as an LRU of its capacity."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from tidegate.core.engines.state import EngineState
from tidegate.core.types.ticket import Ticket

ASSUMED_CAPACITY_TOKENS = 256_000
MAX_BLOCKS_PER_ENGINE = 32_768


@dataclass(slots=True)
class Mirror:
    """Owns the blocks that one engine was sent, least recently used first, each with its tokens."""

    blocks: OrderedDict[int, float] = field(default_factory=OrderedDict)
    tokens: float = 0.0


class PrefixIndex:
    """Owns all that is known of the engines' caches."""

    def __init__(self) -> None:
        self._mirrors: dict[EngineState, Mirror] = {}
        self._latest: dict[int, EngineState] = {}  # where each block was last sent

    def __len__(self) -> int:
        return len(self._latest)

    def blocks_on(self, engine: EngineState) -> int:
        return len(self._mirrors[engine].blocks) if engine in self._mirrors else 0

    def holder(self, ticket: Ticket) -> EngineState | None:
        """The engine that was last sent the longest known prefix of this prompt."""
        blocks = ticket.size.blocks
        known = _known_blocks(blocks, self._latest) if blocks else 0
        return self._latest[blocks[known - 1]] if known else None

    def cached_tokens(self, engine: EngineState, ticket: Ticket) -> int:
        """Of this prompt, those that the engine has been sent and has had room to keep."""
        blocks = ticket.size.blocks
        if not blocks or (mirror := self._mirrors.get(engine)) is None:
            return 0
        tokens = round(_known_blocks(blocks, mirror.blocks) * ticket.block_tokens)
        return tokens if tokens < ticket.prompt_tokens else ticket.prompt_tokens

    def on_dispatch(self, engine: EngineState, blocks: Sequence[int], block_tokens: float) -> None:
        if not blocks:
            return
        mirror = self._mirrors.get(engine) or self._mirrors.setdefault(engine, Mirror())
        held, last_first = mirror.blocks, dict.fromkeys(reversed(blocks), engine)
        self._latest.update(last_first)
        before = len(held)
        for block in last_first:
            if block in held:
                held.move_to_end(block)
            else:
                held[block] = block_tokens
        mirror.tokens += (len(held) - before) * block_tokens
        capacity_tokens = engine.info.kv_capacity_tokens or ASSUMED_CAPACITY_TOKENS
        while held and (mirror.tokens >= capacity_tokens + 1 or len(held) > MAX_BLOCKS_PER_ENGINE):
            self._drop(engine, mirror, next(iter(held)))

    def on_unread(self, engine: EngineState, ticket: Ticket, cached_tokens: int) -> None:
        """The engine has not read this prompt after all. It keeps the `cached_tokens` that it had before."""
        if ticket.size.blocks and (mirror := self._mirrors.get(engine)) is not None:
            for block in ticket.size.blocks[round(cached_tokens / ticket.block_tokens) :]:
                if block in mirror.blocks:
                    self._drop(engine, mirror, block)

    def forget(self, engine: EngineState) -> None:
        if (mirror := self._mirrors.pop(engine, None)) is not None:
            for block in list(mirror.blocks):
                self._drop(engine, mirror, block)

    def _drop(self, engine: EngineState, mirror: Mirror, block: int) -> None:
        mirror.tokens -= mirror.blocks.pop(block)
        if self._latest.get(block) is engine:
            del self._latest[block]


def _known_blocks(blocks: Sequence[int], known: Container[int]) -> int:
    """A prompt's later blocks are evicted before its earlier ones, so what is known is always a prefix."""
    if blocks[0] not in known:
        return 0
    if blocks[-1] in known:
        return len(blocks)
    return bisect_left(blocks, True, key=lambda block: block not in known)
