"""Checks that the core's books balance. Tests and the simulator call it after every event."""

from tidegate.core.dispatcher import Dispatcher
from tidegate.core.gate import group_limits
from tidegate.core.request import RUNNING, WAITING


class BooksError(AssertionError):
    pass


def check_books(dispatcher: Dispatcher, unsubmitted: int = 0) -> None:
    """`unsubmitted` requests have passed `screen` and are still being measured."""
    queue = dispatcher.queue
    waiters = list(queue)
    accounted = unsubmitted + len(waiters) + dispatcher.running + dispatcher.ended.total()
    _require(dispatcher.arrived == accounted, "every arrival waits, runs or has ended")
    _require(all(request.stage is WAITING for request in waiters), "only waiters are in the queue")
    for batch, room in enumerate(queue.rooms):
        own = [request for request in waiters if request.batch == batch]
        _require(room.sequences == sum(request.sequences for request in own), "waiting sequences are counted")
        _require(room.bytes == sum(request.body_bytes for request in own), "waiting bytes are counted")
        _require(room.sequences <= room.bounds.max_sequences, "the bound on sequences holds")
        _require(room.bytes <= room.bounds.max_bytes, "the bound on bytes holds")
    in_lanes = sum(backlog.requests for route in queue.routes for backlog in route.lanes.levels.values())
    _require(in_lanes == len(waiters), "every waiter stands in a lane")
    for engine in dispatcher.fleet.engines.values():
        requests = [flight.request for flight in engine.flights]
        _require(all(request.stage is RUNNING for request in requests), "only running requests hold a slot")
        _require(engine.sequences == sum(request.sequences for request in requests), "sequences are counted")
        _require(
            engine.prompt_tokens == sum(request.prompt_tokens for request in requests), "tokens are counted"
        )
        _require(engine.prefill.pending.keys() <= engine.flights.keys(), "pending prompts are in flight")
        _require(engine.decode.streams <= engine.flights.keys(), "watched streams are in flight")
        caps = [group_limits(pool.group, dispatcher.settings).max_inflight_requests for pool in engine.pools]
        if (
            caps
            and dispatcher.settings.limits.max_inflight_requests
            and len(dispatcher.settings.buckets) == 1
        ):
            _require(len(requests) <= max(cap or 0 for cap in caps), "the in-flight cap holds")


def _require(condition: bool, claim: str) -> None:
    if not condition:
        raise BooksError(f"It is no longer true that {claim}.")
