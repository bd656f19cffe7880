"""A failed attempt, and whose fault it seems to be. What follows from that is the core's to decide."""

from msgspec import Struct

from tidegate.core.engines.state import Flight
from tidegate.core.types.setbacks import Blame
from tidegate.fleet.probe import MISSING_ROUTE_STATUSES
from tidegate.gateway.http.messages import Reply
from tidegate.wire.answers import error_message
from tidegate.wire.errors import ApiError

BUSY_STATUSES = (429, 503)
# How errors begin whose status does not tell. A client's text can only stand later in a message.
_BLAME_BY_WORDS = {
    "The request queue is full": Blame.BUSY_ENGINE,  # SGLang's five
    "The request is aborted by a higher priority request": Blame.BUSY_ENGINE,
    "Request waiting timeout reached": Blame.BUSY_ENGINE,
    "Generation aborted": Blame.STOPPING_ENGINE,
    "Aborted": Blame.STOPPING_ENGINE,
    "cannot schedule new futures after shutdown": Blame.STOPPING_ENGINE,  # vLLM's tokenizer stops first
    "Context size has been exceeded": Blame.FULL_CONTEXT,  # llama-server's two
    "model is not loaded": Blame.MISSING_ROUTE,
}


class Failure(Struct):
    flight: Flight
    blame: Blame
    error: Reply | ApiError  # the engine's own answer, or our words
    last_bytes: bytes | None = None  # of an answer that is being relayed, if it tells of the error itself


def blame_for(error: Reply) -> Blame:
    if error.status in BUSY_STATUSES:
        return Blame.BUSY_ENGINE
    if error.status in MISSING_ROUTE_STATUSES:
        return Blame.MISSING_ROUTE
    message = error_message(error.body)
    by_status = Blame.BROKEN_ENGINE if error.status >= 500 else Blame.REQUEST
    return next((blame for words, blame in _BLAME_BY_WORDS.items() if message.startswith(words)), by_status)
