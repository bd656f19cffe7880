"""Which latency targets apply: the tenant's, else the model's, else the server's."""

from tidegate.config.serve import ModelConfig, ServeConfig, TenantConfig

_UNSET = ModelConfig()


def targets_s(
    config: ServeConfig, tenant: TenantConfig | None, model: str
) -> tuple[float | None, float | None]:
    """The time to the first token, and between tokens."""
    own, of_model = tenant or _UNSET, config.models.get(model, _UNSET)
    ttft_ms = own.ttft_slo_ms or of_model.ttft_slo_ms or config.ttft_slo_ms
    tpot_ms = own.tpot_slo_ms or of_model.tpot_slo_ms or config.tpot_slo_ms
    return ttft_ms and ttft_ms / 1000, tpot_ms and tpot_ms / 1000
