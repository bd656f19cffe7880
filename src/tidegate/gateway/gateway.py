"""Holds the gateway's parts together, gives the core its events and carries out its decisions."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from functools import cached_property
from random import Random
from time import monotonic
from typing import TYPE_CHECKING

import aiohttp

from tidegate.config.core_settings import core_settings
from tidegate.config.serve import ServeConfig
from tidegate.core.dispatcher import TICK_S, Dispatcher
from tidegate.core.outcomes import Reason, Refusal
from tidegate.core.request import RUNNING
from tidegate.fleet.registry import Registry
from tidegate.gateway import routes
from tidegate.gateway.client import ClientConnection
from tidegate.gateway.intake import request_id, take_in
from tidegate.gateway.keys import Keyring
from tidegate.gateway.messages import HttpRequest, error_reply
from tidegate.gateway.offload import Offload
from tidegate.gateway.refusals import refusal_error
from tidegate.gateway.reload import Reloader, tokenizer_paths
from tidegate.gateway.status.census import CensusTaker
from tidegate.gateway.status.history import History
from tidegate.gateway.steps import LARGE_STEPS_PER_TURN, Steps
from tidegate.gateway.stored_answers import StoredAnswers
from tidegate.gateway.telemetry import Telemetry
from tidegate.gateway.upstream import IDLE_S, Upstreams
from tidegate.wire import apis
from tidegate.wire.apis import Api
from tidegate.wire.errors import ApiError

if TYPE_CHECKING:
    from tidegate.gateway.replicas import Rounds

log = logging.getLogger("tidegate")
SWEEP_S = 0.2  # one sweep over all connections is far cheaper than a timer for each
MODELS_NAMED = 8


class Gateway:
    def __init__(self, config: ServeConfig, load_config: Callable[[], ServeConfig]) -> None:
        self.reloader = Reloader(self, load_config)
        self.loop = asyncio.get_running_loop()
        self.started_at = int(time.time())
        self.dispatcher = Dispatcher(core_settings(config), Random())
        self.registry = Registry(self.dispatcher, config, self.carry_out)
        self.telemetry = Telemetry(config)
        self.history, self.census = History(self), CensusTaker(self)
        self.steps = Steps(self.loop)
        self.upstreams = Upstreams(self.loop, self.steps)
        self.turns = Steps(self.loop, LARGE_STEPS_PER_TURN)
        self.offload = Offload()
        self.stored_answers = StoredAnswers()
        self.clients: set[ClientConnection] = set()
        self.intake_bytes = 0  # of bodies that are being received or measured
        self.turn_bytes = 0  # of those that this turn of the loop is about to measure
        self.stopping = False
        self.rounds: Rounds | None = None  # with a shared store
        self._tick: asyncio.TimerHandle | None = None
        self._adopt(config, Keyring(config))
        self._sweep()

    def configure(self, config: ServeConfig) -> None:
        """Everything that can fail comes first, so that a bad configuration changes nothing."""
        settings, keyring = core_settings(config), Keyring(config)
        self.registry.configure(config)
        self._adopt(config, keyring)
        self.telemetry.configure(config)
        if self.rounds is not None:
            self.rounds.configure(config)
        self.dispatcher.configure(settings, monotonic())
        self.carry_out()

    async def close(self) -> None:
        await self.registry.close()
        await self.http_session.close()
        self.offload.close()
        self.telemetry.close()

    # Requests and decisions.

    def handle(self, client: ClientConnection, http: HttpRequest) -> None:
        api = apis.QUEUED.get(http.path)
        try:
            if api is not None and http.method == b"POST":
                take_in(self, client, http, api)
            else:
                routes.serve(self, client, http)
        except Exception as error:
            self.fail(client, http, api or apis.DIRECT.get((http.method, http.path), apis.CHAT), error)

    def carry_out(self) -> None:
        dispatcher = self.dispatcher
        while dispatcher.decisions:
            request = dispatcher.decisions.popleft()
            if request.owner is None:
                continue
            if request.stage is RUNNING:
                request.owner.start()
            elif request.refusal is not None:
                request.owner.refuse()
        if self._tick is None and dispatcher.queue.routes:
            self._tick = self.loop.call_later(TICK_S, self._on_tick)

    def fail(self, client: ClientConnection, http: HttpRequest, api: Api, error: BaseException) -> None:
        if not isinstance(error, ApiError):
            log.error("A request failed inside the gateway.", exc_info=error)
            error = ApiError(500, "The gateway failed on this request; its log has the details.")
        elif error.status == 400 and http.headers.get(b"content-encoding", b"identity") != b"identity":
            error = ApiError(415, "A compressed request body is not supported.")  # the cause of the 400
        if client.responder is not None:
            client.responder.on_error(error)
        else:
            self.reject(client, http, api, error)

    def reject(self, client: ClientConnection, http: HttpRequest, api: Api, error: ApiError) -> None:
        """Answer a request that never reached the core."""
        own_id = request_id(http)
        client.reply(error_reply(error, api, b"x-request-id: %b\r\n" % own_id.encode()))
        if http.path not in routes.PUBLIC:
            self.telemetry.on_rejected(own_id, http, error)

    # What handlers ask.

    def model_name(self, asked: str | None) -> str:
        models = self.dispatcher.fleet.models
        if asked in models:
            return asked
        bases = [name for name, model in models.items() if model.base is model]
        if not asked and len(bases) == 1:
            return bases[0]
        if f"{asked}:latest" in models:  # Ollama lists the tag that its clients leave out
            return f"{asked}:latest"
        if not models:
            raise self.no_engine()
        served = ", ".join(list(models)[:MODELS_NAMED])
        if not asked:
            raise ApiError(400, f"`model` is required, since several are served: {served}.", "model")
        unheard = "" if self.registry.all_known else " Some engines have not been reached yet."
        raise ApiError(404, f"The model `{asked[:200]}` does not exist. Served: {served}.{unheard}", "model")

    def tokenizer_for(self, model: str) -> str | None:
        own = self.config.models.get(model)
        return (own.tokenizer_path if own else None) or self.config.tokenizer_path

    def is_ready(self) -> bool:
        if self.rounds is not None and not self.rounds.warm:
            return False
        fleet = self.dispatcher.fleet
        return any(fleet.widest_route(model).has_engine() for model in fleet.models)

    def no_engine(self) -> ApiError:
        return refusal_error(Refusal(Reason.NO_ENGINE, 1.0), 503)

    def intake_is_full(self) -> bool:
        return self.intake_bytes > max(self.config.max_waiting_bytes, 2 * self.config.max_body_bytes)

    def intake_refusal(self) -> ApiError:
        return refusal_error(
            Refusal(Reason.QUEUE_FULL, 1.0, ("max_waiting_bytes",)), self.config.refusal_status
        )

    @cached_property
    def http_session(self) -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_S)
        return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())

    # Inside.

    def _adopt(self, config: ServeConfig, keyring: Keyring) -> None:
        self.config, self.keyring = config, keyring
        self.has_tokenizers = bool(tokenizer_paths(config))

    def _on_tick(self) -> None:
        self._tick = None
        self.dispatcher.tick(monotonic())
        self.carry_out()

    def _sweep(self) -> None:
        self.loop.call_later(SWEEP_S, self._sweep)
        now = monotonic()
        for connections in (self.clients, self.upstreams.connections):
            for connection in [each for each in connections if each.deadline_s < now]:
                if connection.deadline_s < now:  # an earlier one's end may have put it to new use
                    connection.on_deadline()
        self.telemetry.flush(now)
