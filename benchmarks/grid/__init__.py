"""Tidegate beside no limit and the best fixed cap, on fleets and traffic drawn from seeds, in virtual time.

    python -m benchmarks.grid --seeds 0:200 --peers peers.json --picture grid.png
    python -m benchmarks.grid --cell 17
    python -m benchmarks.grid.crowds --seeds 0:24    # the cells of coding agents

`draw.py` and `engines.py` hold the ranges. To keep a run near a second of CPU, cells have these bounds:

- Median answers have 20 to 100 tokens, and the longest at most 250.
- A median prompt takes at most 1.5 s to read, and a shared prefix 6 s. So slow readers get short prompts.
- A fleet shrinks while its run is too much work, so only engines that hold few sequences come in dozens.
  If one engine is still too much, the cell is drawn again. That removes engines that hold many hundreds of
  sequences, and lone engines that need many seconds for each request.
- A cell scores about 700 requests or more, over at least 8 request lifetimes and 15 s.
  Its warm-up takes at least 3 lifetimes and 5 s.

At that length, chance moves a cell's ratio of good tokens by 2 to 3 points, and the best cap gains about 2
from being chosen in hindsight. `--stretch` makes cells longer, to tell a near miss from chance.
"""

from benchmarks.grid.cell import Cell
from benchmarks.grid.draw import draw_cell
from benchmarks.grid.gateway import run_tidegate
from benchmarks.grid.peers import Peers, run_peers
from benchmarks.grid.score import Score
from benchmarks.grid.verdict import Verdict, summarize

__all__ = ["Cell", "Peers", "Score", "Verdict", "draw_cell", "run_peers", "run_tidegate", "summarize"]
