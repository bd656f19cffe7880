"""Seeded chats. Arrivals and lengths repeat for every front; the words never do, so no cache helps."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

PROMPT_WORDS = (8, 64)
ANSWER_TOKENS = (8, 40)
WORDS = (
    "the",
    "of",
    "and",
    "to",
    "in",
    "is",
    "that",
    "for",
    "it",
    "with",
    "as",
    "on",
    "are",
    "by",
    "this",
    "or",
)
"""Each is one token."""


@dataclass(frozen=True)
class Chat:
    prompt_words: int
    answer_tokens: int


@dataclass(frozen=True)
class Arrival:
    at_s: float
    chat: Chat


def chats(rng: Random) -> Iterator[Chat]:
    while True:
        yield Chat(rng.randint(*PROMPT_WORDS), rng.randint(*ANSWER_TOKENS))


def poisson_arrivals(requests_per_s: float, duration_s: float, seed: int) -> list[Arrival]:
    """Given their number, Poisson arrivals are uniform. Fixing the number keeps a short run at its load."""
    rng = Random(seed)
    times_s = sorted(rng.uniform(0, duration_s) for _ in range(round(requests_per_s * duration_s)))
    return [Arrival(at_s, chat) for at_s, chat in zip(times_s, chats(rng), strict=False)]


def fresh_prompt(words: int) -> str:
    return " ".join(Random().choices(WORDS, k=words))
