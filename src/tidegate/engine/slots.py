"""The sequence slots, and the bounded queue in front of them."""

from collections import Counter

from tidegate.core.types.order import RankedQueue
from tidegate.engine.sequence import Event, Request


class Slots:
    """Owns the counts of running and waiting sequences, and the queue of requests without slots.

    Waiters get slots strictly in order, so one that needs many is not overtaken by ones that need few.
    """

    def __init__(self, num_slots: int, max_waiting: int | None) -> None:
        self._num_slots = num_slots
        self._max_waiting = max_waiting
        self._queue: RankedQueue[Request] = RankedQueue()
        self.running = 0
        self.waiting = 0
        self.running_by_adapter: Counter[str | None] = Counter()
        self.waiting_by_adapter: Counter[str | None] = Counter()

    def try_seat(self, request: Request) -> bool:
        if not self._fits(request) or (self._queue and self._queue.best().rank < request.rank):
            return False
        self._seat(request)
        return True

    def in_the_way_of(self, request: Request) -> list[Request] | None:
        """The lowest-ranked waiters that it must displace to get a place. None if it outranks too few."""
        if self._max_waiting is None:
            return []
        excess = self.waiting + request.num_seqs - self._max_waiting
        outranked: list[Request] = []
        while excess > 0 and self._queue and request.rank < self._queue.worst().rank:
            outranked.append(self._queue.worst())
            self._queue.remove(outranked[-1])
            excess -= outranked[-1].num_seqs
        for waiter in outranked:
            self._queue.add(waiter)
        return outranked if excess <= 0 else None

    def enqueue(self, request: Request) -> None:
        request.events.append(Event.QUEUED)
        self._queue.add(request)
        self.waiting += request.num_seqs
        self.waiting_by_adapter[request.adapter] += request.num_seqs

    def dequeue(self, request: Request) -> None:
        self._queue.remove(request)
        self.waiting -= request.num_seqs
        self.waiting_by_adapter[request.adapter] -= request.num_seqs

    def release(self, request: Request, count: int) -> None:
        self._hold(request, -count)

    def seat_waiters(self) -> list[Request]:
        seated = []
        while self._queue and self._fits(request := self._queue.best()):
            self.dequeue(request)
            self._seat(request)
            seated.append(request)
        return seated

    def _fits(self, request: Request) -> bool:
        return self.running + request.num_seqs <= self._num_slots

    def _seat(self, request: Request) -> None:
        request.events.append(Event.SEATED)
        self._hold(request, request.num_seqs)

    def _hold(self, request: Request, count: int) -> None:
        request.slots += count
        self.running += count
        self.running_by_adapter[request.adapter] += count
