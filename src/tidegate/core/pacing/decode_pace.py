"""How many tokens a second an engine emits, and how far its streams are ahead of their targets."""

import heapq
import math
from itertools import count

from tidegate.core.pacing.window import Window
from tidegate.core.types.ratio import Ratio
from tidegate.core.types.targets import GRACE_TOKENS
from tidegate.core.types.work import Work

# Streams are steered to this share of their target gap; the rest absorbs our errors.
TARGET_MARGIN = 0.9
SAMPLE_S = 0.1
WHOLE_SAMPLE_S = 0.005  # more samples than this teach nothing more
MEMORY_S = 2.0  # longer than a large prompt's stall, shorter than an answer
TARGET_MEMORY_S = 30.0
CAUTION_S = 15.0


class DecodePace:
    def __init__(self) -> None:
        self.streams: set[Work] = set()
        self.best_gap_s = math.inf
        self.window = Window()
        self._solo_gap_s = 0.0  # the gap of a stream that had the engine to itself
        self._throughput = Ratio()
        self._due: list[tuple[float, int, Work]] = []  # a heap of lower bounds, raised when read
        self._tiebreak = count()
        self._tokens = self._stream_seconds = 0.0  # since the last sample
        self._counted_s = self._sampled_s = self._learned_s = 0.0
        self._target_s, self._target_until_s = math.inf, -math.inf
        self._too_slow_s = -math.inf

    @property
    def tokens_per_s(self) -> float:
        """Over all sequences; 0 until something is known."""
        return self._throughput.value

    def target_gap_s(self, own_target_s: float | None, now: float) -> float | None:
        """The gap to keep for a request. Without a target that the engine can meet, that of the others."""
        if own_target_s is not None and own_target_s > self._solo_gap_s:
            self._target_s, self._target_until_s = own_target_s, now + TARGET_MEMORY_S
        if now > self._target_until_s or self._target_s <= self._solo_gap_s:
            return None
        return self._target_s * TARGET_MARGIN

    def sequences_on_pace(self, gap_s: float) -> float:
        """By Little's law, an engine that emits R tokens a second keeps R * gap sequences on pace.

        A larger batch raises R, which only trying shows. So it rounds up, unless the target was just missed.
        """
        sequences = self._throughput.value * gap_s
        return math.ceil(sequences) if self._learned_s - self._too_slow_s > CAUTION_S else sequences

    def on_first_token(self, work: Work, paced: bool, now: float) -> None:
        self._count_time(now)
        if not self.streams:
            self._sampled_s = now
        self.streams.add(work)
        if paced and work.tpot_target_s is not None:
            heapq.heappush(self._due, (now, next(self._tiebreak), work))

    def on_tokens(self, work: Work, tokens: int, decoding: int, now: float) -> None:
        if work not in self.streams:
            return
        self._tokens += tokens / work.sequences
        if now - self._sampled_s >= SAMPLE_S:
            self._count_time(now)
            self._learn(self._tokens, self._stream_seconds, max(decoding, 1), now)
            self._tokens = self._stream_seconds = 0.0
            self._sampled_s = now

    def on_whole_answer(self, work: Work, prefill_s: float, batch_size: int, now: float) -> None:
        """Without streams to watch, an answer's duration gives its mean gap."""
        if self.streams:
            return
        if (work.tpot_target_s or 0.0) > self._solo_gap_s:
            self.window.on_whole_answer(work, batch_size, now)
        if now - self._learned_s >= WHOLE_SAMPLE_S:
            elapsed_s = now - work.started_s
            tokens = max(work.output_tokens / work.sequences, GRACE_TOKENS)
            gap_s = max(elapsed_s - prefill_s, elapsed_s / 2) / tokens
            company = (work.batch_size_at_start + batch_size) / 2
            # Every answer counts alike, since a long one mostly tells of the past.
            self._learn(GRACE_TOKENS, gap_s * GRACE_TOKENS, company, now)

    def forget(self, work: Work, now: float) -> None:
        if work in self.streams:
            self._count_time(now)
            self.streams.remove(work)
            if not self.streams:
                self._due.clear()

    def can_stall(self, stall_s: float, now: float) -> bool:
        """Whether every stream would still be on pace after standing still for so long."""
        due = self._due
        while due and due[0][0] < now + stall_s:
            _, tiebreak, work = due[0]
            if work not in self.streams or work.first_token_s is None or work.tpot_target_s is None:
                heapq.heappop(due)
                continue
            gap_s = work.tpot_target_s
            tokens = max(work.output_tokens / work.sequences, GRACE_TOKENS)
            due_s = work.first_token_s + gap_s * tokens
            if due_s >= now + stall_s:
                heapq.heapreplace(due, (due_s, tiebreak, work))
            elif due_s < now - gap_s * GRACE_TOKENS:
                heapq.heappop(due)  # beyond saving, and must not hold the engine for ever
            else:
                return False
        return True

    def _count_time(self, now: float) -> None:
        self._stream_seconds += len(self.streams) * (now - self._counted_s)
        self._counted_s = now

    def _learn(self, tokens: float, seconds: float, sequences: float, now: float) -> None:
        """Some sequences gave `tokens` in `seconds` between them; the others are taken to be as fast."""
        self._throughput.add(tokens * sequences, seconds, math.exp((self._learned_s - now) / MEMORY_S))
        self._learned_s = now
        if sequences > self._throughput.value * self._target_s:
            self._too_slow_s = now
        gap_s = seconds / tokens
        self.best_gap_s = min(self.best_gap_s, gap_s)
        self._solo_gap_s = gap_s if sequences <= 1 else min(self._solo_gap_s, gap_s)
