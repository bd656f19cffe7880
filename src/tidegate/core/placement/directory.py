"""The engines and models that are known, arranged into pools and routes."""

from bisect import bisect_left
from collections.abc import Sequence

from tidegate.core.engines.state import EngineState
from tidegate.core.pacing.pacer import Pacer
from tidegate.core.placement.buckets import context_tokens, fitting_buckets
from tidegate.core.placement.pool import Pool
from tidegate.core.placement.route import BucketPools, Line, Route
from tidegate.core.settings import Bucket, Group, Settings
from tidegate.core.types.model import Model
from tidegate.core.types.reports import ModelCard, Role
from tidegate.core.types.ticket import Ticket


class Directory:
    """Owns the tables of engines, models, pools and routes. Pools and routes are made on first use."""

    def __init__(self, settings: Settings) -> None:
        self.engines: dict[str, EngineState] = {}
        self.models: dict[str, Model] = {}  # a model stays listed when it loses its engines
        self._siblings: dict[tuple[frozenset[str], Role], dict[Pacer, None]] = {}
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._settings, self._has_one_bucket = settings, len(settings.buckets) == 1
        self._pools: dict[tuple[str, str, Role, int], Pool] = {}
        self._pools_by_engine: dict[EngineState, list[Pool]] = {}
        self._routes: dict[tuple[str, tuple[str, ...], int, str | None, Line], Route] = {}
        self._widest: dict[str, Route] = {}

    def pools_of(self, engine: EngineState) -> Sequence[Pool]:
        return self._pools_by_engine.get(engine, ())

    def route(self, ticket: Ticket) -> Route | None:
        """`None` if no bucket fits."""
        model, pinned_engine = ticket.model, ticket.arrival.pinned_engine
        tiers, name = model.context_tiers, ticket.arrival.model
        is_ordinary = pinned_engine is None and ticket.turn is None and not ticket.size.exact
        if is_ordinary and self._has_one_bucket and len(tiers) <= 1:
            return self._widest.get(name) or self.widest_route(name)
        fitting = fitting_buckets(ticket, self._settings)
        if not fitting:
            return None
        # A prompt that seems too long for every engine goes to the largest, which decides.
        tier = bisect_left(tiers, context_tokens(ticket), hi=len(tiers) - 1) if len(tiers) > 1 else 0
        line = Line.COLD_TURNS if ticket.is_cold else Line.WARM_TURNS if ticket.turn else Line.REQUESTS
        return self._route(model, fitting, tiers[tier] if tier else 0, pinned_engine, line)

    def widest_route(self, model: str) -> Route:
        """Every engine that a request for the model could get, whatever its length."""
        route = self._widest.get(model)
        if route is None:
            route = self._widest[model] = self._route(self.models[model], self._settings.buckets)
        return route

    def learn_models(self, engine: EngineState) -> None:
        for card in engine.info.models:
            base = card.parent and self.models.setdefault(card.parent, Model(ModelCard(card.parent)))
            self.models.setdefault(card.name, Model(card, base or None)).card = card
        self._find_siblings(engine)
        contexts: dict[str, set[int]] = {}
        # A pair is chosen by its decode engine's length: a tier of prefill engines alone could never serve.
        for other in (each for each in self.engines.values() if each.role != "prefill"):
            for card in other.info.models:
                contexts.setdefault(card.name, set()).add(card.context_tokens or 0)
        for name, lengths in contexts.items():
            self.models[name].context_tiers = tuple(sorted(lengths - {0}))

    def sort_into_pools(self, engine: EngineState) -> None:
        for pool in self._pools.values():
            belongs = pool.accepts(engine)
            if belongs and engine not in pool.members:
                self._join(pool, engine)
            elif not belongs and engine in pool.members:
                pool.remove(engine)
                self._pools_by_engine[engine].remove(pool)

    def remove(self, engine: EngineState) -> None:
        engine.healthy = False
        self.sort_into_pools(engine)
        self._pools_by_engine.pop(engine, None)
        del self.engines[engine.name]
        self.learn_models(engine)
        self._routes = {key: each for key, each in self._routes.items() if each.pinned_engine != engine.name}

    def reopen(self, engine: EngineState) -> None:
        """Its load has changed, so the best waiter gets to ask it again."""
        if engine.reserved_for is not None and engine.reserved_for.reserved_engine != engine.name:
            engine.reserved_for = None
        for pool in self._pools_by_engine.get(engine, ()):
            if pool.closed:
                pool.reopen(engine)

    def reopen_all(self) -> None:
        for pool in self._pools.values():
            for engine in list(pool.closed):
                self.reopen(engine)

    def _route(
        self,
        model: Model,
        buckets: Sequence[Bucket],
        context: int = 0,
        pinned_engine: str | None = None,
        line: Line = Line.REQUESTS,
    ) -> Route:
        key = (model.card.name, tuple([bucket.id for bucket in buckets]), context, pinned_engine, line)
        route = self._routes.get(key)
        if route is None:
            pools = [self._bucket_pools(model.card.name, bucket, context) for bucket in buckets]
            route = self._routes[key] = Route(model, pools, pinned_engine, line)
        return route

    def _bucket_pools(self, model: str, bucket: Bucket, context: int) -> BucketPools:
        if bucket.prefill is not None and bucket.decode is not None:
            decode = self._pool(model, bucket.id, bucket.decode, "decode", context)
            return BucketPools(decode, self._pool(model, bucket.id, bucket.prefill, "prefill", 0))
        return BucketPools(self._pool(model, bucket.id, bucket.plain or Group(), "plain", context), None)

    def _pool(self, model: str, bucket_id: str, group: Group, role: Role, context: int) -> Pool:
        pool = self._pools.get((model, bucket_id, role, context))
        if pool is None:
            pool = Pool(model, group, role, context, self._settings)
            self._pools[model, bucket_id, role, context] = pool
            for engine in filter(pool.accepts, self.engines.values()):
                self._join(pool, engine)
        return pool

    def _find_siblings(self, engine: EngineState) -> None:
        """Engines of the same models and role share one set of their pacers."""
        engine.pacer.siblings.pop(engine.pacer, None)
        if engine.name in self.engines:
            kind = (engine.info.base_models, engine.role)
            engine.pacer.siblings = self._siblings.setdefault(kind, {})
            engine.pacer.siblings[engine.pacer] = None
        self._siblings = {kind: pacers for kind, pacers in self._siblings.items() if pacers}

    def _join(self, pool: Pool, engine: EngineState) -> None:
        pool.add(engine)
        self._pools_by_engine.setdefault(engine, []).append(pool)
