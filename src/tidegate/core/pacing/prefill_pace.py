"""How fast an engine gets through prompts, and how many it has yet to get through.

The speed is learned from first tokens: the time since the later of the request's dispatch and the
engine's previous first token, over the uncached tokens. An engine that makes requests wait for a slot
or for KV space therefore looks slower, and is sent less.
"""

import math

from tidegate.core.types.model import PRIOR_TOKEN_S
from tidegate.core.types.ratio import Ratio
from tidegate.core.types.work import Work

# A request costs something however short it is, so that tiny prompts do not count as free.
REQUEST_OVERHEAD_TOKENS = 32
HORIZON_S = 0.2  # a few steps: enough to keep an engine fed, too little to be a queue
KEEP = 0.97  # about the last thirty samples
LATENCY_MEMORY_S = 10.0
LATENCY_GROWTH = 2.0  # so that one long prompt is not taken for distance
BLIND_AFTER_S = 10.0
BLIND_STEP = 1.05


class PrefillPace:
    def __init__(self) -> None:
        self.pending: dict[Work, None] = {}  # dispatched and not yet answering, oldest first
        self.pending_prompt_tokens = 0
        self.latency_s = 0.0  # the quickest recent first token
        self._latency_until_s = -math.inf
        self._unqueued: Work | None = None
        self._speed = Ratio(PRIOR_TOKEN_S)
        self._free_since_s = -math.inf
        self._sampled_s = -math.inf

    @property
    def token_s(self) -> float:
        return self._speed.value

    @property
    def pending_work_tokens(self) -> int:
        return self.pending_prompt_tokens + REQUEST_OVERHEAD_TOKENS * len(self.pending)

    @property
    def horizon_s(self) -> float:
        """The work that it should have at hand. Twice the latency keeps a distant engine fed, as in TCP."""
        return max(HORIZON_S, 2 * self.latency_s)

    def seconds_for(self, uncached_tokens: float) -> float:
        return (uncached_tokens + REQUEST_OVERHEAD_TOKENS) * self._speed.value

    def on_start(self, work: Work) -> None:
        if not self.pending:
            self._unqueued = work
        self.pending[work] = None
        self.pending_prompt_tokens += work.uncached_tokens

    def forget(self, work: Work) -> None:
        if work in self.pending:
            del self.pending[work]
            self.pending_prompt_tokens -= work.uncached_tokens

    def advance(self, now: float) -> None:
        """A request that does not stream shows no first token: presume one when it is due."""
        while self.pending:
            oldest = next(iter(self.pending))
            if oldest.streams:
                return
            due_s = max(self._free_since_s, oldest.started_s) + self.seconds_for(oldest.uncached_tokens)
            if due_s > now:
                return
            self._free_since_s = due_s
            self.forget(oldest)

    def on_output(self, work: Work, now: float) -> None:
        """Its prompt is done, and so are those of the silent requests ahead of it."""
        if work not in self.pending:
            return
        work_before, since_s = self.pending_work_tokens, work.started_s
        while (oldest := next(iter(self.pending))) is not work and not oldest.streams:
            since_s = min(since_s, oldest.started_s)
            self.forget(oldest)
        self.forget(work)
        seconds = now - max(since_s, self._free_since_s)
        self._speed.add(seconds, work_before - self.pending_work_tokens, KEEP)
        self._free_since_s = self._sampled_s = now
        latency_s = now - work.started_s
        # Only a request that found no queue may raise it, or the queue would feed on its own delay.
        if latency_s <= self.latency_s or (work is self._unqueued and now > self._latency_until_s):
            self.latency_s = min(latency_s, self.latency_s * LATENCY_GROWTH or math.inf)
            self._latency_until_s = now + LATENCY_MEMORY_S

    def on_report(self, queueing: bool, now: float) -> None:
        """With no first tokens to learn from, the engine's own queue says which way the guess errs.

        An empty queue says that the guess is too slow only if the guess is holding requests back.
        """
        is_tested = queueing or self.pending_work_tokens * self.token_s >= self.horizon_s
        if self.pending and is_tested and now - self._sampled_s > BLIND_AFTER_S:
            guess_s = self._speed.value * (BLIND_STEP if queueing else 1 / BLIND_STEP)
            self._speed = Ratio(min(max(guess_s, PRIOR_TOKEN_S / 100), PRIOR_TOKEN_S * 100))
