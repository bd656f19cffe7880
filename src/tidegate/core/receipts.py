"""Sums up a request that has ended."""

from tidegate.core.types.outcomes import Outcome, Refusal, Usage
from tidegate.core.types.receipt import Receipt
from tidegate.core.types.ticket import Ticket
from tidegate.core.types.work import Work


def make_receipt(
    ticket: Ticket,
    work: Work | None,
    outcome: Outcome,
    refusal: Refusal | None,
    usage: Usage | None,
    now: float,
) -> Receipt:
    arrival_s = ticket.arrival.time_s
    started_s = None if work is None else work.started_s - arrival_s
    usage = usage or Usage(ticket.prompt_tokens, work.events if work else 0)
    return Receipt(
        ticket.arrival,
        outcome,
        refusal,
        ticket.placement_reason,
        ticket.sequences,
        usage.prompt_tokens,
        usage.cached_tokens,
        usage.output_tokens,
        ticket.size.blocks,
        ticket.size.block_share,
        started_s,
        None if work is None or work.first_token_s is None else work.first_token_s - arrival_s,
        now - arrival_s,
        now - arrival_s if started_s is None else started_s,
    )
