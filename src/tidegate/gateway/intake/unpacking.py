"""Unpacks a compressed request in another process. Engines get it as it was before it was packed."""

from collections.abc import Callable
from functools import partial

from tidegate.gateway.http.messages import HttpRequest, header_text
from tidegate.gateway.http.tasks import Job, Tasks
from tidegate.gateway.intake.offload import Offload
from tidegate.wire.requests.compression import require_known, unpack

_AS_IT_IS = ("", "identity", "utf-8")  # some clients put their character set here


class Unpacker:
    def __init__(self, offload: Offload, tasks: Tasks, max_body_bytes: int) -> None:
        self.max_body_bytes = max_body_bytes
        self._offload, self._tasks = offload, tasks

    def job(self, http: HttpRequest, then: Callable[[HttpRequest], None]) -> Job:
        """Raises `ApiError` for an unknown coding, or if there is no room."""
        coding = header_text(http.headers.pop(b"content-encoding")).strip().lower()
        if coding not in _AS_IT_IS:
            require_known(coding)
        self._tasks.require_room()
        return self._unpack(http, coding, then)

    async def _unpack(self, http: HttpRequest, coding: str, then: Callable[[HttpRequest], None]) -> None:
        if coding not in _AS_IT_IS:
            http.body = await self._offload.run(partial(unpack, coding, self.max_body_bytes), http.body)
        then(http)
