"""The gateway in virtual time: it feeds the real core with events, and carries out its decisions."""

import math
from collections.abc import Callable
from functools import partial
from random import Random

from tidegate.config.core_settings import core_settings, core_tenant
from tidegate.config.errors import ConfigError
from tidegate.config.serve import TenantConfig
from tidegate.config.terms import Terms
from tidegate.core.dispatcher import Dispatcher
from tidegate.core.engines.state import EngineState
from tidegate.core.types.request import Arrival, Tenant
from tidegate.driver import Driver
from tidegate.sim.call import Call, Surroundings
from tidegate.sim.clock import Clock
from tidegate.sim.engine import ModelledEngine
from tidegate.sim.faults import FaultKind
from tidegate.sim.results import Result, row_terms
from tidegate.sim.scenario import Scenario
from tidegate.sim.traces.rows import BYTES_PER_TOKEN, DEFAULT_TENANT, Row

Progress = Callable[[int], None]
"""Told how many more requests have ended."""
PROGRESS_STRIDE = 64


class Simulation:
    """Owns one run: its clock, its core, its modelled engines and its results."""

    def __init__(self, scenario: Scenario, rows: list[Row]) -> None:
        self.scenario = scenario
        self.clock = Clock()
        self.results: list[Result] = []
        self._rows = rows
        self._rng = Random(scenario.seed)
        self.core = Dispatcher(core_settings(scenario.config), self._rng)
        self.engines: dict[EngineState, ModelledEngine] = {}
        self._driver = Driver(self.core, lambda: self.clock.now, self.clock.soon, self.clock.after)
        self._surroundings = Surroundings(
            scenario, self.clock, self._driver, self.engines, self.results.append
        )
        self._add_engines()
        self._give_up_s = self._plan_faults()
        self.clock.at(0.0, self._arrive)

    def run(self, progress: Progress | None = None, check: Callable[[], None] | None = None) -> list[Result]:
        """Play the trace until every request has ended. `check` is called after every event."""
        clock, results, reported = self.clock, self.results, 0
        while len(results) < len(self._rows):
            clock.advance()
            if check is not None:
                check()
            if progress is not None and len(results) >= reported + PROGRESS_STRIDE:
                progress(len(results) - reported)
                reported = len(results)
        if progress is not None:
            progress(len(results) - reported)
        return results

    def _add_engines(self) -> None:
        config, core, tell = self.scenario.config, self.core, self._driver.tell
        models = sorted({row.model for row in self._rows})
        for name, role, service, profile in self.scenario.engine_specs(core.settings):
            engine = EngineState(name, role, service)
            modelled = self.engines[engine] = ModelledEngine(profile, config.scheduling_policy, self.clock)
            tell(core.add_engine, engine)
            tell(core.on_info, engine, modelled.info(models))
            tell(core.on_health, engine, True)
            tell(core.on_report, engine, modelled.report(), 0.0)
            self.clock.at(self._rng.random() * config.probe_interval_secs, partial(self._probe, engine))

    def _plan_faults(self) -> float:
        """Returns the time after which nothing but the core itself can help a waiter."""
        config, engines = self.scenario.config, list(self.engines.values())
        settled_s = self._rows[-1].arrival_s
        for fault in self.scenario.faults:
            if fault.engine_index >= len(engines):
                raise ConfigError(
                    f"a fault names engine {fault.engine_index}; the last is {len(engines) - 1}"
                )
            self.clock.at(fault.from_s, partial(engines[fault.engine_index].inflict, fault))
            settled_s = max(settled_s, fault.until_s if fault.until_s < math.inf else fault.from_s)
        return settled_s + config.queue_timeout_secs + config.cb_cool_down_secs

    def _arrive(self) -> None:
        row = self._rows[self.core.arrived]
        Call(self._surroundings, row, self._describe(row))
        if self.core.arrived < len(self._rows):
            self.clock.at(self._rows[self.core.arrived].arrival_s, self._arrive)

    def _describe(self, row: Row) -> Arrival:
        config = self.scenario.config
        tenant, terms = Tenant(name=DEFAULT_TENANT), Terms(row.priority, False, None, None)
        if not self.scenario.plain_router:
            tenant = core_tenant(row.tenant, config.tenants.get(row.tenant, TenantConfig()))
            terms = row_terms(row, config)
        return Arrival(
            id="",
            time_s=row.arrival_s,
            model=row.model,
            tenant=tenant,
            sequences=row.sequences,
            body_bytes=row.prompt_tokens * BYTES_PER_TOKEN,
            stream=row.stream,
            max_output_tokens=row.max_output_tokens,
            **terms._asdict(),
        )

    def _probe(self, engine: EngineState) -> None:
        core, now, modelled = self.core, self.clock.now, self.engines[engine]
        healthy = not modelled.suffers(FaultKind.DIE)
        self._driver.tell(core.on_health, engine, healthy)
        self._driver.tell(core.on_report, engine, modelled.report() if healthy else None, now)
        self._give_up_if_stuck()
        interval_s = self.scenario.config.probe_interval_secs
        intervals = 1
        if core.ended.total() == core.arrived < len(self._rows):  # a lull: only its last probes matter
            intervals = max(1, int((self._rows[core.arrived].arrival_s - now) / interval_s) - 1)
        self.clock.at(now + intervals * interval_s, partial(self._probe, engine))

    def _give_up_if_stuck(self) -> None:
        """Batch work would wait for ever for engines that never return."""
        now = self.clock.now
        if self.core.running:
            self._give_up_s = max(self._give_up_s, now + self.scenario.config.cb_cool_down_secs + 1)
        elif now > self._give_up_s:
            self._driver.tell(self.core.refuse_waiters)
