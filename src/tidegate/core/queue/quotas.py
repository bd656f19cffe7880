"""Tenants' own limits: requests at once, and tokens a minute, a day and a month."""

from collections.abc import Mapping
from dataclasses import dataclass

from tidegate.core.queue.spending import Calendar, Spent
from tidegate.core.types.outcomes import Reason, Refusal
from tidegate.core.types.receipt import Receipt
from tidegate.core.types.request import Tenant
from tidegate.core.types.ticket import Ticket

MINUTE_S = 60.0
CONCURRENCY_RETRY_S = 1.0


@dataclass(slots=True)
class Quota:
    """Owns what one tenant is using: its requests, a leaky bucket of its tokens, and its budgets' counts."""

    updated_s: float
    requests: int = 0  # waiting or running
    spent_tokens: float = 0.0  # leaks away at the tenant's rate
    charged_tokens: float = 0.0  # in all, for other replicas to follow
    expected_tokens: int = 0  # of the requests that have not ended
    day_tokens: int = 0
    month_tokens: int = 0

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
        self.calendar = Calendar()

    def refusal(self, tenant: Tenant, now: float) -> Refusal | None:
        quota = self.by_tenant.get(tenant.name) or self._of(tenant.name, now)
        most_a_day, most_a_month = tenant.tokens_per_day, tenant.tokens_per_month
        if most_a_month is not None and quota.month_tokens + quota.expected_tokens >= most_a_month:
            is_spent = quota.month_tokens >= most_a_month  # or those under way may yet use less
            wait_s = self.calendar.month_ends_s - now if is_spent else CONCURRENCY_RETRY_S
            return Refusal(Reason.TENANT_MONTHLY_TOKENS, wait_s)
        if most_a_day is not None and quota.day_tokens + quota.expected_tokens >= most_a_day:
            wait_s = self.calendar.day_ends_s - now if quota.day_tokens >= most_a_day else CONCURRENCY_RETRY_S
            return Refusal(Reason.TENANT_DAILY_TOKENS, wait_s)
        most_requests, most_tokens = tenant.max_concurrent_requests, tenant.tokens_per_minute
        if most_requests is not None and quota.requests >= most_requests:
            return Refusal(Reason.TENANT_CONCURRENCY, CONCURRENCY_RETRY_S)
        if most_tokens is not None:
            tokens_per_s = most_tokens / MINUTE_S
            quota.leak(tenant, now)
            if quota.spent_tokens >= most_tokens:
                return Refusal(Reason.TENANT_TOKENS, (quota.spent_tokens - most_tokens) / tokens_per_s)
        return None

    def take(self, ticket: Ticket) -> None:
        quota, tokens = self.by_tenant[ticket.arrival.tenant.name], round(ticket.cost_tokens)
        quota.requests += 1
        quota.expected_tokens += tokens
        if ticket.arrival.tenant.tokens_per_minute is not None:
            quota.charge(tokens)
        ticket.quota_tokens = tokens

    def settle(self, ticket: Ticket, receipt: Receipt) -> None:
        if ticket.quota_tokens is not None:
            quota, tokens = self.by_tenant[ticket.arrival.tenant.name], receipt.owed_tokens
            quota.requests -= 1
            quota.expected_tokens -= ticket.quota_tokens
            quota.day_tokens += tokens
            quota.month_tokens += tokens
            if ticket.arrival.tenant.tokens_per_minute is not None:
                quota.charge(tokens - ticket.quota_tokens)

    def on_calendar(self, calendar: Calendar) -> None:
        if calendar.day != self.calendar.day:
            for quota in self.by_tenant.values():
                quota.day_tokens = 0
                if calendar.month != self.calendar.month:
                    quota.month_tokens = 0
        self.calendar = calendar

    def on_spending(self, by_tenant: Mapping[str, Spent], now: float) -> None:
        for name, spent in by_tenant.items():
            quota = self._of(name, now)
            quota.day_tokens, quota.month_tokens = spent.day_tokens, spent.month_tokens

    def _of(self, name: str, now: float) -> Quota:
        return self.by_tenant.get(name) or self.by_tenant.setdefault(name, Quota(now))
