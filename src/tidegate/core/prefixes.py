"""Which engine probably holds which prefix: each cache is mirrored as an LRU of its capacity."""

from bisect import bisect_left

from tidegate.core.engine import Engine
from tidegate.core.request import Request

ASSUMED_CAPACITY_TOKENS = 256_000
MAX_BLOCKS_PER_ENGINE = 32_768


def cached_tokens(engine: Engine, request: Request) -> int:
    blocks, cached = request.blocks, engine.cached_blocks
    if not blocks or blocks[0] not in cached:
        return 0
    # A block is touched after those that follow it, so what is held is always a prefix.
    held = bisect_left(blocks, True, key=lambda block: block not in cached)
    return min(int(held * request.block_tokens), request.prompt_tokens)


class PrefixIndex:
    def __init__(self) -> None:
        self._latest: dict[int, Engine] = {}  # where each block was last sent

    def __len__(self) -> int:
        return len(self._latest)

    def holder(self, request: Request) -> Engine | None:
        """The engine that was last sent the longest known prefix of this prompt."""
        blocks, latest = request.blocks, self._latest
        if not blocks or blocks[0] not in latest:
            return None
        known = bisect_left(blocks, True, key=lambda block: block not in latest)
        return latest[blocks[known - 1]]

    def remember(self, engine: Engine, request: Request) -> None:
        if not request.blocks:
            return
        cached, latest = engine.cached_blocks, self._latest
        for block in reversed(request.blocks):
            cached[block] = None
            cached.move_to_end(block)
            latest[block] = engine
        capacity_tokens = engine.info.kv_capacity_tokens or ASSUMED_CAPACITY_TOKENS
        self.trim(engine, min(int(capacity_tokens / request.block_tokens), MAX_BLOCKS_PER_ENGINE))

    def trim(self, engine: Engine, blocks: int) -> None:
        cached, latest = engine.cached_blocks, self._latest
        while len(cached) > blocks:
            block, _ = cached.popitem(last=False)
            if latest.get(block) is engine:
                del latest[block]
