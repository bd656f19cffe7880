"""The core's private notes on one request."""

import math
from enum import Enum

from msgspec import Struct

from tidegate.core.types.model import Model
from tidegate.core.types.order import Level, Rank
from tidegate.core.types.outcomes import Outcome, Refusal, Usage
from tidegate.core.types.receipt import Receipt
from tidegate.core.types.request import Arrival, Size
from tidegate.core.types.work import Work


class Stage(Enum):
    NEW = "new"
    WAITING = "waiting"
    RUNNING = "running"
    DONE = "done"


NEW, WAITING, RUNNING, DONE = Stage
_UNMEASURED = Size()


class Ticket(Struct, eq=False):
    """Only the core writes it. Outside, it is the handle by which events and decisions name a request."""

    arrival: Arrival
    model: Model
    rank: Rank
    level: Level
    sequences: int
    first_token_due_s: float
    stage: Stage = NEW
    receipt: Receipt | None = None  # once it is done

    # From its size.
    size: Size = _UNMEASURED
    prompt_tokens: int = 0  # of all its prompts together
    longest_prompt_tokens: int = 0
    block_tokens: float = 0.0
    cost_tokens: float = 0.0  # prompt and expected answer

    # The queue's.
    quota_tokens: float | None = None  # taken from its tenant's quota; None until it is counted
    start_by_s: float = math.inf  # any later, and its first token misses the target
    expires_s: float = math.inf
    oversized: bool = False  # too long to meet its target even on an idle engine
    promoted: bool = False  # batch work that the batch floor has moved to the front

    # Placement's.
    placement_reason: str | None = None
    reserved_engine: str | None = None  # the one engine that makes room for this large request

    # The retry rule's.
    failures: int = 0
    failed_engine: str | None = None
    answer_begun: bool = False  # its client has been sent a byte

    def set_size(self, size: Size) -> None:
        model, arrival = self.model, self.arrival
        tokens = self.prompt_tokens = model.estimate_tokens(size)
        self.size, self.block_tokens = size, tokens * size.block_share
        self.longest_prompt_tokens = round(tokens * size.longest_share)
        if arrival.max_output_tokens != 0:  # an embedding request counts once, however many inputs it has
            self.sequences = arrival.sequences * size.prompts
        self.cost_tokens = tokens + self.sequences * model.expected_output_tokens(arrival.max_output_tokens)

    def make_receipt(
        self, work: Work | None, outcome: Outcome, refusal: Refusal | None, usage: Usage | None, now: float
    ) -> Receipt:
        arrival_s = self.arrival.time_s
        usage = usage or Usage(self.prompt_tokens, work.output_tokens if work else 0)
        return Receipt(
            self.arrival,
            outcome,
            refusal,
            self.placement_reason,
            self.sequences,
            usage.prompt_tokens,
            usage.cached_tokens,
            usage.output_tokens,
            self.size.blocks,
            self.size.block_share,
            None if work is None else work.started_s - arrival_s,
            None if work is None or work.first_token_s is None else work.first_token_s - arrival_s,
            now - arrival_s,
        )
