"""How many sequences an engine can have before whole answers come late, found as TCP finds its window.

An engine that neither streams nor reports load can hide a queue. Long answers absorb the wait and keep the
mean gap low, so only the short ones that are late give it away.
"""

import math

from tidegate.core.types.targets import decode_allowance_s
from tidegate.core.types.work import Work

NEARLY_LATE = 0.9  # of the time that the answer had
KEEP = 0.9
CROWDED = 1.5  # late answers among about the last ten; a single one may be chance
DEEPEST_CUT = 0.5
GROWTH_SEQUENCES = 0.2  # for each answer in time


class Window:
    def __init__(self) -> None:
        self.sequences = math.inf
        self._late_answers = 0.0

    def on_whole_answer(self, work: Work, batch_size: int, now: float) -> None:
        elapsed_s = now - work.started_s
        allowed_s = (
            work.first_token_due_s
            + decode_allowance_s(work.tpot_target_s, work.output_tokens / work.sequences)
            - work.started_s
        ) * NEARLY_LATE
        is_late = elapsed_s > max(allowed_s, 0.0) and not work.oversized
        self._late_answers = self._late_answers * KEEP + is_late
        company = max(work.batch_size_at_start, batch_size)
        if not is_late:
            self.sequences += GROWTH_SEQUENCES
        elif company == work.sequences:
            self.sequences = math.inf  # it was alone, so holding others back does not help
        elif self._late_answers > CROWDED:
            self.sequences = min(self.sequences, company * max(allowed_s / elapsed_s, DEEPEST_CUT))
