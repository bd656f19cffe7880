"""Tenants' own limits: requests at once, and tokens a minute."""

from dataclasses import dataclass

from tidegate.core.outcomes import Reason, Refusal
from tidegate.core.request import Request
from tidegate.core.settings import Tenant

MINUTE_S = 60.0
CONCURRENCY_RETRY_S = 1.0


@dataclass(slots=True)
class Quota:
    updated_s: float
    requests: int = 0  # waiting or running
    spent_tokens: float = 0.0  # leaks away at the tenant's rate
    charged_tokens: float = 0.0  # in all, for other replicas to follow

    def leak(self, tenant: Tenant, now: float) -> None:
        leaked_tokens = (now - self.updated_s) * (tenant.tokens_per_minute or 0) / MINUTE_S
        self.spent_tokens, self.updated_s = max(0.0, self.spent_tokens - leaked_tokens), now

    def charge(self, tokens: float) -> None:
        self.spent_tokens += tokens
        self.charged_tokens += tokens


class Quotas:
    """Only configured tenants have limits, which bounds the table."""

    def __init__(self) -> None:
        self.by_tenant: dict[str, Quota] = {}

    def refusal(self, tenant: Tenant, now: float) -> Refusal | None:
        most_requests, most_tokens = tenant.max_concurrent_requests, tenant.tokens_per_minute
        if most_requests is None and most_tokens is None:
            return None
        quota = self.by_tenant.setdefault(tenant.name, Quota(now))
        if most_requests is not None and quota.requests >= most_requests:
            return Refusal(Reason.TENANT_CONCURRENCY, CONCURRENCY_RETRY_S)
        if most_tokens is not None:
            tokens_per_s = most_tokens / MINUTE_S
            quota.leak(tenant, now)
            if quota.spent_tokens >= most_tokens:
                return Refusal(Reason.TENANT_TOKENS, (quota.spent_tokens - most_tokens) / tokens_per_s)
        return None

    def take(self, request: Request) -> None:
        if (quota := self.by_tenant.get(request.tenant.name)) is not None:
            quota.requests += 1
            quota.charge(request.cost_tokens)
            request.quota_tokens = request.cost_tokens

    def settle(self, request: Request, used_tokens: float) -> None:
        if request.quota_tokens is not None:
            quota = self.by_tenant[request.tenant.name]
            quota.requests -= 1
            quota.charge(used_tokens - request.quota_tokens)
