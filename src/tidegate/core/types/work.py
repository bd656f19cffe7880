"""The load that one request puts on one engine."""

import math

from msgspec import Struct


class Work(Struct, eq=False):
    """Owns the request's progress there. It may be ours, or one that another replica has told us of."""

    started_s: float
    sequences: int
    prompt_tokens: int
    uncached_tokens: int  # of its prompt, as far as we can tell
    streams: bool = False  # whether its first token will be seen
    first_token_due_s: float = math.inf
    tpot_target_s: float | None = None
    oversized: bool = False
    batch_size_at_start: int = 0  # the engine's sequences, its own among them
    first_token_s: float | None = None
    output_tokens: int = 0
