"""Who holds which KV block. A block that nobody holds keeps its content until its room is needed."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable


class BlockPool:
    """Owns each KV block's count of holders, and the index of full blocks by their hashes."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders = [0] * num_blocks
        self._hashes: list[Hashable | None] = [None] * num_blocks
        self._by_hash: dict[Hashable, int] = {}
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def lookup(self, hashes: Iterable[Hashable]) -> list[int]:
        """The blocks of the longest cached prefix."""
        blocks = []
        for block_hash in hashes:
            block = self._by_hash.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def can_take(self, shared: list[int], num_new: int) -> bool:
        return num_new + sum(not self._holders[block] for block in shared) <= self.num_free

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            if not self._holders[block]:
                del self._evictable[block]
            self._holders[block] += 1

    def allocate(self, count: int) -> list[int]:
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def publish(self, blocks: Iterable[int], hashes: Iterable[Hashable]) -> None:
        """Let `lookup` find full blocks. Of two with the same content, the first stays."""
        for block, block_hash in zip(blocks, hashes, strict=True):
            if self._by_hash.setdefault(block_hash, block) == block:
                self._hashes[block] = block_hash

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # later blocks are useless without earlier ones: evict them first
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if self._hashes[block] is None:
                self._empty.append(block)
            else:
                self._evictable[block] = None

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._by_hash[self._hashes[block]]
        self._hashes[block] = None
        return block
