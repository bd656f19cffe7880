"""A load report, kept true until the next by what we dispatch and see end."""

from __future__ import annotations

from itertools import takewhile
from typing import TYPE_CHECKING

from tidegate.core.reports import LoadReport

if TYPE_CHECKING:
    from tidegate.core.engine import Engine, Flight


class Snapshot:
    """Whatever was dispatched after the probe left is taken to be missing from its answer."""

    def __init__(self, report: LoadReport, engine: Engine, asked_s: float, received_s: float) -> None:
        self.report = report
        self.reported_sequences = (report.running or 0) + (report.waiting or 0)
        self.asked_s = asked_s
        self.received_s = received_s
        # Waiters that two reports in a row show are stuck, not just passing between two steps.
        previous = engine.last_snapshot
        self.standing_queue = min(report.waiting or 0, previous.report.waiting or 0) if previous else 0
        unseen = list(takewhile(lambda flight: flight.started_s >= asked_s, reversed(engine.flights)))
        self.added_sequences = sum(flight.request.sequences for flight in unseen)
        self._added_tokens = sum(flight.request.prompt_tokens for flight in unseen)
        self._freed_tokens = 0.0
        seen_tokens = engine.prompt_tokens - self._added_tokens
        # Prompts that share blocks free less than their length.
        self._private_share = min(1.0, (report.kv_tokens or 0) / max(seen_tokens, 1))
        self._seen_pending_tokens = engine.prefill.pending_prompt_tokens - sum(
            flight.uncached_tokens for flight in unseen if flight in engine.prefill.pending
        )

    def on_start(self, flight: Flight) -> None:
        self.added_sequences += flight.request.sequences
        self._added_tokens += flight.request.prompt_tokens

    def on_end(self, flight: Flight) -> None:
        request = flight.request
        self.added_sequences -= request.sequences
        if flight.started_s >= self.asked_s:
            self._added_tokens -= request.prompt_tokens
        else:
            self._freed_tokens += request.prompt_tokens * self._private_share + request.output_tokens

    def sequences(self, own_sequences: int) -> tuple[int | None, int | None]:
        """Running and waiting. Together they are never fewer than we have in flight."""
        running, waiting = self.report.running, self.report.waiting
        if running is None:
            return None, waiting
        running += self.added_sequences
        if running < 0 and waiting is not None:
            waiting = max(0, waiting + running)
        return max(0, running, own_sequences - (waiting or 0)), waiting

    def kv_tokens(self) -> int | None:
        if self.report.kv_tokens is None:
            return None
        return max(0, self.report.kv_tokens - round(self._freed_tokens)) + self._added_tokens

    def pending_prefill_tokens(self, own_pending_tokens: int) -> int | None:
        if self.report.pending_prefill_tokens is None:
            return None
        return max(0, self.report.pending_prefill_tokens + own_pending_tokens - self._seen_pending_tokens)
