"""What a plain proxy makes of a cell: with no limit, and with the best cap that a sweep finds."""

from msgspec import Struct

from benchmarks.grid.cell import Cell
from benchmarks.grid.proxy import Caps, Proxy
from benchmarks.grid.score import Score, score
from benchmarks.grid.traffic import make_rows

REFINING_RATIOS = (2 ** (1 / 2), 2 ** (1 / 4), 2 ** (1 / 8))
COLLAPSED_SHARE = 0.5  # of the best so far: no higher cap recovers from that


class Peers(Struct, frozen=True, kw_only=True):
    no_limit: Score
    best_cap: Score
    cap: str  # `8`; `8/32` in a mixed fleet, for each engine's own slots; `none` if no cap helps
    sweep: dict[str, int]  # good tokens by cap


def run_peers(cell: Cell) -> Peers:
    rows = make_rows(cell)
    unlimited = Proxy(cell, rows, None)
    no_limit = score(cell, unlimited.run())
    scores: dict[Caps, Score] = {}

    def good_tokens(caps: Caps) -> int:
        if caps not in scores:
            binds = min(caps) < unlimited.peak_connections
            scores[caps] = score(cell, Proxy(cell, rows, caps).run()) if binds else no_limit
        return scores[caps].good_tokens

    def best_of(*candidates: int) -> int:
        return max(candidates, key=lambda cap: good_tokens((cap,)))

    best = cap = 1
    while cap < unlimited.peak_connections and good_tokens((cap,)) >= COLLAPSED_SHARE * good_tokens((best,)):
        cap *= 2
        best = best_of(best, cap)
    slots = tuple(profile.max_sequences for profile in cell.profiles)
    best = best_of(best, *slots)
    for ratio in REFINING_RATIOS:
        lower, higher = min(round(best / ratio), best - 1), max(round(best * ratio), best + 1)
        best = best_of(best, max(1, lower), higher)
    winner = max((best,), slots, key=good_tokens)
    helps = good_tokens(winner) > no_limit.good_tokens
    return Peers(
        no_limit=no_limit,
        best_cap=scores[winner] if helps else no_limit,
        cap=_name(winner) if helps else "none",
        sweep={_name(caps): scores[caps].good_tokens for caps in sorted(scores)},
    )


def _name(caps: Caps) -> str:
    return "/".join(map(str, caps))
