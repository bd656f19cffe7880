"""Any OpenAI-compatible server, and what the other dialects say differently."""

from collections.abc import Collection, Mapping
from typing import Annotated, Literal

from msgspec import Meta

from tidegate.config.serve import DialectName
from tidegate.core.types.reports import LoadReport, ModelCard, Role
from tidegate.fleet.probe import Probe, ProbeError

Amount = Annotated[int, Meta(ge=0)]


class Dialect:
    """Owns what was learned of one engine's role and capacity. An engine that returns gets a new one."""

    name: DialectName = "openai"
    health_path = "/health"
    streams_usage = False  # whether `stream_options.include_usage` is safe to add
    needs_priority = False  # whether the engine's default priority differs from our 0
    pairing: Literal["concurrent", "sequential"] | None = None
    reports_load = False
    reports_pending_prefill = False

    bootstrap_port = 8998
    role: Role | None = None
    max_sequences: int | None = None
    kv_capacity_tokens: int | None = None

    def priority(self, priority: int) -> int | None:
        """The value for the body's `priority`. `None` removes the field, which a server may reject."""
        return None

    def model_name(self, card: ModelCard) -> str:
        return card.name

    def context_tokens(self, model: str) -> int | None:
        """For a model whose entry in /v1/models does not say."""
        return None

    async def inspect(self, probe: Probe) -> None:
        """Learn what rarely changes. It is called whenever the models are listed."""

    async def load(self, probe: Probe) -> LoadReport | None:
        """A complete report, or a `ProbeError`. It may also learn the engine's capacity."""
        return None


def total(by_rank: Mapping[str, float], ranks: Collection[str]) -> int | None:
    """`None` for a metric that no rank has. Raises if only some ranks have it."""
    if not by_rank:
        return None
    if len(by_rank) < len(ranks):
        raise ProbeError(f"only {len(by_rank)} of {len(ranks)} ranks reported their load")
    return round(sum(by_rank.values()))


def as_int32(priority: int) -> int:
    return max(1 - 2**31, min(priority, 2**31 - 1))
