"""The grid's command line. It exits with 1 if a check fails."""

import argparse
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypeVar

import msgspec

from benchmarks import grid
from benchmarks.grid.cache import cached_peers
from benchmarks.grid.draw import draw_cell
from benchmarks.grid.gateway import run_tidegate
from benchmarks.grid.verdict import Verdict, summarize

T = TypeVar("T")


class Run(NamedTuple):
    verdict: Verdict
    cpu_s: float  # Tidegate's run alone


def seed_list(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.split(","):
        start, is_range, stop = part.partition(":")
        seeds += range(int(start), int(stop)) if is_range else [int(start)]
    if not seeds:
        raise ValueError(text)
    return seeds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=grid.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=seed_list, default="0:200", help="such as 0:200, or 3,17,40:50")
    parser.add_argument("--cell", type=int, metavar="SEED", help="print one cell in full, and run it")
    parser.add_argument("--peers", type=Path, metavar="FILE", help="keep the peers' results here, for reuse")
    parser.add_argument("--peers-only", action="store_true", help="fill that file, without running Tidegate")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every cell and its results")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="draw the grid; needs matplotlib")
    parser.add_argument("--stretch", type=float, default=1.0, metavar="X", help="score X times as long")
    parser.add_argument("--processes", type=int, default=1, metavar="N")
    arguments = parser.parse_args()
    if arguments.peers_only and arguments.peers is None:
        parser.error("--peers-only needs --peers")
    if arguments.stretch <= 0:
        parser.error("--stretch must be above 0")
    return arguments


def run_cell(peers_path: Path | None, stretch: float, seed: int) -> Run:
    cell = draw_cell(seed, stretch)
    peers = cached_peers(cell, peers_path)
    started_s = time.process_time()
    return Run(Verdict(cell, run_tidegate(cell), peers), time.process_time() - started_s)


def fill_peers(peers_path: Path, stretch: float, seed: int) -> None:
    cached_peers(draw_cell(seed, stretch), peers_path)


def for_each_seed(work: Callable[[int], T], seeds: list[int], processes: int) -> list[T]:
    if processes <= 1:
        return [work(seed) for seed in seeds]
    with ProcessPoolExecutor(processes) as pool:
        return list(pool.map(work, seeds))


def print_summary(runs: list[Run]) -> bool:
    verdicts = [run.verdict for run in runs]
    for verdict in sorted(
        verdicts, key=lambda each: (each.fits, -each.shortfall if each.fits else each.ratio)
    ):
        if verdict.loses:
            print(verdict.describe())
    checks = summarize(verdicts)
    for check in checks:
        print("pass" if check.passed else "FAIL", check.text)
    cpu_s = [run.cpu_s for run in runs]
    print(f"Tidegate's runs took {fmean(cpu_s):.2f} s of CPU on average, and {max(cpu_s):.2f} s at most")
    return all(check.passed for check in checks)


def main() -> int:
    arguments = parse_arguments()
    seeds = arguments.seeds if arguments.cell is None else [arguments.cell]
    if arguments.peers_only:
        for_each_seed(partial(fill_peers, arguments.peers, arguments.stretch), seeds, arguments.processes)
        return 0
    runs = for_each_seed(partial(run_cell, arguments.peers, arguments.stretch), seeds, arguments.processes)
    verdicts = [run.verdict for run in runs]
    if arguments.json:
        arguments.json.write_bytes(msgspec.json.encode(verdicts))
    if arguments.picture:
        from benchmarks.grid.picture import draw_picture  # matplotlib is optional

        draw_picture(verdicts, arguments.picture)
    if arguments.cell is None:
        return 0 if print_summary(runs) else 1
    print(msgspec.json.format(msgspec.json.encode(verdicts[0])).decode(), verdicts[0].describe(), sep="\n")
    return 1 if verdicts[0].loses else 0


if __name__ == "__main__":
    sys.exit(main())
