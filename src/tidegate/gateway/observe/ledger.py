"""Counts usage in memory, until it is stored."""

import time
from collections import Counter

from tidegate.config.serve import ServeConfig
from tidegate.core.types.outcomes import COMPLETED
from tidegate.database.periods import HOUR_S
from tidegate.database.tallies import Tallies, Tally, UsageKey
from tidegate.gateway.observe.request_logs import Ended

MAX_ROWS = 20_000
OTHERS = "(other)"


class Ledger:
    """Owns the counts that have not been handed over for storing."""

    def __init__(self, config: ServeConfig) -> None:
        self.tallies = Tallies()
        self.is_stored = False  # the last attempt succeeded
        self.problem: str | None = None  # why it did not
        self.configure(config)

    def configure(self, config: ServeConfig) -> None:
        self.tenants = config.tenants

    def add(self, ended: Ended) -> None:
        receipt, arrival = ended.receipt, ended.receipt.arrival
        hour, tenant = int(time.time()) // HOUR_S, arrival.tenant.name
        key = hour, tenant, arrival.user, ended.key_name, arrival.model
        tally = self.tallies.usage.get(key) or self._new_tally(key)
        tally.requests += receipt.started_s is not None
        if receipt.outcome is COMPLETED:
            tally.completed += 1
        else:
            setattr(tally, receipt.outcome, getattr(tally, receipt.outcome) + 1)
        if tokens := receipt.owed_tokens:
            tally.prompt_tokens += receipt.prompt_tokens
            tally.cached_tokens += receipt.cached_tokens or 0
            tally.output_tokens += receipt.output_tokens
            if ended.at_provider and ended.engine is not None:
                self.tallies.spending[hour, True, ended.engine] += tokens

    def spending(self) -> Counter[tuple[int, bool, str]]:
        """Of configured tenants and of providers, by hour."""
        spending = self.tallies.spending.copy()
        for (hour, tenant, *_), tally in self.tallies.usage.items():
            if tenant in self.tenants:
                spending[hour, False, tenant] += tally.prompt_tokens + tally.output_tokens
        return spending

    def take(self) -> Tallies:
        tallies, self.tallies = Tallies(self.tallies.usage, self.spending()), Tallies()
        return tallies

    def _new_tally(self, key: UsageKey) -> Tally:
        """When the table is full, the names that clients choose are given up, and the counts are kept."""
        usage = self.tallies.usage
        if len(usage) >= MAX_ROWS:
            hour, tenant, _, key_name, model = key
            key = hour, tenant if tenant in self.tenants else OTHERS, OTHERS, key_name, model
        return usage.setdefault(key, Tally())
