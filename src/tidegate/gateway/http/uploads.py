"""A body that is handed on piece by piece while it arrives, and is never held whole."""

import asyncio
from collections.abc import Callable

from tidegate.wire.errors import ApiError

UPLOAD_PATH = b"/v1/files"
HELD_BYTES = 2**20  # past this, its connection is not read until the pieces are taken


class Upload:
    """Owns the pieces that have arrived and have not been taken."""

    def __init__(self, stated_bytes: int, timeout_s: float) -> None:
        self.stated_bytes = stated_bytes  # 0 if it comes in chunks
        self.on_taken: Callable[[], None] = lambda: None
        self._timeout_s = timeout_s
        self._held = bytearray()
        self._has_ended = False
        self._error: ApiError | None = None
        self._has_news = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return len(self._held) >= HELD_BYTES

    def add(self, piece: bytes) -> None:
        self._held += piece
        self._has_news.set()

    def end(self, error: ApiError | None = None) -> None:
        self._has_ended, self._error = True, error
        self._has_news.set()

    async def take(self) -> bytes:
        """Empty at its end. Raises `ApiError` if it breaks off or stalls."""
        try:
            async with asyncio.timeout(self._timeout_s):
                while not (self._held or self._has_ended):
                    self._has_news.clear()
                    await self._has_news.wait()
        except TimeoutError:
            raise ApiError(408, f"The upload stalled for {self._timeout_s:g} s.") from None
        if self._error is not None:
            raise self._error
        data = bytes(self._held)
        self._held.clear()
        if not self._has_ended:
            self.on_taken()
        return data
