"""The process's limit on open files. Past it, new clients are dropped before we hear of them."""

import logging
import os
import resource

from tidegate.wire.errors import ApiError

log = logging.getLogger("tidegate")
WARNING_EVERY_S = 10.0


def out_of_files_error() -> ApiError:
    return ApiError(503, f"{_limit_reached()}.", reason="queue_full", retry_after_s=1)


def _limit_reached() -> str:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return f"The gateway has reached its limit of {limit} open files"


class OpenFiles:
    """Owns the time of the last warning."""

    def __init__(self) -> None:
        self._warned_s = -WARNING_EVERY_S

    def check(self, now: float) -> None:
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            self.warn(now)

    def warn(self, now: float) -> None:
        if now - self._warned_s >= WARNING_EVERY_S:
            self._warned_s = now
            log.warning("%s, and a request takes two. Raise `ulimit -n`, or LimitNOFILE.", _limit_reached())
