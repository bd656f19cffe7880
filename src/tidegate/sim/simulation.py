"""The gateway in virtual time: it feeds the real core with events, and carries out its decisions."""

import math
from collections.abc import Callable
from functools import partial
from random import Random

from tidegate.config.core_settings import core_settings, core_tenant
from tidegate.config.errors import ConfigError
from tidegate.config.serve import TenantConfig
from tidegate.core.dispatcher import TICK_S, Dispatcher
from tidegate.core.engine import Engine
from tidegate.core.request import Request
from tidegate.core.settings import Tenant
from tidegate.sim.call import Call
from tidegate.sim.clock import Clock
from tidegate.sim.engine import ModelledEngine
from tidegate.sim.faults import FaultKind
from tidegate.sim.results import Result, is_batch, row_targets_s
from tidegate.sim.scenario import Scenario
from tidegate.sim.traces.rows import BYTES_PER_TOKEN, DEFAULT_TENANT, Row

Progress = Callable[[int], None]
"""Told how many more requests have ended."""
PROGRESS_STRIDE = 64


class Simulation:
    def __init__(self, scenario: Scenario, rows: list[Row]) -> None:
        self.scenario = scenario
        self.clock = Clock()
        self.results: list[Result] = []
        self._rows = rows
        self._rng = Random(scenario.seed)
        self.core = Dispatcher(core_settings(scenario.config), self._rng)
        self.engines: dict[Engine, ModelledEngine] = {}
        self._ticking = False
        self._add_engines()
        self._give_up_s = self._plan_faults()
        self.clock.at(0.0, self._arrive)

    def run(self, progress: Progress | None = None, check: Callable[[], None] | None = None) -> list[Result]:
        """Play the trace until every request has ended. `check` is called after every event."""
        clock, core, results, reported = self.clock, self.core, self.results, 0
        while len(results) < len(self._rows):
            clock.advance()
            while core.decisions:
                core.decisions.popleft().owner.carry_out()
            if core.queue.routes and not self._ticking:
                self._ticking = True
                clock.at(clock.now + TICK_S, self._tick)
            if check is not None:
                check()
            if progress is not None and len(results) >= reported + PROGRESS_STRIDE:
                progress(len(results) - reported)
                reported = len(results)
        if progress is not None:
            progress(len(results) - reported)
        return results

    def _add_engines(self) -> None:
        config, core = self.scenario.config, self.core
        models = sorted({row.model for row in self._rows})
        for name, role, service, profile in self.scenario.engine_specs(core.settings):
            engine = Engine(name, role, service)
            modelled = self.engines[engine] = ModelledEngine(profile, config.scheduling_policy, self.clock)
            core.add_engine(engine)
            core.on_info(engine, modelled.info(models), 0.0)
            core.on_health(engine, True, 0.0)
            core.on_report(engine, modelled.report(), 0.0, 0.0)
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
        core, now = self.core, self.clock.now
        row = self._rows[core.arrived]
        request = self._request(row)
        Call(self, row, request)
        if core.screen(request, now):
            request.prompt_tokens = row.prompt_tokens
            request.exact = self.scenario.config.tokenizer_path is not None
            request.blocks = row.blocks[: int(row.prompt_tokens / row.block_tokens)]
            request.block_tokens = row.block_tokens
            core.submit(request, now)
        if core.arrived < len(self._rows):
            self.clock.at(self._rows[core.arrived].arrival_s, self._arrive)

    def _request(self, row: Row) -> Request:
        config = self.scenario.config
        request = Request(
            id="",
            arrival_s=row.arrival_s,
            model=row.model,
            tenant=Tenant(name=DEFAULT_TENANT),
            priority=row.priority,
            sequences=row.sequences,
            body_bytes=row.prompt_tokens * BYTES_PER_TOKEN,
            stream=row.stream,
            max_output_tokens=row.max_output_tokens,
        )
        if not self.scenario.plain_router:
            request.tenant = core_tenant(row.tenant, config.tenants.get(row.tenant, TenantConfig()))
            request.batch = is_batch(row, config)
            request.ttft_target_s, request.tpot_target_s = row_targets_s(row, config)
            if row.tenant in config.tenants:
                request.priority = max(row.priority, config.tenants[row.tenant].best_priority)
        return request

    def _tick(self) -> None:
        core, now = self.core, self.clock.now
        self._ticking = False
        core.tick(now)
        if core.running:
            self._give_up_s = max(self._give_up_s, now + self.scenario.config.cb_cool_down_secs + 1)
        elif now > self._give_up_s:  # batch work would wait for ever for engines that never return
            core.refuse_waiters(now)

    def _probe(self, engine: Engine) -> None:
        core, now, modelled = self.core, self.clock.now, self.engines[engine]
        healthy = not modelled.suffers(FaultKind.DIE)
        core.on_health(engine, healthy, now)
        core.on_report(engine, modelled.report() if healthy else None, now, now)
        interval_s = self.scenario.config.probe_interval_secs
        intervals = 1
        if len(self.results) == core.arrived < len(self._rows):  # a lull: only its last probes matter
            intervals = max(1, int((self._rows[core.arrived].arrival_s - now) / interval_s) - 1)
        self.clock.at(now + intervals * interval_s, partial(self._probe, engine))
