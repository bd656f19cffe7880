"""Tenants' own limits: requests at once, and tokens a minute."""

from dataclasses import dataclass

from tidegate.core.types.outcomes import Outcome, Reason, Refusal
from tidegate.core.types.receipt import Receipt
from tidegate.core.types.request import Tenant
from tidegate.core.types.ticket import Ticket

MINUTE_S = 60.0
CONCURRENCY_RETRY_S = 1.0


@dataclass(slots=True)
class Quota:
    """Owns what one tenant is using: its requests, and a leaky bucket of its tokens."""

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
    """Owns the quota of each tenant that has limits. Only configured tenants do, which bounds the table."""

    def __init__(self) -> None:
        self.by_tenant: dict[str, Quota] = {}

    def refusal(self, tenant: Tenant, now: float) -> Refusal | None:
        most_requests, most_tokens = tenant.max_concurrent_requests, tenant.tokens_per_minute
        quota = self.by_tenant.setdefault(tenant.name, Quota(now))
        if most_requests is not None and quota.requests >= most_requests:
            return Refusal(Reason.TENANT_CONCURRENCY, CONCURRENCY_RETRY_S)
        if most_tokens is not None:
            tokens_per_s = most_tokens / MINUTE_S
            quota.leak(tenant, now)
            if quota.spent_tokens >= most_tokens:
                return Refusal(Reason.TENANT_TOKENS, (quota.spent_tokens - most_tokens) / tokens_per_s)
        return None

    def take(self, ticket: Ticket) -> None:
        quota = self.by_tenant[ticket.arrival.tenant.name]
        quota.requests += 1
        quota.charge(ticket.cost_tokens)
        ticket.quota_tokens = ticket.cost_tokens

    def settle(self, ticket: Ticket, receipt: Receipt) -> None:
        """A request that never started, or failed without output, costs its tenant nothing."""
        if ticket.quota_tokens is not None:
            is_owed = receipt.outcome in (Outcome.COMPLETED, Outcome.CANCELLED) or receipt.output_tokens
            has_run = receipt.started_s is not None
            used_tokens = receipt.prompt_tokens + receipt.output_tokens if has_run and is_owed else 0
            quota = self.by_tenant[ticket.arrival.tenant.name]
            quota.requests -= 1
            quota.charge(used_tokens - ticket.quota_tokens)
