"""The results, as text."""

from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.real_engines.calibration import TARGET_RULE, Speed
from benchmarks.real_engines.comparison import PATIENCE_ALLOWANCES, WARM_UP_S, Comparison, Schedule
from benchmarks.real_engines.engines import SLOTS
from benchmarks.real_engines.fronts import OURS
from benchmarks.real_engines.scoring import Score, Targets
from benchmarks.real_engines.traffic import ANSWER_TOKENS, PROMPT_WORDS
from benchmarks.real_engines.weights import QUANTIZATION, VOCABULARY_TOKENS
from tests.support.gguf import MODEL

WIDTH_COLUMNS = 130


@dataclass(frozen=True)
class EngineResult:
    engine: str
    version: str
    layers: int
    speed: Speed
    targets: Targets
    comparisons: list[Comparison]


@dataclass(frozen=True)
class Report:
    schedule: Schedule
    engines: list[EngineResult]


def show(report: Report) -> None:
    console = Console(width=WIDTH_COLUMNS, highlight=False, markup=False)
    for paragraph in (*_method(report), *map(_describe_engine, report.engines)):
        console.print(paragraph)
    console.print(_table(report.engines))


def _method(report: Report) -> list[str]:
    schedule = report.schedule
    parts = (
        f"{schedule.rounds} rounds" if schedule.rounds > 1 else f"{schedule.slices_per_round} slices of a run"
    )
    return [
        f"{MODEL} in {QUANTIZATION}, cut to its first few layers and {VOCABULARY_TOKENS} tokens. "
        f"The engines and their timing are real: {SLOTS} slots, one thread.",
        f"Prompts of {PROMPT_WORDS[0]} to {PROMPT_WORDS[1]} words, and answers of {ANSWER_TOKENS[0]} to "
        f"{ANSWER_TOKENS[1]} tokens. Each run counts for {schedule.scored_s:g} s, after {WARM_UP_S} s.",
        TARGET_RULE,
        f"A client hangs up after {PATIENCE_ALLOWANCES} times what the longest answer may take, which counts "
        f"as late. ± is one standard error, from {parts}.",
    ]


def _describe_engine(result: EngineResult) -> str:
    speed, targets = result.speed, result.targets
    return (
        f"{result.engine} {result.version}, {result.layers} layers: "
        f"lone prefill {1000 * speed.lone_prefill_s:.0f} ms, lone step "
        f"{1000 * speed.lone_step_s:.1f} ms, {speed.streamed_requests_per_s:.1f} requests/s streamed and "
        f"{speed.whole_requests_per_s:.1f} whole. Targets {targets.first_token_ms} and {targets.gap_ms} ms."
    )


def _table(results: list[EngineResult]) -> Table:
    figures = ("good tokens/s", "in time", "refused", "late", "failed", "answers", "over better peer")
    columns = (Column(name, justify="right") for name in figures)
    table = Table("engine", "mode", "load", "front", *columns, box=box.SIMPLE_HEAD)
    for result in results:
        for comparison in result.comparisons:
            cell = (result.engine, "streamed" if comparison.stream else "whole", f"{comparison.load:g}")
            for front, score in comparison.scores.items():
                table.add_row(*cell, front, *_figures(score), _ratio(comparison) if front == OURS else "")
            table.add_section()
    return table


def _figures(score: Score) -> list[str]:
    counts = (score.in_time, score.refused, score.late, score.failed)
    shares = (f"{count / max(score.requests, 1):.1%}" for count in counts)
    return [f"{score.good_tokens_per_s:.0f}", *shares, str(score.answers)]


def _ratio(comparison: Comparison) -> str:
    if comparison.ratio_to_better_peer is None:
        return "no peer in time"
    return f"{comparison.ratio_to_better_peer:.2f} ± {comparison.ratio_standard_error:.2f}"
