"""SGLang: load comes from /v1/loads, or from /metrics in releases that lack it."""

from msgspec import Struct

from tidegate.core.types.reports import LoadReport, ModelCard, Role
from tidegate.fleet.dialects.generic import Amount, Dialect, as_int32, total
from tidegate.fleet.probe import Probe, ProbeError
from tidegate.fleet.prometheus import MetricsPage

_ROLES: dict[str | None, Role] = {"null": "plain", "prefill": "prefill", "decode": "decode"}


class ServerInfo(Struct):
    dp_size: int = 1
    enable_priority_scheduling: bool = False
    schedule_low_priority_values_first: bool = False
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: int | None = None


class RankLoad(Struct):
    dp_rank: int | None = None
    num_running_reqs: Amount | None = None
    num_waiting_reqs: Amount | None = None
    num_used_tokens: Amount | None = None
    num_waiting_uncached_tokens: Amount | None = None
    num_unreceived_reqs: Amount = 0  # sent to the rank, and not yet in its queue
    num_unreceived_uncached_tokens: Amount = 0
    max_running_requests: Amount | None = None
    max_total_num_tokens: Amount | None = None


class Loads(Struct):
    loads: list[RankLoad]


class Sglang(Dialect):
    """Also owns the launch arguments, the number of ranks, and whether /v1/loads exists."""

    name = "sglang"
    health_path = "/ready"  # its /health generates a token
    streams_usage = True
    needs_priority = True
    pairing = "concurrent"
    reports_load = True
    reports_pending_prefill = True

    def __init__(self) -> None:
        self._server: ServerInfo | None = None
        self._ranks = 1
        self._has_loads_route = True

    def priority(self, priority: int) -> int | None:
        if self._server is None or not self._server.enable_priority_scheduling:
            return None
        return as_int32(priority if self._server.schedule_low_priority_values_first else -priority)

    def model_name(self, card: ModelCard) -> str:
        return f"{card.parent}:{card.name}" if card.parent else card.name

    async def inspect(self, probe: Probe) -> None:
        if self._server is not None:  # launch arguments last as long as the process
            return
        try:
            server = await probe.json("/server_info", ServerInfo)
        except ProbeError as error:
            if not error.route_is_missing:
                raise
            server = await probe.json("/get_server_info", ServerInfo)
        self._server = server
        self._ranks = max(self._ranks, server.dp_size)
        self.role = _ROLES.get(server.disaggregation_mode)
        self.bootstrap_port = server.disaggregation_bootstrap_port or self.bootstrap_port

    async def load(self, probe: Probe) -> LoadReport | None:
        ranks = await self._rank_loads(probe)
        self._ranks = max(self._ranks, len(ranks))
        if len(ranks) < self._ranks:
            raise ProbeError(f"only {len(ranks)} of {self._ranks} ranks reported their load")

        def summed(field: str, extra_field: str | None = None) -> int | None:
            values = {rank: getattr(load, field) for rank, load in ranks.items()}
            amount = total({rank: value for rank, value in values.items() if value is not None}, ranks)
            return amount if amount is None or extra_field is None else amount + (summed(extra_field) or 0)

        self.max_sequences = summed("max_running_requests") or None
        self.kv_capacity_tokens = summed("max_total_num_tokens") or None
        return LoadReport(
            running=summed("num_running_reqs"),
            waiting=summed("num_waiting_reqs", "num_unreceived_reqs"),
            kv_tokens=summed("num_used_tokens"),
            pending_prefill_tokens=summed("num_waiting_uncached_tokens", "num_unreceived_uncached_tokens"),
        )

    async def _rank_loads(self, probe: Probe) -> dict[str, RankLoad]:
        if self._has_loads_route:
            try:
                answer = await probe.json("/v1/loads?include=core", Loads)
                return {str(load.dp_rank or 0): load for load in answer.loads}
            except ProbeError as error:
                if not error.route_is_missing:
                    raise
                self._has_loads_route = self.reports_pending_prefill = False
        return _loads_from_metrics(MetricsPage(await probe.get("/metrics")))


def _loads_from_metrics(page: MetricsPage) -> dict[str, RankLoad]:
    ranks: dict[str, RankLoad] = {}
    for gauge, field in (
        ("sglang:num_running_reqs", "num_running_reqs"),
        ("sglang:num_queue_reqs", "num_waiting_reqs"),
        ("sglang:num_used_tokens", "num_used_tokens"),
        ("sglang:max_total_num_tokens", "max_total_num_tokens"),
    ):
        for sample in page.samples(gauge):
            labels = sample.labels()
            # Each priority has a series beside the total, and tensor-parallel ranks repeat one another.
            if not labels.get("priority"):
                setattr(ranks.setdefault(labels.get("dp_rank", "0"), RankLoad()), field, round(sample.value))
    return ranks
