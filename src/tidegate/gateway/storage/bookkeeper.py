"""Stores the ledger's counts every second, and tells the core what all replicas have spent."""

import asyncio
import logging
import time
from collections.abc import Mapping

from tidegate.core.queue.spending import Spending, Spent
from tidegate.database.connection import Database, storable
from tidegate.database.periods import HOUR_S, start_of
from tidegate.database.tallies import Account, Tallies
from tidegate.database.usage import UsageWriter
from tidegate.driver import Driver
from tidegate.fleet.worker import Worker
from tidegate.gateway.observe.ledger import Ledger
from tidegate.gateway.storage.threads import UNUSABLE, Threads

log = logging.getLogger("tidegate")
WRITE_EVERY_S = 1.0
SLOW_S = 5.0


class Bookkeeper:
    """Owns the counts that are being written. They stay as they are until the database has confirmed them."""

    def __init__(
        self, database: Database, ledger: Ledger, driver: Driver, workers: Mapping[str, Worker]
    ) -> None:
        self._writer, self._ledger, self._driver, self._workers = (
            UsageWriter(database),
            ledger,
            driver,
            workers,
        )
        self._thread = Threads(1)
        self._unconfirmed: Tallies | None = None
        self._serial = 0

    async def run(self) -> None:
        while True:
            await self.settle()
            await asyncio.sleep(WRITE_EVERY_S)

    async def settle(self) -> None:
        alarm = asyncio.get_running_loop().call_later(SLOW_S, self._note, f"no answer in {SLOW_S:g} s")
        try:
            if self._unconfirmed is not None:
                await self._write()
            if self._ledger.tallies.usage:
                self._unconfirmed, self._serial = self._ledger.take(), self._serial + 1
                await self._write()
            hour = int(time.time()) // HOUR_S
            self._tell(hour, await self._thread.run(self._writer.spent, hour))
            self._note(None)
        except UNUSABLE as error:
            self._note(str(error))
        finally:
            alarm.cancel()

    def unstored_requests(self) -> int:
        parts = filter(None, (self._unconfirmed, self._ledger.tallies))
        return sum(tally.requests for tallies in parts for tally in tallies.usage.values())

    async def _write(self) -> None:
        assert self._unconfirmed is not None
        await self._thread.run(self._writer.write, self._serial, self._unconfirmed)
        self._unconfirmed = None

    def _tell(self, hour: int, stored: dict[Account, Spent]) -> None:
        day, month = start_of("day", hour), start_of("month", hour)
        unstored = self._ledger.spending()
        hours = {each for each, _, _ in unstored}

        def spent(is_provider: bool, name: str) -> Spent:
            before = stored.get(Account(is_provider, storable(name)), Spent())
            since = {each: unstored[each, is_provider, name] for each in hours}
            return Spent(
                before.day_tokens + sum(tokens for each, tokens in since.items() if each >= day),
                before.month_tokens + sum(tokens for each, tokens in since.items() if each >= month),
            )

        tenants = self._ledger.tenants.items()
        by_tenant = {name: spent(False, name) for name, own in tenants if own.has_budget}
        by_provider = {url: spent(True, url) for url, worker in self._workers.items() if worker.is_external}
        self._driver.tell(self._driver.core.on_spending, Spending(day, by_tenant, by_provider))

    def _note(self, problem: str | None) -> None:
        if problem is not None and self._ledger.problem is None:
            log.warning("Usage is kept in memory until the database takes it: %s", problem)
        elif problem is None and self._ledger.problem is not None:
            log.info("The database is back, and has all usage.")
        self._ledger.problem, self._ledger.is_stored = problem, problem is None
