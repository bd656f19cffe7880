"""Measures an engine with nothing in front of it, and derives the targets from that."""

import asyncio
import math
import time
from dataclasses import dataclass
from random import Random
from statistics import fmean, median

import aiohttp

from benchmarks.real_engines.client import Outcome, ask, open_session
from benchmarks.real_engines.engines import SLOTS
from benchmarks.real_engines.scoring import Targets
from benchmarks.real_engines.traffic import ANSWER_TOKENS, PROMPT_WORDS, Chat, chats

TARGET_RULE = (
    "First-token target: 10 lone prefills of the longest prompt, or twice the time for which a request holds "
    "a slot at capacity if that is more. Gap target: 3 lone steps, or twice a slot's time per token at "
    "capacity if that is more."
)
LONGEST_CHAT = Chat(PROMPT_WORDS[1], ANSWER_TOKENS[1])
LONE_SAMPLES = 9
CAPACITY_RUN_S = 6
PATIENCE_S = 60


@dataclass(frozen=True)
class Speed:
    lone_prefill_s: float
    lone_step_s: float
    streamed_requests_per_s: float
    whole_requests_per_s: float

    def capacity_per_s(self, stream: bool) -> float:
        return self.streamed_requests_per_s if stream else self.whole_requests_per_s

    def targets(self) -> Targets:
        """By TARGET_RULE, so that full slots meet them and the slots are the right cap."""
        slot_held_s = SLOTS / self.streamed_requests_per_s
        first_token_s = max(10 * self.lone_prefill_s, 2 * slot_held_s)
        gap_s = max(3 * self.lone_step_s, 2 * slot_held_s / fmean(ANSWER_TOKENS))
        return Targets(math.ceil(1000 * first_token_s), math.ceil(1000 * gap_s))


async def measure_speed(url: str) -> Speed:
    await warm_up(url)
    async with open_session(url, PATIENCE_S) as session:
        lone = [await _answer(session, LONGEST_CHAT, stream=True) for _ in range(LONE_SAMPLES)]
        timed = [(each.first_token_s, each) for each in lone if each.first_token_s is not None]
        return Speed(
            lone_prefill_s=median(first_s for first_s, _ in timed),
            lone_step_s=median((each.end_s - first_s) / (each.output_tokens - 1) for first_s, each in timed),
            streamed_requests_per_s=await _capacity_per_s(session, stream=True),
            whole_requests_per_s=await _capacity_per_s(session, stream=False),
        )


async def warm_up(url: str) -> None:
    """Ollama loads the model only now. Every slot reads the system prompt."""
    async with open_session(url, PATIENCE_S) as session:
        await asyncio.gather(*(_answer(session, LONGEST_CHAT, stream=True) for _ in range(SLOTS)))


async def _capacity_per_s(session: aiohttp.ClientSession, stream: bool) -> float:
    supply, start_s = chats(Random(0)), time.monotonic()

    async def keep_asking() -> int:
        tokens = 0
        while time.monotonic() - start_s < CAPACITY_RUN_S:
            tokens += (await _answer(session, next(supply), stream)).output_tokens
        return tokens

    # Twice the slots, so that none is ever empty. Counting tokens evens out the luck of the lengths.
    tokens = sum(await asyncio.gather(*(keep_asking() for _ in range(2 * SLOTS))))
    return tokens / fmean(ANSWER_TOKENS) / (time.monotonic() - start_s)


async def _answer(session: aiohttp.ClientSession, chat: Chat, stream: bool) -> Outcome:
    outcome = await ask(session, chat, stream)
    if outcome.output_tokens != chat.answer_tokens:
        raise RuntimeError(f"The engine answered {chat} with {outcome}.")
    return outcome
