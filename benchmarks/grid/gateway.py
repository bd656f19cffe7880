"""Runs Tidegate on a cell. It is told the targets, and nothing else."""

from typing import Any

from benchmarks.grid.cell import BULK, Cell, Targets
from benchmarks.grid.score import Ending, Score, score
from benchmarks.grid.traffic import make_rows
from tidegate.config.serve import ServeConfig, TenantConfig
from tidegate.core.types.outcomes import Outcome
from tidegate.sim.results import Result
from tidegate.sim.scenario import Scenario
from tidegate.sim.simulation import Simulation


def run_tidegate(cell: Cell) -> Score:
    return score_results(cell, Simulation(scenario_for(cell), make_rows(cell)).run())


def scenario_for(cell: Cell) -> Scenario:
    general = cell.targets.get(BULK)
    tenants = {name: TenantConfig(**_settings(own)) for name, own in cell.targets.items() if own != general}
    config = ServeConfig(tenants=tenants, **(_settings(general) if general else {}))
    return Scenario(config=config, profiles=cell.profiles, engines=cell.engines, seed=cell.seed)


def score_results(cell: Cell, results: list[Result]) -> Score:
    return score(cell, map(_ending, results))


def _settings(targets: Targets) -> dict[str, Any]:
    return {"ttft_slo_ms": targets.first_token_s * 1000, "tpot_slo_ms": targets.gap_s * 1000}


def _ending(result: Result) -> Ending:
    completed, refused = result.outcome is Outcome.COMPLETED, result.outcome is Outcome.REFUSED
    return Ending(result.row, completed, refused, result.first_token_s, result.end_s)
