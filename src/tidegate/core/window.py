"""How many sequences an engine can have before whole answers come late, found as TCP finds its window.

An engine that neither streams nor reports load can hide a queue. Long answers absorb the wait and keep the
mean gap low, so only the short ones that are late give it away.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tidegate.core.engine import Flight

NEARLY_LATE = 0.9  # of the time that the answer had
KEEP = 0.9
CROWDED = 1.5  # late answers among about the last ten; a single one may be chance
DEEPEST_CUT = 0.5
GROWTH_SEQUENCES = 0.2  # for each answer in time


class Window:
    def __init__(self) -> None:
        self.sequences = math.inf
        self._late_answers = 0.0

    def on_whole_answer(self, flight: Flight, now: float) -> None:
        request, elapsed_s = flight.request, now - flight.started_s
        allowed_s = (request.first_token_due_s + request.decode_allowance_s - flight.started_s) * NEARLY_LATE
        is_late = elapsed_s > max(allowed_s, 0.0) and not request.outsize
        self._late_answers = self._late_answers * KEEP + is_late
        company = max(flight.company, flight.engine.sequences)
        if not is_late:
            self.sequences += GROWTH_SEQUENCES
        elif company == request.sequences:
            self.sequences = math.inf  # it was alone, so holding others back does not help
        elif self._late_answers > CROWDED:
            self.sequences = min(self.sequences, company * max(allowed_s / elapsed_s, DEEPEST_CUT))
