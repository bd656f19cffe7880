"""How well a fitted profile predicts real vLLM runs on GPUs.

Each run is a `requests.jsonl` from LLMServingSim's `bench/examples`. The fit sees the times of the first
half of the requests. The second half is in it only as load, and its mean TTFT and TPOT are the test.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from msgspec import structs

from tidegate.live.fit import COSTS, Observation, Times, fit_profile, predict
from tidegate.sim.profile import DEFAULT_PRESET, load_profile
from tidegate.sim.traces.rows import Row


def read_run(path: Path) -> list[Observation]:
    records = sorted(map(json.loads, path.read_text().splitlines()), key=lambda record: record["queued_ts"])
    return [
        Observation(
            Row(record["queued_ts"] - records[0]["queued_ts"], record["input_toks"], record["output_toks"]),
            Times(
                record["first_token_ts"] - record["queued_ts"], record["last_token_ts"] - record["queued_ts"]
            ),
        )
        for record in records
    ]


def means(rows: list[Row], times: list[Times]) -> dict[str, float]:
    pairs = list(zip(rows, times, strict=True))
    return {
        "TTFT, s": fmean(first_s for _, (first_s, _) in pairs),
        "TPOT, ms": fmean(
            1000 * (end_s - first_s) / (row.output_tokens - 1) for row, (first_s, end_s) in pairs
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="requests.jsonl")
    parser.add_argument("--max-num-seqs", type=int, required=True)
    parser.add_argument("--kv-tokens", type=int, required=True)
    parser.add_argument("--max-num-batched-tokens", type=int, default=2048)
    parser.add_argument("--fit-all", action="store_true", help="hold nothing out, as for the presets")
    flags = parser.parse_args()
    shape = structs.replace(
        load_profile(DEFAULT_PRESET),
        max_sequences=flags.max_num_seqs,
        kv_tokens=flags.kv_tokens,
        step_tokens=flags.max_num_batched_tokens,
        block_tokens=16,
    )
    run = read_run(flags.run)
    half, rows = len(run) // 2, [row for row, _ in run]
    seen = run if flags.fit_all else run[:half] + [Observation(row, None) for row in rows[half:]]
    fit = fit_profile([seen], [shape])
    print(", ".join(f"{cost} = {getattr(fit.profile, cost):g}" for cost in COSTS))
    real = means(rows[half:], [times for _, times in run[half:]])
    simulated = means(rows[half:], predict(fit.profile, rows)[half:])
    for name, value in real.items():
        ours = simulated[name]
        print(f"{name}: real {value:.2f}, simulated {ours:.2f}, error {ours / value - 1:+.1%}")


if __name__ == "__main__":
    main()
