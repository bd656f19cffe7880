"""A refused request that is sent again keeps its place in line, and its hints grow."""

from typing import NamedTuple

from tidegate.core import tuning
from tidegate.core.sessions.news import Refused
from tidegate.core.sessions.tuning import ATTEMPTS, FIRST_HINT_S, MAX_SESSIONS
from tidegate.core.types.lru import Lru
from tidegate.core.types.ticket import Ticket

Fingerprint = tuple[str, str | int, int]


class Comeback(NamedTuple):
    first_asked_s: float
    refused_s: float
    hint_s: float


class Comebacks:
    """Owns the table of refused requests that are expected back."""

    def __init__(self) -> None:
        self.expected: Lru[Fingerprint, Comeback] = Lru(MAX_SESSIONS)

    def on_refused(self, refused: Refused, now: float) -> None:
        self.expected.put(refused.fingerprint, Comeback(now - refused.waited_s, now, refused.hint_s))

    def restore(self, ticket: Ticket, now: float) -> None:
        """If it was refused before, give it back its age. It must not be in the queue yet."""
        if (key := fingerprint(ticket)) is None or (comeback := self.expected.pop(key, None)) is None:
            return
        if (away_s := now - comeback.refused_s) < comeback.hint_s + tuning.MEMORY_S:
            priority, _, request_id, serial = ticket.rank
            ticket.rank = priority, comeback.first_asked_s, request_id, serial
            ticket.stayed_away_s = min(away_s, comeback.hint_s)  # a flood of equal requests is no pause


def fingerprint(ticket: Ticket) -> Fingerprint | None:
    """`None` for a short prompt without a session, which cannot be told from others."""
    arrival, blocks = ticket.arrival, ticket.size.blocks
    name = arrival.session or (blocks[-1] if blocks else None)
    return None if name is None else (arrival.tenant.name, name, arrival.body_bytes)


def least_hint_s(ticket: Ticket, now: float) -> float:
    """Hints double. An agent's are also long enough for an SDK's few attempts to last until it is overdue."""
    if ticket.turn is None:
        return 2 * ticket.stayed_away_s
    uncovered_s = 3 / 2 * (ticket.overdue_s - ticket.first_asked_s) - ATTEMPTS * (now - ticket.arrival.time_s)
    first_hints = 2 ** (ATTEMPTS - 1) - 1  # what all its hints add up to
    return max(FIRST_HINT_S, 2 * ticket.stayed_away_s, uncovered_s / first_hints)
