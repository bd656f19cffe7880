"""The one rule for whether a failed attempt is followed by another."""

from tidegate.core.engines.state import Flight
from tidegate.core.settings import Settings


def may_retry(flight: Flight, busy: bool, settings: Settings) -> bool:
    """Never once the client has part of an answer. An engine that is only busy uses up no retry."""
    ticket = flight.ticket
    if ticket.answer_begun:
        return False
    return busy or (ticket.failures < settings.max_retries and not flight.engine.supervised)
