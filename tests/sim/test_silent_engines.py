"""Engines that report no load, with requests that do not stream."""

from random import Random

import pytest
from msgspec import structs

from tidegate.config.serve import ServeConfig
from tidegate.sim.profile import load_profile
from tidegate.sim.scenario import Scenario
from tidegate.sim.simulation import Simulation
from tidegate.sim.traces.synthetic import chat_traffic


@pytest.mark.parametrize("seed", [0, 1])
def test_a_hidden_limit_on_sequences_is_found(seed):
    rows = [structs.replace(row, stream=False) for row in chat_traffic(15, 180, Random(seed))]
    profile = structs.replace(load_profile("h100-8b"), dialect="openai", max_sequences=8)
    config = ServeConfig(ttft_slo_ms=2000, tpot_slo_ms=100)
    results = Simulation(Scenario(config=config, profiles=(profile,), engines=1), rows).run()
    settled = [result for result in results if result.row.arrival_s > 60 and result.reason is None]
    assert len(settled) > 100
    assert sum(result.in_time for result in settled) >= 0.85 * len(settled)
