"""Searches for the smallest fleet that serves some traffic, or the most traffic that a fleet serves."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from tidegate.config.errors import ConfigError
from tidegate.sim.reports.summary import Summary, told_endings
from tidegate.sim.scenario import Scenario, default_engines
from tidegate.sim.traces.rows import Row, requests_per_s, sped_up

MOST_ENGINES = 4096
RATE_PRECISION = 1.03
LEAST_SPEED, MOST_SPEED = 1e-4, 1e9
STEADY_S = 60.0  # a shorter run would end before its queues had grown
MOST_REPEATED_ROWS = 200_000
ALONE_S = 3600.0  # requests this far apart do not meet
NEARBY_LOADS = (0.5, 0.75, 1.0, 1.25, 1.5, 2.0)  # multiples of a plan's
_BLOCK_ID_BITS = 64

Play = Callable[[Scenario, list[Row]], Summary]


Curve = dict[float, float]
"""The share in time, by engines or by load."""


class NoPlanError(ConfigError):
    """The targets cannot be met."""


class Neighbourhood(NamedTuple):
    """A plan, and how it fares if one of its two numbers changes."""

    engines: int
    load: float
    load_unit: str
    by_engines: Curve
    by_load: Curve


class Trial(NamedTuple):
    engines: int
    speed: float
    summary: Summary


class Planner:
    """Owns the trials of one search. The goal is a share of the requests that have a target."""

    def __init__(self, scenario: Scenario, rows: list[Row], goal: float, play: Play) -> None:
        self.trials: list[Trial] = []
        self._scenario, self._rows, self._goal, self._play = scenario, rows, goal, play
        self._repeats_trace = False

    def fewest_engines(self) -> Trial:
        least = least_engines(self._scenario)
        self._require_reachable(max(least, len(self._scenario.profiles)))
        too_few, enough = least - 1, self._try(least, 1)
        while not self._meets(enough):
            if enough.engines >= min(MOST_ENGINES, len(self._rows) * least):
                raise self._unreachable(f"with {enough.engines} engines", enough.summary)
            too_few, enough = enough.engines, self._try(enough.engines * 2, 1)
        while enough.engines - too_few > 1:
            trial = self._try((too_few + enough.engines) // 2, 1)
            too_few, enough = (too_few, trial) if self._meets(trial) else (trial.engines, enough)
        return enough

    def most_traffic(self) -> Trial:
        engines = self._scenario.engines
        if requests_per_s(self._rows) is None:
            raise ConfigError("The trace's requests all arrive at once, so it has no rate to scale.")
        self._require_reachable(engines)
        self._repeats_trace = True
        best, too_fast, speed = None, math.inf, 1.0
        while best is None or too_fast / best.speed > RATE_PRECISION:
            trial = self._try(engines, speed)
            best, too_fast = (trial, too_fast) if self._meets(trial) else (best, speed)
            if best is None and speed < LEAST_SPEED:
                raise self._unreachable("at any rate, as too many requests share a time", trial.summary)
            if speed > MOST_SPEED:
                raise ConfigError("So few requests have a target that they are in time at any rate.")
            speed = speed / 2 if best is None else min(best.speed * 2, math.sqrt(best.speed * too_fast))
        return best

    def around(self, plan: Trial) -> Neighbourhood:
        fleets = [self._try(count, plan.speed) for count in nearby_fleets(self._scenario, plan.engines)]
        loads = [self._try(plan.engines, plan.speed * load) for load in NEARBY_LOADS]
        return Neighbourhood(
            plan.engines,
            plan.summary.offered_requests_s,
            "Requests a second",
            {trial.engines: trial.summary.in_time for trial in fleets},
            {trial.summary.offered_requests_s: trial.summary.in_time for trial in loads},
        )

    def _meets(self, trial: Trial) -> bool:
        return trial.summary.in_time >= self._goal

    def _try(self, engines: int, speed: float) -> Trial:
        for trial in self.trials:
            if (trial.engines, trial.speed) == (engines, speed):
                return trial
        rows = sped_up(self._rows, speed)
        scenario = dataclasses.replace(
            self._scenario, engines=engines, name=f"fleet of {engines}, load {speed:.3g}x"
        )
        summary = self._play(scenario, _repeated(rows) if self._repeats_trace else rows)
        self.trials.append(Trial(engines, speed, summary))
        return self.trials[-1]

    def _require_reachable(self, engines: int) -> None:
        apart = [structs.replace(row, arrival_s=index * ALONE_S) for index, row in enumerate(self._rows)]
        summary = self._play(
            dataclasses.replace(self._scenario, engines=engines, name="one at a time"), apart
        )
        if summary.in_time < self._goal:
            raise self._unreachable("even when each has the fleet to itself", summary)

    def _unreachable(self, when: str, summary: Summary) -> ConfigError:
        endings = ", ".join(f"{name} {count:,}" for name, count in told_endings(summary).items())
        return NoPlanError(
            f"Only {summary.in_time:.1%} of the requests with a target are in time {when} ({endings}). "
            "Loosen the targets, lower --in-time, or take a faster --profile."
        )


def least_engines(scenario: Scenario) -> int:
    """Buckets and pairs need every engine that they name."""
    config = scenario.config
    return default_engines(config, scenario.profiles) if config.buckets or config.has_pairs else 1


def nearby_fleets(scenario: Scenario, engines: int) -> list[int]:
    counts = {engines - 1, engines + 1, *(round(engines * factor) for factor in (0.25, 0.5, 0.75, 1, 1.5))}
    return sorted(count for count in counts if count == engines or count >= least_engines(scenario))


def _repeated(rows: list[Row]) -> list[Row]:
    """A short trace, played over until it is long enough. One round shares no prefix with another."""
    period_s = rows[-1].arrival_s * len(rows) / (len(rows) - 1)
    rounds = min(math.ceil(STEADY_S / period_s), max(1, MOST_REPEATED_ROWS // len(rows)))
    return [
        structs.replace(
            row,
            arrival_s=row.arrival_s + turn * period_s,
            blocks=tuple(block + (turn << _BLOCK_ID_BITS) for block in row.blocks),
        )
        for turn in range(rounds)
        for row in rows
    ]
