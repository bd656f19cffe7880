"""What is learned about one model's traffic."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tidegate.core.averages import Ratio
from tidegate.core.prefill_pace import PRIOR_TOKEN_S
from tidegate.core.reports import ModelCard

if TYPE_CHECKING:
    from tidegate.core.request import Request

TEMPLATE_BYTES = 64  # stands for what a chat template adds
PRIOR_TOKENS_PER_BYTE = 0.25
TOKENS_PER_BYTE_RANGE = (0.08, 1.5)  # outside it, the usage is not about this text
PRIOR_OUTPUT_TOKENS = 128
KEEP = 0.98


class Model:
    def __init__(self, card: ModelCard, base: Model | None = None) -> None:
        self.card = card
        self.base = base or self  # adapters compete for their base model's engines
        self.context_tiers: tuple[int, ...] = ()  # the context lengths of its engines, ascending
        self.interactive_s = -math.inf  # when a request other than batch work last came
        self.batch_credit_tokens = 0.0  # what the floor owes to waiting batch work
        self.tokens_per_byte = Ratio(PRIOR_TOKENS_PER_BYTE)
        self.prefill_token_s = Ratio(PRIOR_TOKEN_S)
        self._output_tokens = Ratio(PRIOR_OUTPUT_TOKENS)

    def estimate_tokens(self, text_bytes: int) -> int:
        return math.ceil((text_bytes + TEMPLATE_BYTES) * self.tokens_per_byte.value)

    def calibrate(self, text_bytes: int, prompt_tokens: int) -> None:
        size = text_bytes + TEMPLATE_BYTES
        least, most = TOKENS_PER_BYTE_RANGE
        if least * size <= prompt_tokens <= most * size:
            self.tokens_per_byte.add(prompt_tokens, size, KEEP)

    def seems_too_long(self, request: Request) -> bool:
        tiers = self.context_tiers
        return bool(tiers) and (request.input_tokens or request.prompt_tokens) > tiers[-1]

    def expected_output_tokens(self, request: Request) -> float:
        usual, limit = self._output_tokens.value, request.max_output_tokens
        return request.sequences * (usual if limit is None or usual < limit else limit)

    def on_answer(self, request: Request, engine_token_s: float) -> None:
        self._output_tokens.add(request.output_tokens, request.sequences, KEEP)
        self.prefill_token_s.add(engine_token_s, 1, KEEP)
