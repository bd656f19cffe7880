"""One simulated request, from the client's side and the relay's: attempts, timeouts and the ending."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from msgspec import structs

from tidegate.core.engine import Flight
from tidegate.core.outcomes import Outcome, Usage
from tidegate.core.request import DONE, Request
from tidegate.sim.engine import Job
from tidegate.sim.results import Result, is_in_time, patience_s
from tidegate.sim.traces.rows import Row

if TYPE_CHECKING:
    from tidegate.sim.simulation import Simulation


class Call:
    def __init__(self, simulation: Simulation, row: Row, request: Request) -> None:
        self.simulation, self.row, self.request = simulation, row, request
        self.attempt: Attempt | None = None
        self._sent_s: float | None = None  # of a request that does not stream, since its arrival
        request.owner = self
        scenario, clock = simulation.scenario, simulation.clock
        if row.leaves_after_s is not None:
            clock.at(clock.now + row.leaves_after_s, self._leave)
        if (wait_s := patience_s(row, scenario.config, scenario.patience_s)) is not None:
            clock.at(clock.now + wait_s, self._leave_if_unanswered)

    def carry_out(self) -> None:
        """Do what the core has decided."""
        request = self.request
        if request.refusal is not None:
            self._record(Outcome.REFUSED, request.refusal.reason.value, None)
        elif flight := request.prefill_flight or request.flight:
            self.attempt = Attempt(self, flight)
            if not request.stream:
                self._sent_s = flight.started_s - request.arrival_s

    def end(
        self,
        outcome: Outcome,
        reason: str | None = None,
        usage: Usage | None = None,
        culprit: Flight | None = None,
    ) -> None:
        if self.request.stage is DONE:
            return
        if self.attempt is not None:
            self.attempt.close()
        self.simulation.core.finish(self.request, outcome, self.simulation.clock.now, usage, culprit)
        self._record(outcome, reason, usage.cached_tokens if usage else None)

    def _leave(self) -> None:
        self.end(Outcome.CANCELLED)

    def _leave_if_unanswered(self) -> None:
        if self.request.first_token_s is None:
            self._leave()

    def _record(self, outcome: Outcome, reason: str | None, cached_tokens: int | None) -> None:
        request, row, simulation = self.request, self.row, self.simulation
        tokens, end_s = request.output_tokens, simulation.clock.now - row.arrival_s
        first_s = None if request.first_token_s is None else request.first_token_s - row.arrival_s
        in_time = outcome is Outcome.COMPLETED and is_in_time(
            row, simulation.scenario.config, tokens, first_s, end_s
        )
        started_s = next(time_s for time_s in (first_s, self._sent_s, end_s) if time_s is not None)
        simulation.results.append(
            Result(row, outcome, reason, in_time, tokens, cached_tokens, first_s, end_s, started_s)
        )


class Attempt:
    """One connection to an engine."""

    def __init__(self, call: Call, flight: Flight) -> None:
        simulation, row = call.simulation, call.row
        self._call, self._flight, self._core, self._clock = call, flight, simulation.core, simulation.clock
        self._engine = simulation.engines[flight.engine]
        self._is_prefill = flight is call.request.prefill_flight
        self._streams = row.stream and not self._is_prefill
        config = simulation.scenario.config
        self._idle_timeout_s = config.stream_idle_timeout_secs
        first_timeout_s = config.first_byte_timeout_secs if row.stream else config.request_timeout_secs
        self._timeout_s = self._clock.now + first_timeout_s
        if row.priority != call.request.priority:
            row = structs.replace(row, priority=call.request.priority)
        if self._is_prefill:
            row = structs.replace(row, output_tokens=1, sequences=1)
        self._job: Job | None = self._engine.start(row, self)
        self._watch()

    def close(self) -> None:
        self._call.attempt, self._timeout_s = None, math.inf
        if self._job is not None:
            self._engine.abort(self._job)
            self._job = None

    def on_tokens(self, tokens: int) -> None:
        if self._streams:
            now = self._clock.now
            self._timeout_s = now + self._idle_timeout_s
            self._core.on_tokens(self._call.request, tokens, now)

    def on_complete(self) -> None:
        call, job = self._call, self._job
        assert job is not None
        if self._is_prefill:
            self.close()
            self._core.on_prefill_done(call.request, self._clock.now)
            call.carry_out()
        else:
            call.end(
                Outcome.COMPLETED, usage=Usage(call.row.prompt_tokens, job.sent_tokens, job.cached_tokens)
            )

    def on_invalid(self) -> None:
        self._call.end(Outcome.INVALID, "too_long")

    def on_error(self, busy: bool) -> None:
        if self._call.attempt is self:
            self._retry_or_fail(busy, "engine_error")

    def _retry_or_fail(self, busy: bool, reason: str) -> None:
        call = self._call
        self.close()
        unanswered = call.request.first_token_s is None
        if not (unanswered and self._core.retry(call.request, self._flight, busy, self._clock.now)):
            call.end(Outcome.FAILED, reason, culprit=self._flight)

    def _watch(self) -> None:
        now = self._clock.now
        if now >= self._timeout_s:
            self._retry_or_fail(False, "engine_timeout")
        elif self._timeout_s < math.inf:
            self._clock.at(min(self._timeout_s, now + self._idle_timeout_s), self._watch)
