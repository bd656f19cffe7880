"""Stands in for an event loop and its clock. Nothing runs, and no time passes, until a test says so."""

from collections import deque
from functools import partial


class Timer:
    def __init__(self, timers, due_s, action):
        self.due_s, self.action, self._timers = due_s, action, timers
        timers.append(self)

    def cancel(self):
        if self in self._timers:
            self._timers.remove(self)


class VirtualLoop:
    """Owns the time, the actions that are due now, and the timers that have yet to fire."""

    def __init__(self):
        self.now = 0.0
        self.timers = []
        self._due = deque()

    def time(self):
        return self.now

    def call_soon(self, action):
        self._due.append(action)

    def call_later(self, delay_s, action, *args):
        return Timer(self.timers, self.now + delay_s, partial(action, *args))

    def run(self):
        """Run what is due now, and whatever that makes due."""
        while self._due:
            self._due.popleft()()

    def advance(self, seconds):
        end_s = self.now + seconds
        self.run()
        while due := [timer for timer in self.timers if timer.due_s <= end_s]:
            timer = min(due, key=lambda timer: timer.due_s)
            timer.cancel()
            self.now = timer.due_s
            timer.action()
            self.run()
        self.now = end_s
