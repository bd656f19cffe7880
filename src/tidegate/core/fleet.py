"""The engines and models that are known, arranged into pools and routes."""

from bisect import bisect_left
from collections.abc import Sequence
from random import Random

from tidegate.core.buckets import context_tokens, fitting_buckets
from tidegate.core.engine import Engine
from tidegate.core.gate import Gate
from tidegate.core.models import Model
from tidegate.core.policies import POLICIES
from tidegate.core.pool import Pool
from tidegate.core.prefixes import PrefixIndex
from tidegate.core.reports import ModelCard, Role
from tidegate.core.request import Request
from tidegate.core.routes import Route, Stages
from tidegate.core.settings import Bucket, Group, Settings


class Fleet:
    def __init__(self, settings: Settings, rng: Random) -> None:
        self.engines: dict[str, Engine] = {}
        self.models: dict[str, Model] = {}  # a model stays listed when it loses its engines
        self.prefixes = PrefixIndex()
        self._rng = rng
        self._settings = settings
        self._pools: dict[tuple[str, str, Role, int], Pool] = {}
        self._routes: dict[tuple[str, tuple[str, ...], int, str | None], Route] = {}
        self._widest: dict[str, Route] = {}

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self._pools.clear()
        self._routes.clear()
        self._widest.clear()
        for engine in self.engines.values():
            engine.pools.clear()

    def route(self, request: Request) -> Route | None:
        """`None` if no bucket fits."""
        model, buckets = self.models[request.model], self._settings.buckets
        tiers = model.context_tiers
        if len(buckets) == 1 and len(tiers) <= 1 and not request.exact and request.pinned_engine is None:
            return self.widest_route(request.model)
        fitting = fitting_buckets(request, self._settings)
        if not fitting:
            return None
        # A prompt that seems too long for every engine goes to the largest, which decides.
        tier = bisect_left(tiers, context_tokens(request), hi=len(tiers) - 1) if len(tiers) > 1 else 0
        least_context = tiers[tier] if tier else 0
        return self._route(model, fitting, least_context, request.pinned_engine)

    def widest_route(self, model: str) -> Route:
        """Every engine that a request for the model could get, whatever its length."""
        route = self._widest.get(model)
        if route is None:
            route = self._widest[model] = self._route(self.models[model], self._settings.buckets, 0, None)
        return route

    def learn_models(self, engine: Engine) -> None:
        for card in engine.info.models:
            base = card.parent and self.models.setdefault(card.parent, Model(ModelCard(card.parent)))
            self.models.setdefault(card.name, Model(card, base or None)).card = card
        contexts: dict[str, set[int]] = {}
        # A pair is chosen by its decode engine's length: a tier of prefill engines alone could never serve.
        for other in (each for each in self.engines.values() if each.role != "prefill"):
            for card in other.info.models:
                contexts.setdefault(card.name, set()).add(card.context_tokens or 0)
        for name, lengths in contexts.items():
            self.models[name].context_tiers = tuple(sorted(lengths - {0}))

    def sort_into_pools(self, engine: Engine) -> None:
        for pool in self._pools.values():
            belongs = pool.accepts(engine)
            if belongs and engine not in pool.members:
                pool.add(engine)
            elif not belongs and engine in pool.members:
                pool.remove(engine)
        if not engine.healthy:
            self.prefixes.trim(engine, 0)

    def remove(self, engine: Engine) -> None:
        engine.healthy = False
        self.sort_into_pools(engine)
        del self.engines[engine.name]
        self.learn_models(engine)
        self._routes = {
            key: route for key, route in self._routes.items() if route.pinned_engine != engine.name
        }

    def reopen(self, engine: Engine) -> None:
        """Something has changed there, so the best waiter gets to ask again."""
        if engine.claim is not None and engine.claim.claimed is not engine:
            engine.claim = None
        for pool in engine.pools:
            pool.reopen(engine)

    def reopen_all(self) -> None:
        for pool in self._pools.values():
            for engine in list(pool.closed):
                self.reopen(engine)

    def _route(
        self, model: Model, buckets: Sequence[Bucket], context: int, pinned_engine: str | None
    ) -> Route:
        key = (model.card.name, tuple([bucket.id for bucket in buckets]), context, pinned_engine)
        route = self._routes.get(key)
        if route is None:
            stages = [self._stages(model.card.name, bucket, context) for bucket in buckets]
            route = self._routes[key] = Route(model, stages, pinned_engine)
        return route

    def _stages(self, model: str, bucket: Bucket, context: int) -> Stages:
        if bucket.prefill is not None and bucket.decode is not None:
            decode = self._pool(model, bucket.id, bucket.decode, "decode", context)
            return Stages(decode, self._pool(model, bucket.id, bucket.prefill, "prefill", 0))
        return Stages(self._pool(model, bucket.id, bucket.plain or Group(), "plain", context), None)

    def _pool(self, model: str, bucket_id: str, group: Group, role: Role, context: int) -> Pool:
        pool = self._pools.get((model, bucket_id, role, context))
        if pool is None:
            gate = Gate(group, self._settings)
            policy = POLICIES[group.policy or self._settings.policy](gate, self.prefixes, self._rng)
            pool = self._pools[model, bucket_id, role, context] = Pool(model, group, role, context, policy)
            for engine in filter(pool.accepts, self.engines.values()):
                pool.add(engine)
        return pool
