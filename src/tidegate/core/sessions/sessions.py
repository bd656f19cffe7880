"""Recognises agents' turns, and follows each from its start to its answer."""

from collections import deque
from collections.abc import Mapping

from tidegate.core.engines.prefix_index import PrefixIndex
from tidegate.core.engines.state import EngineState, Flight
from tidegate.core.sessions.comebacks import Comebacks, fingerprint
from tidegate.core.sessions.histories import Histories
from tidegate.core.sessions.news import News, Refused, TurnAnswered, TurnStarted
from tidegate.core.sessions.tuning import LIGHT_SHARE, LONGEST_WAIT_S, WAIT_REFILLS
from tidegate.core.types.outcomes import Usage
from tidegate.core.types.ticket import Ticket
from tidegate.core.types.turn import Turn, Warmth

HERE = ""  # in place of a replica's name


class Sessions:
    """Owns the histories, the comebacks, and the news of both that other replicas have yet to be told."""

    def __init__(self, prefixes: PrefixIndex, engines: Mapping[str, EngineState]) -> None:
        self.histories = Histories(prefixes)
        self.comebacks = Comebacks()
        self.untold: deque[News] = deque(maxlen=0)  # a replica puts a longer one here
        self._prefixes, self._engines = prefixes, engines

    def recognise(self, ticket: Ticket, now: float) -> bool:
        """Whether a measured request is an agent's turn. If it was refused before, it regains its age."""
        arrival, histories = ticket.arrival, self.histories
        if self.comebacks.expected:
            self.comebacks.restore(ticket, now)
        is_named = arrival.from_agent or (
            arrival.session is not None and arrival.session in histories.agent_ids
        )
        if not (is_named or (histories.by_mark and ticket.size.blocks)) or not arrival.generates:
            return False
        turn = _turn_of(ticket)
        if (history := histories.match(turn)) is not None:
            ticket.history_tokens, ticket.last_engine = history.tokens, history.engine.name
            histories.on_return(history, turn, self._prefixes.residence(ticket) is not None, now)
        elif not is_named:
            return False
        ticket.turn = turn
        return True

    def set_terms(self, ticket: Ticket, any_engine: EngineState | None) -> None:
        """Note on a turn how warm it is, and when it is overdue. `any_engine` is one of its model's."""
        prefixes, wait_s = self._prefixes, LONGEST_WAIT_S
        ticket.warmth, ticket.may_be_late = Warmth.LIGHT, True
        if (engine := prefixes.holder(ticket) or any_engine) is not None:
            wait_s = min(wait_s, WAIT_REFILLS * self.histories.refill_s(engine) or wait_s)
            read_tokens = ticket.prompt_tokens - prefixes.cached_tokens(engine, ticket)
            if prefixes.residence(ticket) is not None:
                ticket.warmth = Warmth.RESIDENT
            elif read_tokens > prefixes.mirror(engine).capacity.tokens * LIGHT_SHARE:
                ticket.warmth = Warmth.COLD
        ticket.overdue_s = ticket.first_asked_s + wait_s

    def on_start(self, flight: Flight, now: float) -> None:
        """`flight` reads the prompt of a turn."""
        ticket, engine = flight.ticket, flight.engine.name
        self._tell(TurnStarted(ticket.serial, _turn_of(ticket), engine, flight.uncached_tokens), now)

    def on_end(self, flight: Flight, answered: bool, usage: Usage | None, now: float) -> None:
        """Of a turn, or of any request that has called a tool, and so turns out to be an agent's."""
        ticket, engine, cached_share = flight.ticket, flight.engine.name, None
        if usage is not None and usage.cached_tokens is not None and usage.prompt_tokens:
            cached_share = usage.cached_tokens / usage.prompt_tokens
        if answered:
            self._tell(
                TurnAnswered(ticket.serial, _turn_of(ticket), engine, ticket.calls_tool, cached_share), now
            )
        self.histories.on_abort((HERE, ticket.serial))  # also if its engine has been removed

    def on_refusal(self, ticket: Ticket, hint_s: float, now: float) -> None:
        if (key := fingerprint(ticket)) is not None:
            tell = self._tell if ticket.turn else self.comebacks.on_refused  # a flood is not worth telling
            tell(Refused(key, now - ticket.first_asked_s, hint_s), now)

    def on_news(self, replica: str, news: News, now: float) -> None:
        if isinstance(news, Refused):
            self.comebacks.on_refused(news, now)
        elif (engine := self._engines.get(news.engine)) is None:
            return
        elif isinstance(news, TurnStarted):
            self.histories.on_start((replica, news.serial), news, engine, now)
        else:
            self.histories.on_answer((replica, news.serial), news, engine, now)

    def _tell(self, news: News, now: float) -> None:
        self.on_news(HERE, news, now)
        self.untold.append(news)


def _turn_of(ticket: Ticket) -> Turn:
    arrival, size = ticket.arrival, ticket.size
    return ticket.turn or Turn(
        arrival.model,
        arrival.tenant,
        ticket.level,
        arrival.session,
        size.length,
        size.blocks,
        ticket.block_tokens,
    )
