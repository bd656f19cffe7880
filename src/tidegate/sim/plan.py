"""Searches for the smallest fleet that serves some traffic, or the most traffic that a fleet serves."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from tidegate.config.errors import ConfigError
from tidegate.sim.reports.summary import Summary
from tidegate.sim.scenario import Scenario, default_engines
from tidegate.sim.traces.rows import Row, requests_per_s, sped_up

MOST_ENGINES = 4096
RATE_PRECISION = 1.03
LEAST_SPEED = 1e-4
STEADY_S = 60.0  # a shorter run would end before its queues had grown
MOST_REPEATED_ROWS = 200_000
ALONE_S = 3600.0  # requests this far apart do not meet
_BLOCK_ID_BITS = 64

Play = Callable[[Scenario, list[Row]], Summary]


class Trial(NamedTuple):
    engines: int
    speed: float
    summary: Summary


class Planner:
    def __init__(self, scenario: Scenario, rows: list[Row], goal: float, play: Play) -> None:
        self.trials: list[Trial] = []
        self._scenario, self._rows, self._goal, self._play = scenario, rows, goal, play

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
        best, too_fast, speed = None, math.inf, 1.0
        while best is None or too_fast / best.speed > RATE_PRECISION:
            trial = self._try(engines, speed, steady=True)
            best, too_fast = (trial, too_fast) if self._meets(trial) else (best, speed)
            if best is None and speed < LEAST_SPEED:
                raise self._unreachable("at any rate, as too many requests share a time", trial.summary)
            speed = speed / 2 if best is None else min(best.speed * 2, math.sqrt(best.speed * too_fast))
        return best

    def _meets(self, trial: Trial) -> bool:
        return trial.summary.in_time >= self._goal

    def _try(self, engines: int, speed: float, steady: bool = False) -> Trial:
        rows = sped_up(self._rows, speed)
        scenario = dataclasses.replace(
            self._scenario, engines=engines, name=f"fleet of {engines}, load {speed:.3g}x"
        )
        self.trials.append(Trial(engines, speed, self._play(scenario, _repeated(rows) if steady else rows)))
        return self.trials[-1]

    def _require_reachable(self, engines: int) -> None:
        apart = [structs.replace(row, arrival_s=index * ALONE_S) for index, row in enumerate(self._rows)]
        summary = self._play(
            dataclasses.replace(self._scenario, engines=engines, name="one at a time"), apart
        )
        if summary.in_time < self._goal:
            raise self._unreachable("even when each has the fleet to itself", summary)

    def _unreachable(self, when: str, summary: Summary) -> ConfigError:
        endings = ", ".join(f"{name} {count:,}" for name, count in summary.endings.items())
        return ConfigError(
            f"Only {summary.in_time:.1%} of the requests are in time {when} ({endings}). "
            "Loosen the targets, lower --in-time, or take a faster --profile."
        )


def least_engines(scenario: Scenario) -> int:
    """Buckets and pairs need every engine that they name."""
    config = scenario.config
    return default_engines(config, scenario.profiles) if config.buckets or config.has_pairs else 1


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
