"""Pacing on seeded cells of the grid, beside no limit. The sweep of caps is too slow for a test."""

from benchmarks.grid import draw_cell
from benchmarks.grid.gateway import run_tidegate
from benchmarks.grid.proxy import Proxy
from benchmarks.grid.score import score
from benchmarks.grid.traffic import make_rows
from benchmarks.grid.verdict import FITS_IN_TIME, MOST_SHORTFALL


def test_pacing_does_no_harm_where_the_load_fits():
    shortfalls = {}
    for cell in map(draw_cell, range(24)):
        no_limit = score(cell, Proxy(cell, make_rows(cell), None).run())
        if no_limit.in_time >= FITS_IN_TIME:
            shortfalls[cell.seed] = no_limit.in_time - run_tidegate(cell).in_time
    assert max(shortfalls.values()) <= MOST_SHORTFALL, shortfalls
