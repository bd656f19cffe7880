"""Recognises agents' turns, and follows each from its start to its answer."""

from collections import deque
from collections.abc import Mapping

from tidegate.core.engines.prefix_index import PrefixIndex
from tidegate.core.engines.state import EngineState, Flight
from tidegate.core.sessions.comebacks import Comebacks, fingerprint
from tidegate.core.sessions.histories import Histories
from tidegate.core.sessions.news import News, Refused, TurnAnswered, TurnStarted
from tidegate.core.sessions.tuning import LONGEST_WAIT_S, WAIT_REFILLS
from tidegate.core.types.outcomes import Usage
from tidegate.core.types.ticket import Ticket
from tidegate.core.types.turn import Turn

HERE = ""  # in place of a replica's name


class Sessions:
    """Owns the histories, the comebacks, and the news of both that other replicas have yet to be told."""

    def __init__(self, prefixes: PrefixIndex, engines: Mapping[str, EngineState]) -> None:
        self.histories = Histories(prefixes)
        self.comebacks = Comebacks()
        self.untold: deque[News] = deque(maxlen=0)  # a replica puts a longer one here
        self._prefixes, self._engines = prefixes, engines

    def recognise(self, ticket: Ticket, now: float) -> None:
        """Note on a measured request whether it has been here before, and whether it is an agent's turn."""
        arrival, histories = ticket.arrival, self.histories
        if self.comebacks.expected:
            self.comebacks.restore(ticket, now)
        history = histories.continued_by(ticket.size.blocks, arrival.tenant) if histories.by_mark else None
        has_turns = arrival.session is not None and arrival.session in histories.agent_ids
        if (history is None and not has_turns and not arrival.from_agent) or not arrival.generates:
            return
        turn = ticket.turn = _turn_of(ticket)
        if history is not None:
            ticket.history_tokens, ticket.last_engine = history.tokens, history.engine.name
        elif has_turns:  # a fork, or a history that was edited
            ticket.history_tokens = ticket.prompt_tokens
        ticket.is_cold = self._prefixes.residence(ticket) is None
        engine = history.engine if history else self._prefixes.holder(ticket)
        refill_s = histories.refill_s(engine) if engine else None
        wait_s = min(LONGEST_WAIT_S, WAIT_REFILLS * refill_s) if refill_s else LONGEST_WAIT_S
        ticket.overdue_s = ticket.first_asked_s + wait_s
        if history is not None:
            histories.on_return(history, turn, not ticket.is_cold, now)

    def on_start(self, flight: Flight, now: float) -> None:
        """`flight` reads the prompt of a turn."""
        ticket = flight.ticket
        self._tell(
            TurnStarted(ticket.serial, _turn_of(ticket), flight.engine.name, flight.uncached_tokens), now
        )

    def on_end(self, flight: Flight, answered: bool, usage: Usage | None, now: float) -> None:
        """Of a turn, or of any request that has called a tool, and so turns out to be an agent's."""
        ticket, share = flight.ticket, None
        if not answered:
            return self.histories.on_abort((HERE, ticket.serial))
        if usage is not None and usage.cached_tokens is not None and usage.prompt_tokens:
            share = usage.cached_tokens / usage.prompt_tokens
        self._tell(
            TurnAnswered(ticket.serial, _turn_of(ticket), flight.engine.name, ticket.calls_tool, share), now
        )

    def on_refusal(self, ticket: Ticket, hint_s: float, now: float) -> None:
        if (key := fingerprint(ticket)) is not None:
            tell = self._tell if ticket.turn else self.comebacks.on_refused  # a flood is not worth telling
            tell(Refused(key, now - ticket.first_asked_s, hint_s), now)

    def on_news(self, replica: str, news: News, now: float) -> None:
        if isinstance(news, Refused):
            self.comebacks.on_refused(news, now)
        elif (engine := self._engines.get(news.engine)) is not None:
            key = replica, news.serial
            if isinstance(news, TurnStarted):
                self.histories.on_start(key, news.turn, engine, news.read_tokens, now)
            else:
                self.histories.on_answer(key, news.turn, engine, news.calls_tool, news.cached_share, now)

    def _tell(self, news: News, now: float) -> None:
        self.on_news(HERE, news, now)
        self.untold.append(news)


def _turn_of(ticket: Ticket) -> Turn:
    arrival, blocks = ticket.arrival, ticket.size.blocks
    return ticket.turn or Turn(
        arrival.model, arrival.tenant, ticket.level, arrival.session, blocks, ticket.block_tokens
    )
