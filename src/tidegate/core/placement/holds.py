"""Pacing's holds: the evidence that one more request would hurt on an engine. Without any, it is sent.

The gate asks only about a busy engine, so no estimate can leave one idle. docs/pacing.md has the method.
"""

import math
from enum import StrEnum

from tidegate.core import tuning
from tidegate.core.engines.load import Snapshot
from tidegate.core.engines.state import EngineState
from tidegate.core.pacing.pacer import Pacer
from tidegate.core.types.ticket import Ticket

EVEN_ODDS = 0.5


class Hold(StrEnum):
    """Why an engine gets no request now, other than a cap."""

    SLOTS = "slots"  # all of its known slots are taken
    PREFILL = "prefill"  # it has enough prompts to get through
    ENGINE_QUEUE = "engine_queue"  # the request would wait in the engine's own queue
    KV = "kv"
    TOO_LATE = "too_late"  # this request has waited too long to meet its target there
    STREAMS = "streams"  # one more would make too many answers late
    RESERVED = "reserved"  # it is making room for an earlier request
    CACHE = "cache"  # this turn would evict histories that are about to return
    BUSY = "busy"  # it has just refused a request
    BREAKER = "breaker"


def hold(
    engine: EngineState, snapshot: Snapshot | None, ticket: Ticket, uncached_tokens: int, now: float
) -> Hold | None:
    pacer, share, traffic = engine.pacer, 1.0, ticket.model.base.traffic
    if ticket.arrival.batch and not ticket.promoted and traffic.has_interactive_work(now):
        share = tuning.BATCH_SHARE
    if lacks_slots(engine, ticket, share):
        return Hold.SLOTS
    if pacer.has_enough_prompts(ticket, uncached_tokens, now):
        return Hold.PREFILL
    if snapshot is not None and _lacks_kv(engine, snapshot, ticket, uncached_tokens, share):
        return Hold.KV
    if _would_queue(pacer, snapshot, ticket, share, now):
        return Hold.ENGINE_QUEUE
    if ticket.arrival.stream and _is_too_late(pacer, ticket, uncached_tokens, now):
        return Hold.TOO_LATE
    if engine.role == "prefill":
        return None
    # A stream with a tighter target than this request's would find the engine too full ever to start.
    gap_s = traffic.tightest_gap_s(now)
    is_looser = gap_s < math.inf and gap_s < ticket.paced_targets(now)[1] and not ticket.promoted
    if is_looser and engine.sequences + 1 > pacer.streams_on_pace(ticket.model.traffic, gap_s) * share:
        return Hold.STREAMS
    if not engine.targeted_flights and ticket.arrival.tpot_target_s is None:
        return None
    return Hold.STREAMS if _is_too_risky(engine, ticket, uncached_tokens, now) else None


def lacks_slots(engine: EngineState, ticket: Ticket, share: float = 1.0) -> bool:
    slots = engine.info.max_sequences
    return slots is not None and engine.sequences + ticket.sequences > slots * share


def _lacks_kv(
    engine: EngineState, snapshot: Snapshot, ticket: Ticket, uncached_tokens: int, share: float
) -> bool:
    used_tokens, capacity_tokens = snapshot.kv_tokens(), engine.info.kv_capacity_tokens
    if used_tokens is None or capacity_tokens is None:
        return False
    # A cached prefix may be in use already, and then takes no more room.
    needed_tokens = uncached_tokens + (ticket.prompt_tokens - uncached_tokens) * snapshot.private_share
    allowed_tokens = capacity_tokens * share
    return used_tokens > allowed_tokens * tuning.KV_SHARE or used_tokens + needed_tokens > allowed_tokens


def _would_queue(pacer: Pacer, snapshot: Snapshot | None, ticket: Ticket, share: float, now: float) -> bool:
    """By other clients' waiters, by streams that do not begin, or by the ceiling that was found before."""
    foreign_waiters = pacer.foreign_waiters if snapshot is not None else 0
    if foreign_waiters >= tuning.SPARE_SEQUENCES or (
        pacer.workload.unstarted and pacer.has_overdue_streams(now)
    ):
        return True
    if pacer.ceiling.sequences == math.inf:
        return pacer.is_far_past_siblings()
    sequences = pacer.workload.sequences + 1  # however wide it is, or it would wait for an empty engine
    return (
        sequences > pacer.ceiling.sequences * share and sequences > pacer.sequence_limit(ticket, now) * share
    )


def _is_too_late(pacer: Pacer, ticket: Ticket, uncached_tokens: int, now: float) -> bool:
    """Whether a stream would begin late there, or so nearly that a fresher one should have the room."""
    target_s = ticket.arrival.ttft_target_s
    if target_s is None or ticket.oversized:
        return False
    first_s, left_s = pacer.first_token_s(uncached_tokens, now), ticket.first_token_due_s - now
    return left_s < first_s or left_s < first_s * pacer.first_token_margin(ticket.model.traffic) < target_s


def _is_too_risky(engine: EngineState, ticket: Ticket, uncached_tokens: int, now: float) -> bool:
    """Whether the late answers that it is expected to cause outweigh what it adds to the answers served."""
    if ticket.oversized and now > ticket.first_token_due_s:
        return False  # it has waited in vain for a moment when it would hurt nobody
    pacer, traffic, arrival_s = engine.pacer, ticket.model.traffic, ticket.arrival.time_s
    own_risk = pacer.own_risk(ticket, uncached_tokens, now)
    if own_risk > EVEN_ODDS:
        return True
    # Near its deadline the choice is no longer now or later, but now or never. Then the whole request is the
    # gain, unless its sender has plenty of others that could use the room.
    patience_s = min(ticket.start_by_s, ticket.expires_s) - arrival_s
    urgency = min(1.0, (now - arrival_s) / patience_s) ** 2 if 0 < patience_s < math.inf else 0.0
    bearable = tuning.RISK_PER_GAIN * pacer.batching_gain(traffic)
    bearable += EVEN_ODDS * urgency * (1 - traffic.scarcity * ticket.floods)
    size = min(ticket.relative_size, 1 / tuning.SMALL_PART)  # a long request harms more, and is worth more
    return own_risk / max(size, 1) + pacer.harm(ticket, uncached_tokens, now) / size > bearable
