"""A request, as the core sees it: lengths, hashes and times, never text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from tidegate.core.order import Rank
from tidegate.core.outcomes import Outcome, Refusal
from tidegate.core.settings import Tenant

if TYPE_CHECKING:
    from tidegate.core.engine import Engine, Flight
    from tidegate.core.fair_share import Account
    from tidegate.core.routes import Route

# The mean gap between a few tokens is noise, so a shorter answer gets the time of this many.
PACE_GRACE_TOKENS = 16


class Stage(Enum):
    NEW = "new"
    WAITING = "waiting"
    RUNNING = "running"
    DONE = "done"


NEW, WAITING, RUNNING, DONE = Stage


class Request(Struct, eq=False):
    # Known on arrival.
    id: str
    arrival_s: float
    model: str
    tenant: Tenant
    user: str = ""  # users of one tenant split its share evenly
    priority: int = 0
    batch: bool = False
    sequences: int = 1
    body_bytes: int = 0
    stream: bool = True
    max_output_tokens: int | None = None
    ttft_target_s: float | None = None
    tpot_target_s: float | None = None
    session: str | None = None
    pinned_engine: str | None = None
    owner: Any = None  # whatever the caller needs to carry a decision out

    # Measured between `screen` and `submit`.
    prompt_tokens: int = 0  # of all its prompts together
    input_tokens: int = 0  # of the longest prompt; 0 stands for `prompt_tokens`
    exact: bool = False  # counted, not estimated
    blocks: Sequence[int] = ()  # each hash stands for a block and everything before it
    block_tokens: float = 0.0

    # Written by the core, for the caller to read.
    stage: Stage = NEW
    outcome: Outcome | None = None
    refusal: Refusal | None = None
    flight: Flight | None = None
    prefill_flight: Flight | None = None  # the first half of a prefill/decode pair
    why: str = ""  # the policy's reason for its choice
    uncached_tokens: int = 0  # of its prompt, as far as the core can tell
    first_token_s: float | None = None
    output_tokens: int = 0

    # The core's own notes.
    rank: Rank = (0, 0.0, "", 0)
    route: Route | None = None
    account: Account | None = None
    cost_tokens: float = 0.0  # prompt and expected answer
    charged_tokens: float = 0.0  # to its fair share
    quota_tokens: float | None = None  # taken from its tenant's quota; None until it is counted
    start_by_s: float = math.inf  # any later, and its first token misses the target
    expires_s: float = math.inf
    outsize: bool = False  # too long to meet its target even on an idle engine
    owed: bool = False  # batch work that the floor has moved to the front
    claimed: Engine | None = None  # the engine that makes room for this large request
    failures: int = 0
    avoid: Engine | None = None  # where it last failed

    @property
    def level(self) -> tuple[bool, int]:
        """Its class and priority. Fair share applies among equals."""
        return self.batch, self.rank[0]

    @property
    def first_token_due_s(self) -> float:
        return self.arrival_s + (self.ttft_target_s or math.inf)

    @property
    def decode_allowance_s(self) -> float:
        """The time that its targets leave for the tokens after the first."""
        tokens = max(self.output_tokens / self.sequences - 1, PACE_GRACE_TOKENS)
        return (self.tpot_target_s or math.inf) * tokens

    def in_time(self, end_s: float) -> bool:
        """Whether an answer that was complete at `end_s` met the targets."""
        first_token_s = self.first_token_due_s if self.first_token_s is None else self.first_token_s
        return first_token_s <= self.first_token_due_s and end_s <= first_token_s + self.decode_allowance_s
