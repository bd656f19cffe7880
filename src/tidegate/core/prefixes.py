"""Which engine probably holds which prefix: each cache is mirrored as an LRU of its capacity."""

from bisect import bisect_left
from collections.abc import Container, Sequence

from tidegate.core.engine import Engine
from tidegate.core.request import Request

ASSUMED_CAPACITY_TOKENS = 256_000
MAX_BLOCKS_PER_ENGINE = 32_768


def cached_tokens(engine: Engine, request: Request) -> int:
    if not request.blocks:
        return 0
    tokens = int(_known_blocks(request.blocks, engine.cached_blocks) * request.block_tokens)
    return tokens if tokens < request.prompt_tokens else request.prompt_tokens


def _known_blocks(blocks: Sequence[int], known: Container[int]) -> int:
    """A block is touched after those that follow it, so what is known is always a prefix."""
    if blocks[0] not in known:
        return 0
    if blocks[-1] in known:
        return len(blocks)
    return bisect_left(blocks, True, key=lambda block: block not in known)


class PrefixIndex:
    def __init__(self) -> None:
        self._latest: dict[int, Engine] = {}  # where each block was last sent

    def __len__(self) -> int:
        return len(self._latest)

    def holder(self, request: Request) -> Engine | None:
        """The engine that was last sent the longest known prefix of this prompt."""
        known = _known_blocks(request.blocks, self._latest) if request.blocks else 0
        return self._latest[request.blocks[known - 1]] if known else None

    def remember(self, engine: Engine, request: Request) -> None:
        if not request.blocks:
            return
        cached, last_first = engine.cached_blocks, dict.fromkeys(reversed(request.blocks), engine)
        self._latest.update(last_first)
        for block in last_first:
            if block in cached:
                cached.move_to_end(block)
            else:
                cached[block] = None
        capacity_tokens = engine.info.kv_capacity_tokens or ASSUMED_CAPACITY_TOKENS
        self.trim(engine, min(int(capacity_tokens / request.block_tokens), MAX_BLOCKS_PER_ENGINE))

    def trim(self, engine: Engine, blocks: int) -> None:
        cached, latest = engine.cached_blocks, self._latest
        while len(cached) > blocks:
            block, _ = cached.popitem(last=False)
            if latest.get(block) is engine:
                del latest[block]
