"""A session stays on its engine. Its first choice is by rendezvous hash, so that replicas agree."""

from collections import OrderedDict
from functools import cached_property

from xxhash import xxh3_64_intdigest

from tidegate.core.engine import Engine
from tidegate.core.policies.contract import Pick
from tidegate.core.policies.power_of_two import PowerOfTwo
from tidegate.core.pool import Pool
from tidegate.core.request import Request

MAX_SESSIONS = 50_000


class SessionAware(PowerOfTwo):
    @cached_property
    def bindings(self) -> OrderedDict[int, Engine]:
        return OrderedDict()

    def pick(self, pool: Pool, request: Request, now: float) -> Pick | None:
        if request.session is None:
            return super().pick(pool, request, now)
        session = xxh3_64_intdigest(request.session.encode())
        bound = self.bindings.get(session)
        if bound is not None and bound in pool.members:
            # A full engine keeps its session: this request spills, and the next one comes back.
            self.bindings.move_to_end(session)
            return self.first_admitted(pool, [bound], request, "session", now)
        ranking = sorted(pool.open, key=lambda engine: xxh3_64_intdigest(engine.name.encode(), session))
        pick = self.first_admitted(pool, ranking, request, "new_session", now)
        if pick is not None:
            self.bindings[session] = pick.engine
            if len(self.bindings) > MAX_SESSIONS:
                self.bindings.popitem(last=False)
        return pick
