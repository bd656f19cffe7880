"""How long answers are. No request says how long its own will be."""

from bisect import bisect_left, bisect_right, insort
from collections import deque

from tidegate.core import tuning

_UNTIL_SEEN_TOKENS = (32, 128, 512)  # placeholders, which the first real answers outnumber


class AnswerLengths:
    """Owns the lengths of one model's recent answers."""

    def __init__(self) -> None:
        self._recent = deque(_UNTIL_SEEN_TOKENS)
        self._sorted = sorted(self._recent)
        self._total = sum(self._recent)
        self.mean = self._total / len(self._recent)

    @property
    def short(self) -> int:
        """The lower quartile."""
        return self._sorted[len(self._sorted) // 4]

    def share_between(self, shortest: float, longest: float, reached: float, limit: float) -> float:
        """Of the answers that get past `reached` tokens and stop at `limit`, those that end in this range."""
        lengths, shortest = self._sorted, max(shortest, reached)
        if shortest >= min(longest, limit):
            return 0.0
        count = len(lengths) + 1  # one more stands for all that are longer than any seen
        up_to = count if longest >= limit else bisect_right(lengths, longest)
        return (up_to - bisect_right(lengths, shortest)) / (count - bisect_right(lengths, reached))

    def add(self, tokens: int) -> None:
        recent, lengths = self._recent, self._sorted
        recent.append(tokens)
        insort(lengths, tokens)
        self._total += tokens
        if len(recent) > tuning.KEPT_LENGTHS:
            oldest = recent.popleft()
            del lengths[bisect_left(lengths, oldest)]
            self._total -= oldest
        self.mean = self._total / len(recent)
