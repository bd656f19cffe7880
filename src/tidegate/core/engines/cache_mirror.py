"""Our copy of one engine's prefix cache: an LRU of prompts, from whose ends it evicts."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, filterfalse, takewhile

from msgspec import Struct

from tidegate.core.engines.cache_capacity import CacheCapacity
from tidegate.core.types.turn import Claim

MAX_BLOCKS = 32_768


class Extent(Struct, eq=False, gc=False):
    """The blocks of one prompt that no later prompt has used, first to last."""

    blocks: list[int]
    block_tokens: float
    evicted_after_tokens: float | None = None  # the mirror's count, when it lost its first block

    @property
    def tokens(self) -> float:
        return len(self.blocks) * self.block_tokens

    @property
    def has_depth(self) -> bool:
        """Not if a later prompt has used all of its blocks."""
        return bool(self.blocks) or self.evicted_after_tokens is not None


class Mirror:
    """Owns the extents of one engine, their order, and the claims of sessions on them."""

    def __init__(self, reported_tokens: int | None) -> None:
        self.capacity = CacheCapacity(reported_tokens)
        self.extents: dict[int, Extent] = {}  # by block
        self.claims: dict[Extent, Claim] = {}
        self.tokens = self._evicted_tokens = 0.0
        self.rests_until_s = 0.0  # after a cold turn, so that the others get their work done
        self._idle: OrderedDict[Extent, None] = OrderedDict()  # least recently used first

    def residents(self, now: float) -> Iterator[tuple[Extent, Claim]]:
        """The histories that are in use, or are expected back."""
        return ((extent, claim) for extent, claim in self.claims.items() if claim.until_s > now)

    def victims(self, tokens: float, reused: Extent | None) -> Iterator[tuple[Claim, float]]:
        """The histories that so many more tokens would evict, and how many of each. Running ones go last."""
        excess_tokens = self.tokens + tokens - self.capacity.tokens
        for extent in chain(self._idle, filterfalse(self._idle.__contains__, self.claims)):
            if excess_tokens <= 0:
                return
            if extent is not reused:
                if (claim := self.claims.get(extent)) is not None:
                    yield claim, min(extent.tokens, excess_tokens)
                excess_tokens -= extent.tokens

    def depth_tokens(self, extent: Extent) -> float:
        """The capacity that it would have taken to keep all of it until now."""
        if extent.evicted_after_tokens is not None:
            return self.tokens + self._evicted_tokens - extent.evicted_after_tokens
        older = takewhile(lambda other: other is not extent, self._idle)
        return self.tokens - sum(other.tokens for other in older)

    def store(self, blocks: Sequence[int], block_tokens: float, is_pinned: bool) -> Extent:
        """A pinned extent is not evicted until it is `release`d."""
        extent = Extent([], block_tokens)
        fresh = dict.fromkeys(blocks, extent)
        extent.blocks += fresh
        earlier = self.extents.get(blocks[0])
        if earlier is not None and earlier.blocks == extent.blocks[: (known := len(earlier.blocks))]:
            earlier.blocks = []  # the usual case: a history has grown
            self._shrink(earlier, known)
            self._take_from_extents(dict.fromkeys(extent.blocks[known:]))
        else:
            self._take_from_extents(fresh)
        self.extents.update(fresh)
        self.tokens += len(fresh) * block_tokens
        if not is_pinned:
            self._idle[extent] = None
        return extent

    def release(self, extent: Extent) -> None:
        self.claims.pop(extent, None)
        if extent.blocks and self.extents.get(extent.blocks[0]) is extent:  # or the mirror is a newer one
            self._idle[extent] = None

    def evict(self) -> list[int]:
        """Down to its capacity. Returns the blocks that went."""
        evicted: list[int] = []
        while self._idle:
            extent = next(iter(self._idle))
            blocks, block_tokens = extent.blocks, extent.block_tokens
            excess_tokens = self.tokens - self.capacity.tokens - 1
            count = max(int(excess_tokens // block_tokens) + 1, len(self.extents) - MAX_BLOCKS)
            if count <= 0:
                break
            if extent.evicted_after_tokens is None:
                extent.evicted_after_tokens = self._evicted_tokens
            gone = blocks[-count:]
            del blocks[-count:]
            for block in gone:
                del self.extents[block]
            evicted += gone
            self._evicted_tokens += len(gone) * block_tokens
            self._shrink(extent, len(gone))
        return evicted

    def drop(self, blocks: Iterable[int]) -> list[int]:
        """Returns those that it had."""
        held = dict.fromkeys(filter(self.extents.__contains__, blocks))
        self._take_from_extents(held)
        for block in held:
            del self.extents[block]
        return list(held)

    def _take_from_extents(self, blocks: dict[int, Extent] | dict[int, None]) -> None:
        for extent in dict.fromkeys(map(self.extents.get, blocks)):
            if extent is not None:
                before = len(extent.blocks)
                extent.blocks = list(filterfalse(blocks.__contains__, extent.blocks))
                self._shrink(extent, before - len(extent.blocks))

    def _shrink(self, extent: Extent, blocks: int) -> None:
        self.tokens -= blocks * extent.block_tokens
        if not extent.blocks:
            self._idle.pop(extent, None)
            self.claims.pop(extent, None)
