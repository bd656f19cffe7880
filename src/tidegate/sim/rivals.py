"""Other configurations to set beside a scenario."""

import dataclasses
from argparse import Namespace
from pathlib import Path

from msgspec import structs

from tidegate.config.errors import ConfigError
from tidegate.config.load import load
from tidegate.config.serve import ServeConfig
from tidegate.config.sources.convert import convert, convert_fields
from tidegate.core.engines.caps import AdmissionLimits
from tidegate.core.types.numbers import Count
from tidegate.sim.scenario import Scenario

USUAL_RIVALS = ("no-limit", "cap=32", "cap=128")
STICKY = "sticky"
USUAL_SESSION_RIVALS = (STICKY, "no-limit")
CAP_WAIT_SHARE = 0.5  # of the TTFT target: what waited longer would mostly be late


def rival(base: Scenario, name: str) -> Scenario:
    """`no-limit`, `cap=N`, `sticky`, a configuration file, or `KEY=VALUE,...` to change some settings."""
    where = f"--compare {name}"
    if name == "no-limit":
        return _plain_router(base, name, None)
    if name == STICKY:
        if base.config.buckets:
            raise ConfigError(f"{where}: a growing session cannot stay on one engine and heed buckets.")
        return dataclasses.replace(_plain_router(base, name, None), sticky=True)
    if name.startswith("cap="):
        return _plain_router(base, name, convert(name.removeprefix("cap="), Count, where))
    if Path(name).is_file():
        config = load(ServeConfig, Namespace(config=name))
        config.ttft_slo_ms = config.ttft_slo_ms or base.config.ttft_slo_ms
        config.tpot_slo_ms = config.tpot_slo_ms or base.config.tpot_slo_ms
        return dataclasses.replace(base, name=name, config=config)
    if "=" not in name:
        raise ConfigError(
            f"{where}: expected no-limit, cap=N, sticky, KEY=VALUE or a configuration file that exists."
        )
    pairs = (pair.partition("=") for pair in name.split(","))
    typed = {key.strip().replace("-", "_"): value.strip() for key, _, value in pairs}
    engines = convert(typed.pop("engines", base.engines), Count, where)
    config = structs.replace(base.config, **convert_fields(typed, ServeConfig, f"{where}: "))
    return dataclasses.replace(base, name=name, config=config, engines=engines)


def _plain_router(base: Scenario, name: str, cap: int | None) -> Scenario:
    """A router that heeds priority and prefers the less loaded engine."""
    config = base.config
    no_caps = dict.fromkeys(
        (*AdmissionLimits.__struct_fields__, "max_running_usage", "max_kv_usage", "admission")
    )
    config = structs.replace(config, **no_caps, pacing="off", policy="power_of_two")
    config.max_inflight_requests = cap
    if cap is not None and config.ttft_slo_ms is not None:
        config.queue_timeout_secs = config.ttft_slo_ms / 1000 * CAP_WAIT_SHARE
    return dataclasses.replace(base, name=name, config=config, plain_router=True)
