"""A request as a test sees it: what was sent, and what the core has decided since."""

from tidegate.core.types.request import Arrival, Size

BLOCK_TOKENS = 256


class Sent:
    def __init__(self, core, request_id, now, model, tenant, **fields):
        self._core = core
        self.ticket = core.open_ticket(Arrival(request_id, now, model, tenant, **fields))
        self.has_waited = False

    def __getattr__(self, name):
        return getattr(self.ticket if hasattr(self.ticket, name) else self.ticket.arrival, name)

    def arrive(self, tokens, blocks, block_tokens, exact, now):
        """The core's decisions on screening and submitting it."""
        size = Size(counted_tokens=tokens, exact=exact, blocks=blocks, block_share=block_tokens / tokens)
        return self._core.screen(self.ticket, now) or self._core.submit(self.ticket, size, now)

    flight = property(lambda self: getattr(self._core.running.get(self.ticket), "flight", None))
    prefill_flight = property(lambda self: self._core.running[self.ticket].prefill_flight)
    output_tokens = property(lambda self: (self.ticket.receipt or self.flight).output_tokens)
    first_token_s = property(lambda self: self.flight.first_token_s)
    outcome = property(lambda self: getattr(self.ticket.receipt, "outcome", None))
    refusal = property(lambda self: getattr(self.ticket.receipt, "refusal", None))
    why = property(lambda self: self.ticket.placement_reason)
