"""Tells when a stream's client has heard nothing for too long."""

import asyncio
from collections.abc import Callable
from time import monotonic


class KeepAlive:
    """Owns one stream's timer, and the time of its last sign of life.

    A token only moves that time, which is far cheaper than setting the timer again.
    """

    __slots__ = ("_interval_s", "_on_silence", "_timer", "last_sign_s")

    def __init__(self, interval_s: float, since_s: float, on_silence: Callable[[], None]) -> None:
        self._interval_s, self._on_silence, self.last_sign_s = interval_s, on_silence, since_s
        self._set_timer()

    def stop(self) -> None:
        self._timer.cancel()

    def _set_timer(self) -> None:
        delay_s = self.last_sign_s + self._interval_s - monotonic()
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._on_timer, self.last_sign_s)

    def _on_timer(self, known_sign_s: float) -> None:
        if self.last_sign_s != known_sign_s:
            return self._set_timer()
        self.last_sign_s = monotonic()
        self._set_timer()  # first, as the callback may stop it
        return self._on_silence()
