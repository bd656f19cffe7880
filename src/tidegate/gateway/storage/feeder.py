"""Runs a batch's lines. They wait in the database: only a few stand in the queue, to take each free slot."""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from tidegate.core.tuning import TICK_S
from tidegate.database.batch_work import BatchWork, Result
from tidegate.database.files import Record
from tidegate.fleet.worker import Worker
from tidegate.gateway.http.messages import HttpRequest, Reply, error_reply
from tidegate.gateway.intake.catalog import Catalog
from tidegate.gateway.intake.intake import Intake
from tidegate.gateway.relay.keys import Caller, Keyring
from tidegate.gateway.relay.rejections import as_api_error
from tidegate.gateway.storage.line_call import LineCall, refusal_hint_s
from tidegate.gateway.storage.threads import Threads
from tidegate.wire import apis
from tidegate.wire.batch_files import Line, answered, request_id
from tidegate.wire.errors import ApiError

HELD_BYTES = 40 * 2**20  # for the lines under way and the unsaved results of all batches
CALL_BYTES = 16 * 2**10  # what a line under way takes besides its body
QUEUED_LINES = 64
FIRST_LINES = 4  # for each engine whose slots are unknown
BLIND_GROWTH = 0.25  # of the lines under way in each round, where only late answers show an engine's queue
ATTEMPTS = 3  # of a line on which engines fail
SAVE_EVERY_S = 0.25
LONGEST_PAUSE_S = 5.0  # after a refusal, whatever its hint: a reload may lift a limit
MODEL_WAIT_S = 0.25


@dataclass(slots=True)
class Fleet:
    """What every feeder needs from the gateway."""

    intake: Intake
    keyring: Keyring
    catalog: Catalog
    workers: Mapping[str, Worker]
    all_known: Callable[[], bool]
    feeders: int = 0


class Feeder:
    """Owns the lines that have been read, those under way, and the results that are not saved yet."""

    def __init__(self, fleet: Fleet, batch: Record, work: BatchWork, threads: Threads) -> None:
        self._fleet, self._batch, self._work, self._threads = fleet, batch, work, threads
        self._path = batch.endpoint.encode()
        self._ready: deque[Line] = deque()
        self._calls: set[LineCall] = set()
        self._queued: list[LineCall] = []
        self._results: list[Result] = []
        self._failures: Counter[int] = Counter()
        self._held_bytes = 0
        # Both grow with each answer. So pacing learns an engine's limit before a flood can fill its queue.
        self._earned_calls, self._most_queued = 0.0, QUEUED_LINES
        self._call_limit = self._calls_per_answer = 1.0
        self._resumes_s = 0.0
        self.is_stopped = False
        self._has_news = asyncio.Event()

    async def run(self) -> None:
        """Until every line has its result, or it is stopped."""
        self._fleet.feeders += 1
        try:
            async with asyncio.TaskGroup() as tasks:
                saver = tasks.create_task(self._keep_saving())
                while not self.is_stopped and await self._run_pass():
                    pass
                await self._until_saved()
                saver.cancel()
        finally:
            self._fleet.feeders -= 1
            self.stop(hang_up=True)

    def stop(self, hang_up: bool) -> None:
        """Start no more lines. Those that are hung up have no result, and stay in the database."""
        self.is_stopped = True
        for call in [call for call in self._calls if hang_up or call.is_waiting]:
            call.hang_up()
            self._forget(call)

    async def _run_pass(self) -> bool:
        """Over the lines that have no result. Returns whether there were any."""
        place, has_more = b"", True
        while not self.is_stopped and (has_more or self._ready or self._calls):
            self._has_news.clear()
            self._send_lines()
            if (
                has_more
                and len(self._ready) < QUEUED_LINES
                and sum(len(each.data) for each in self._ready) < 2**20
            ):
                lines = await self._threads.insist(self._work.lines_after, place)
                place, has_more = lines[-1].place if lines else place, bool(lines)
                self._ready += lines
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(TICK_S):
                        await self._has_news.wait()
        await self._until_saved()
        return bool(place)

    def _send_lines(self) -> None:
        if not self._ready or monotonic() < self._resumes_s:
            return
        try:
            caller = self._fleet.keyring.recall(self._batch.tenant, self._batch.by_key)
        except ApiError as error:
            while self._ready:
                self._add_result(self._ready.popleft(), error_reply(error))
            return
        caller = caller._replace(key_name=self._batch.key, fallbacks={})  # it can wait for its own model
        self._follow_fleet()
        self._queued = [call for call in self._queued if call.is_waiting]
        # Half of a tenant's own cap is left to its other requests.
        own_cap = (caller.tenant.max_concurrent_requests or math.inf) / 2
        room = min(self._most_queued - len(self._queued), min(self._call_limit, own_cap) - len(self._calls))
        while room > 0 and self._ready and self._held_bytes < HELD_BYTES / self._fleet.feeders:
            line = self._ready.popleft()
            if self._awaits_model(line, caller):  # it is left for the next pass
                self._resumes_s = monotonic() + MODEL_WAIT_S
            else:
                self._send(line, caller)
                room -= 1

    def _follow_fleet(self) -> None:
        engines = [worker.engine for worker in self._fleet.workers.values() if worker.engine.ready]
        first_calls = sum(engine.info.max_sequences or FIRST_LINES for engine in engines)
        self._call_limit = max(1, first_calls + self._earned_calls)
        is_seen = all(engine.info.max_sequences or engine.last_snapshot for engine in engines)
        self._calls_per_answer = 1.0 if is_seen else BLIND_GROWTH

    def _raise_call_limit(self) -> None:
        """Only while it is that limit which holds lines back, and not the queue."""
        if len(self._queued) < QUEUED_LINES / 2 and len(self._calls) >= self._call_limit / 2:
            self._earned_calls += self._calls_per_answer

    def _awaits_model(self, line: Line, caller: Caller) -> bool:
        """Whether its model is unknown, and may be that of an engine which is away."""
        fleet, name = self._fleet, line.model.decode()
        try:
            fleet.catalog.resolve(name, caller)
        except ApiError:
            is_whole = fleet.all_known() and all(worker.engine.healthy for worker in fleet.workers.values())
            return not is_whole and (not name or fleet.catalog.allows(name, caller))
        return False

    def _send(self, line: Line, caller: Caller) -> None:
        headers = {
            b"content-type": b"application/json",
            b"x-tidegate-class": b"batch",
            b"x-request-id": request_id(self._batch.id, line).encode(),
        }
        if caller.user_header is not None and self._batch.user:
            headers[caller.user_header] = self._batch.user.encode()
        call = LineCall(line, self._on_end)
        self._calls.add(call)
        self._queued.append(call)
        self._held_bytes += len(line.data) + CALL_BYTES
        http = HttpRequest(b"POST", self._path, self._path, headers, line.data, "", False, False)
        try:
            self._fleet.intake.take_in(call, http, apis.QUEUED[self._path], caller)
        except Exception as error:
            call.reply(error_reply(as_api_error(error)))

    def _on_end(self, call: LineCall, reply: Reply) -> None:
        line = call.line
        if reply.status == 200:
            self._raise_call_limit()
            self._most_queued = min(QUEUED_LINES, self._most_queued + 1)
        self._forget(call)
        if (hint_s := refusal_hint_s(reply)) is not None:
            self._resumes_s, self._most_queued = monotonic() + min(hint_s, LONGEST_PAUSE_S), 1
            self._ready.append(line)
        elif reply.status >= 500 and self._failures[line.number] + 1 < ATTEMPTS:
            self._failures[line.number] += 1
            self._ready.append(line)
        else:
            self._add_result(line, reply)

    def _forget(self, call: LineCall) -> None:
        self._calls.remove(call)
        self._held_bytes -= len(call.line.data) + CALL_BYTES
        self._has_news.set()

    def _add_result(self, line: Line, reply: Reply) -> None:
        data = answered(self._batch.id, line, reply.status, reply.body)
        self._results.append(Result(line.place, line.number, reply.status < 300, data))
        self._held_bytes += len(data)
        self._failures.pop(line.number, None)

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(SAVE_EVERY_S)
            if results := self._results[:]:
                await self._threads.insist(self._work.save, results)
                del self._results[: len(results)]
                self._held_bytes -= sum(len(result.data) for result in results)

    async def _until_saved(self) -> None:
        while self._calls or self._results:
            await asyncio.sleep(TICK_S)
