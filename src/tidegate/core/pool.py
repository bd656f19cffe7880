"""The ready engines of one group that serve one model, and which of them may have room.

An engine that turns a request down is closed until something happens to it, so that a full fleet
costs a decision nothing, however large it is.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from random import Random
from typing import TYPE_CHECKING

from tidegate.core.engine import Engine
from tidegate.core.reports import Role
from tidegate.core.settings import Group

if TYPE_CHECKING:
    from tidegate.core.policies.contract import Policy


@dataclass(eq=False)
class Pool:
    model: str
    group: Group
    role: Role
    context_tokens: int  # the least that a member must have
    policy: Policy
    members: dict[Engine, None] = field(default_factory=dict)
    open: list[Engine] = field(default_factory=list)
    closed: dict[Engine, str] = field(default_factory=dict)  # with the cap or hold that closed it
    last_cause: str = ""
    _positions: dict[Engine, int] = field(default_factory=dict)

    def accepts(self, engine: Engine) -> bool:
        ids, services = self.group.worker_ids, self.group.worker_services
        return (
            engine.ready
            and engine.role == self.role
            and (not (ids or services) or engine.name in ids or engine.service in services)
            and any(
                card.name == self.model
                and (card.context_tokens or self.context_tokens) >= self.context_tokens
                for card in engine.info.models
            )
        )

    def add(self, engine: Engine) -> None:
        self.members[engine] = None
        engine.pools.append(self)
        self._open(engine)

    def remove(self, engine: Engine) -> None:
        self.close(engine, "")
        del self.closed[engine], self.members[engine]
        engine.pools.remove(self)

    def close(self, engine: Engine, cause: str) -> None:
        self.closed[engine] = self.last_cause = cause
        position = self._positions.pop(engine, None)
        if position is not None and (last := self.open.pop()) is not engine:
            self.open[position] = last
            self._positions[last] = position

    def reopen(self, engine: Engine) -> None:
        if self.closed.pop(engine, None) is not None:
            self._open(engine)

    def sample(self, count: int, rng: Random) -> list[Engine]:
        """Up to `count` open engines, from a random place on."""
        start = int(rng.random() * len(self.open))
        chosen = self.open[start : start + count]
        return chosen + self.open[: min(start, count - len(chosen))]

    def _open(self, engine: Engine) -> None:
        self._positions[engine] = len(self.open)
        self.open.append(engine)
