"""Hand an engine a request only when it can start it soon, without making running streams late.

An engine with nothing of ours always takes a request, so no estimate can leave it idle.
docs/pacing.md explains the method.
"""

from enum import StrEnum

from tidegate.core.engines.load import Snapshot
from tidegate.core.engines.state import EngineState
from tidegate.core.types.ticket import Ticket

KV_FULL = 0.93  # above it nothing starts, so that a long prompt finds room about as soon as a short one
KV_CEILING = 0.98  # with the new prompt; running answers grow into the rest
UNPROVEN_SEQUENCES = 32  # slow start: this many with no evidence, then twice the number seen decoding
BLIND_SLOWDOWN = 6  # with neither a target nor a view inside, answers may get this much slower
AMPLE_GAP_S = 0.02  # quicker than anyone reads
BATCH_CEILING = 0.85  # batch work leaves this share free of every limit, for the next chat
OUTSIZE_PATIENCE_S = 3.0  # after this, running streams must bear its stall


class Hold(StrEnum):
    """Why an engine gets no request now, other than a cap."""

    PREFILL = "prefill"  # it has enough prompts to get through
    ENGINE_QUEUE = "engine_queue"  # its own queue is not empty
    SLOTS = "slots"
    KV = "kv"
    STREAMS = "streams"  # one more would slow its answers too much
    TOO_LATE = "too_late"  # this request would miss its target there
    RESERVED = "reserved"  # it is making room for an earlier request
    BUSY = "busy"  # it has just refused a request
    BREAKER = "breaker"


def lacks_slots(engine: EngineState, ticket: Ticket, share: float = 1.0) -> bool:
    slots = engine.info.max_sequences
    return slots is not None and engine.sequences + ticket.sequences > slots * share


def hold(
    engine: EngineState,
    snapshot: Snapshot | None,
    ticket: Ticket,
    uncached_tokens: int,
    share: float,
    now: float,
) -> Hold | None:
    """What keeps a busy engine from taking this request, which may use `share` of its limits."""
    prefill = engine.prefill
    pending_s = prefill.pending_work_tokens * prefill.token_s
    if pending_s >= prefill.horizon_s:
        return Hold.PREFILL
    if snapshot is not None and _is_queueing(engine, snapshot):
        return Hold.ENGINE_QUEUE
    first_token_s = pending_s + prefill.seconds_for(uncached_tokens)
    time_left_s = ticket.first_token_due_s - now
    if first_token_s > time_left_s and not ticket.oversized:
        return Hold.TOO_LATE if first_token_s - pending_s > time_left_s else Hold.PREFILL
    if lacks_slots(engine, ticket, share):
        return Hold.SLOTS
    if snapshot is not None and _lacks_kv(engine, snapshot, ticket, share):
        return Hold.KV
    gap_s = engine.decode.target_gap_s(ticket.arrival.tpot_target_s, now)
    if engine.sequences + ticket.sequences > sequence_limit(engine, snapshot, gap_s) * share:
        return Hold.STREAMS
    insists = ticket.oversized and now - ticket.arrival.time_s > OUTSIZE_PATIENCE_S
    if gap_s is not None and not insists and not engine.decode.can_stall(first_token_s, now):
        return Hold.STREAMS
    return None


def sequence_limit(engine: EngineState, snapshot: Snapshot | None, gap_s: float | None) -> float:
    decode = engine.decode
    seen_running = max(len(decode.streams), (snapshot and snapshot.report.running) or 0)
    trusted = max(UNPROVEN_SEQUENCES, 2 * seen_running)
    if not decode.tokens_per_s:
        return trusted
    if seen_running:
        return min(trusted, decode.sequences_on_pace(gap_s)) if gap_s else trusted
    if gap_s is None:
        return decode.sequences_on_pace(max(decode.best_gap_s * BLIND_SLOWDOWN, AMPLE_GAP_S))
    return min(decode.sequences_on_pace(gap_s), decode.window.sequences)


def _is_queueing(engine: EngineState, snapshot: Snapshot) -> bool:
    queued = snapshot.standing_queue
    return queued > 0 and queued + snapshot.added_sequences >= max(2, engine.sequences / 16)


def _lacks_kv(engine: EngineState, snapshot: Snapshot, ticket: Ticket, share: float) -> bool:
    used_tokens, capacity_tokens = snapshot.kv_tokens(), engine.info.kv_capacity_tokens
    if used_tokens is None or capacity_tokens is None:
        return False
    allowed_tokens = capacity_tokens * share
    return (
        used_tokens > allowed_tokens * KV_FULL
        or used_tokens + ticket.prompt_tokens > allowed_tokens * KV_CEILING
    )
