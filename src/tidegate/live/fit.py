"""Finds the step costs with which a modelled engine repeats the times that a real one took."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

from msgspec import structs
from scipy.optimize import least_squares

from tidegate.config.errors import ConfigError
from tidegate.core.types.setbacks import Blame
from tidegate.core.types.targets import GRACE_TOKENS
from tidegate.sim.clock import Clock
from tidegate.sim.engine import ModelledEngine
from tidegate.sim.profile import Profile
from tidegate.sim.traces.rows import Row

COSTS = ("step_s", "sequence_s", "context_token_s", "prefill_token_s")
LEAST_TIMED = 5
MOST_TIMED = 400  # more would slow the fit, and hardly change it
# The solver varies log(cost / first guess) + _OFFSET, within _REACH either way. Its probes are relative
# to that number, so the offset makes each probe change a cost by about 5% (_OFFSET * _PROBE).
_OFFSET, _PROBE, _REACH = 10.0, 0.005, 6.0
_OUTLIER = 0.1  # errors above about 10% count linearly, not squared, so outliers weigh less
_LEAST_S = 1e-4
_FLUSH_S = 3600.0  # only first and last tokens are timed, so those between need not be delivered


class Times(NamedTuple):
    """Seconds from when the request reached the engine."""

    first_token_s: float | None
    end_s: float


class Observation(NamedTuple):
    row: Row  # its `arrival_s` is when it reached the engine, not the gateway
    times: Times | None  # `None` for a request that adds load but is not compared


Episode = list[Observation]
"""What one engine was sent, in order, starting from idle."""


class Fit(NamedTuple):
    profile: Profile
    requests: int
    mean_error: float  # of single requests' first-token and answer times


def episode_from_log(rows: list[Row], engine: str) -> Episode:
    sent = sorted(
        (
            (row.arrival_s + row.timing.wait_s, row, row.timing)
            for row in rows
            if row.timing and row.timing.engine == engine
        ),
        key=lambda entry: entry[0],
    )
    episode, timed, until_s = [], 0, 0.0
    for sent_s, row, timing in sent:
        if timed == MOST_TIMED and sent_s > until_s:
            break
        times, end_s = None, timing.end_s - timing.wait_s
        if row.answered and timed < MOST_TIMED:
            times = Times(timing.first_token_s and timing.first_token_s - timing.wait_s, end_s)
            timed, until_s = timed + 1, max(until_s, sent_s + end_s)
        leaves_after_s = None if row.answered else max(0.0, end_s)
        episode.append(
            Observation(structs.replace(row, arrival_s=sent_s, leaves_after_s=leaves_after_s), times)
        )
    return episode


def fit_profile(episodes: list[Episode], shapes: Sequence[Profile]) -> Fit:
    """`shapes` give the capacities. If one is unknown, pass a shape for each guess: the best fit wins."""
    timed = [(row, times) for episode in episodes for row, times in episode if times is not None]
    if len(timed) < LEAST_TIMED:
        raise ConfigError(f"A fit needs {LEAST_TIMED} completed requests, and there are {len(timed)}.")
    guess = _first_guess(timed)

    def errors(shape: Profile, point: Iterable[float]) -> list[float]:
        profile = _with_costs(shape, guess, point)
        return [error for episode in episodes for error in _log_errors(profile, episode)]

    fits = []
    for shape in shapes:
        point = _search(partial(errors, shape), [_OFFSET] * len(COSTS))
        mean_error = fmean(abs(math.expm1(error)) for error in errors(shape, point))
        fits.append(Fit(_with_costs(shape, guess, point), len(timed), mean_error))
    return min(fits, key=lambda fit: fit.mean_error)


def predict(profile: Profile, rows: list[Row]) -> list[Times]:
    """The times of requests that are sent straight to one engine."""
    clock = Clock()
    engine = ModelledEngine(profile, "priority", clock, flush_s=_FLUSH_S)
    watches = [_Stopwatch(clock, row.arrival_s) for row in rows]

    def send(row: Row, watch: _Stopwatch) -> None:
        job = engine.start(row, watch)
        if job is not None and row.leaves_after_s is not None:
            clock.at(clock.now + row.leaves_after_s, partial(engine.abort, job))

    for row, watch in zip(rows, watches, strict=True):
        clock.at(row.arrival_s, partial(send, row, watch))
    while clock.advance():
        pass
    return [Times(watch.first_token_s, watch.end_s) for watch in watches]


@dataclass
class _Stopwatch:
    """Listens to one modelled request, and owns its first-token and end times."""

    clock: Clock
    sent_s: float
    first_token_s: float | None = None
    end_s: float = 0.0

    def on_tokens(self, tokens: int) -> None:
        if self.first_token_s is None:
            self.first_token_s = self.clock.now - self.sent_s

    def on_complete(self) -> None:
        self.end_s = self.clock.now - self.sent_s

    def on_invalid(self) -> None:
        raise ConfigError(
            "A request is too large for this engine. Check its KV tokens, length and sequences."
        )

    def on_error(self, blame: Blame) -> None:
        raise AssertionError("an engine without faults gives no error")


def _search(errors: Callable[[Iterable[float]], list[float]], start: list[float]) -> list[float]:
    found = least_squares(
        errors,
        start,
        bounds=(_OFFSET - _REACH, _OFFSET + _REACH),
        diff_step=[_PROBE] * len(start),
        loss="soft_l1",
        f_scale=_OUTLIER,
        ftol=1e-3,
        xtol=1e-4,
        max_nfev=40,
    )
    return list(found.x)


def _first_guess(timed: list[tuple[Row, Times]]) -> list[float]:
    """Guess a step's cost from the quickest token gaps, and a token's from the quickest prefills."""
    gaps_s = sorted(
        (times.end_s - (times.first_token_s or 0)) / max(row.tokens_per_sequence - 1, 1)
        for row, times in timed
    )
    tokens_s = sorted((times.first_token_s or times.end_s) / row.prompt_tokens for row, times in timed)
    step_s, token_s = max(gaps_s[len(timed) // 10], _LEAST_S), max(tokens_s[len(timed) // 20], 1e-7)
    return [step_s / 2, token_s, token_s / 1000, token_s / 2]


def _with_costs(shape: Profile, guess: list[float], point: Iterable[float]) -> Profile:
    costs = (float(f"{cost * math.exp(x - _OFFSET):.4g}") for cost, x in zip(guess, point, strict=True))
    return structs.replace(shape, **dict(zip(COSTS, costs, strict=True)))


def _log_errors(profile: Profile, episode: Episode) -> list[float]:
    errors = []
    for (row, seen), modelled in zip(episode, predict(profile, [row for row, _ in episode]), strict=True):
        if seen is None:
            continue
        pairs = [(modelled.end_s, seen.end_s)]
        if seen.first_token_s is not None and modelled.first_token_s is not None:
            answer_s = seen.end_s - seen.first_token_s
            # A first token varies by a step or two by chance. Padding both times keeps that from
            # looking like a large relative error when the time is short.
            grace_s = GRACE_TOKENS * answer_s / row.tokens_per_sequence
            pairs = [
                (modelled.first_token_s + grace_s, seen.first_token_s + grace_s),
                (modelled.end_s - modelled.first_token_s, answer_s),
            ]
        errors += [math.log(max(ours, _LEAST_S) / max(theirs, _LEAST_S)) for ours, theirs in pairs]
    return errors
