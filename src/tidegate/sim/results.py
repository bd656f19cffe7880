"""What became of one request, whether it was simulated or sent."""

from dataclasses import dataclass

from tidegate.config.serve import ServeConfig
from tidegate.config.targets import targets_s
from tidegate.core.outcomes import Outcome
from tidegate.core.request import PACE_GRACE_TOKENS, Request
from tidegate.core.settings import Tenant
from tidegate.sim.traces.rows import Row


@dataclass(frozen=True, slots=True)
class Result:
    """Its own times count from its arrival."""

    row: Row
    outcome: Outcome
    reason: str | None  # of a refusal or a failure
    in_time: bool
    output_tokens: int
    cached_tokens: int | None
    first_token_s: float | None
    end_s: float
    started_s: float  # its first token, if one was seen; else when it left the queue, as far as is known

    @property
    def tpot_s(self) -> float | None:
        gaps = self.output_tokens / self.row.sequences - 1
        if self.outcome is not Outcome.COMPLETED or self.first_token_s is None or gaps <= 0:
            return None
        return (self.end_s - self.first_token_s) / gaps


def is_batch(row: Row, config: ServeConfig) -> bool:
    return row.batch or (row.tenant in config.tenants and config.tenants[row.tenant].batch)


def row_targets_s(row: Row, config: ServeConfig) -> tuple[float | None, float | None]:
    """The configuration's targets, or else those that the trace recorded."""
    if is_batch(row, config):
        return None, None
    ttft_s, tpot_s = targets_s(config, config.tenants.get(row.tenant), row.model)
    return ttft_s or row.ttft_target_s, tpot_s or row.tpot_target_s


def patience_s(row: Row, config: ServeConfig, first_token_s: float | None) -> float | None:
    """How long a client waits for a sign of life. One that does not stream allows for the answer too."""
    if first_token_s is None or is_batch(row, config):
        return None
    if row.stream:
        return first_token_s
    _, tpot_s = row_targets_s(row, config)
    return first_token_s + (tpot_s or 0) * max(row.tokens_per_sequence - 1, PACE_GRACE_TOKENS)


def is_in_time(
    row: Row, config: ServeConfig, output_tokens: int, first_token_s: float | None, end_s: float
) -> bool:
    """The core's own verdict on a complete answer, also where the server was told of no target."""
    request = Request("", 0.0, row.model, Tenant(name=row.tenant), sequences=row.sequences)
    request.ttft_target_s, request.tpot_target_s = row_targets_s(row, config)
    request.output_tokens, request.first_token_s = output_tokens, first_token_s
    return request.in_time(end_s)
