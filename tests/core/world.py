"""A dispatcher with engines that do only what a test tells them to."""

from itertools import count
from random import Random

from tidegate import AdmissionLimits
from tidegate.core.audit import check_books
from tidegate.core.dispatcher import Dispatcher
from tidegate.core.engine import Engine
from tidegate.core.outcomes import Outcome
from tidegate.core.reports import EngineInfo, LoadReport, ModelCard
from tidegate.core.request import RUNNING, Request
from tidegate.core.settings import Settings, Tenant, TrafficClass

BLOCK_TOKENS = 256


def slots(count, waiting=1024, timeout_s=60.0, **settings):
    """Settings under which each engine runs so many requests, and nothing else holds one back."""
    return {
        "pacing": False,
        "limits": AdmissionLimits(max_inflight_requests=count),
        "interactive": TrafficClass(max_sequences=waiting, timeout_s=timeout_s),
    } | settings


class World:
    def __init__(self, engines=1, seed=0, **settings):
        self.now = 0.0
        self.dispatcher = Dispatcher(Settings(**settings), Random(seed))
        self.started, self.refused = [], []
        self._ids = count()
        self.engines = []
        for _ in range(engines):
            self.add_engine()

    def add_engine(self, *cards, role="plain", **info):
        engine = Engine(f"e{len(self.engines)}", role)
        self.engines.append(engine)
        self.dispatcher.add_engine(engine)
        self.dispatcher.on_info(engine, EngineInfo(cards or (ModelCard("m"),), **info), self.now)
        self.dispatcher.on_health(engine, True, self.now)
        self.dispatcher.on_report(engine, None, self.now, self.now)
        self.collect()
        return engine

    def send(self, tenant="t", tokens=100, model="m", prefix=None, **fields):
        tenant = Tenant(name=tenant) if isinstance(tenant, str) else tenant
        request = Request(f"{next(self._ids):08}", self.now, model, tenant, **fields)
        if self.dispatcher.screen(request, self.now):
            request.prompt_tokens = tokens
            if prefix is not None:
                request.blocks = [hash((prefix, index)) for index in range(tokens // BLOCK_TOKENS)]
                request.block_tokens = BLOCK_TOKENS
            self.dispatcher.submit(request, self.now)
        self.collect()
        return request

    def emit(self, request, tokens=1):
        self.dispatcher.on_tokens(request, tokens, self.now)
        self.collect()

    def finish(self, request, outcome=Outcome.COMPLETED, **details):
        self.dispatcher.finish(request, outcome, self.now, **details)
        self.collect()

    def report(self, engine, **load):
        self.now += 1e-6
        self.dispatcher.on_report(engine, LoadReport(**load), self.now, self.now)
        self.collect()

    def advance(self, seconds):
        self.now += seconds
        self.dispatcher.tick(self.now)
        self.collect()

    def running(self):
        return [flight.request for engine in self.engines for flight in engine.flights]

    def serve_all(self):
        """Finish whatever runs until nothing does, and return everything in the order that it started."""
        while running := self.running():
            self.finish(running[0])
        return self.started

    def collect(self):
        while self.dispatcher.decisions:
            request = self.dispatcher.decisions.popleft()
            (self.started if request.stage is RUNNING else self.refused).append(request)
        check_books(self.dispatcher)


def engine_of(request):
    return request.flight.engine if request.flight else None


def reason_of(request):
    return request.refusal.reason if request.refusal else None
