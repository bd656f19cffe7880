"""Routes that skip the queue: counting tokens, and reading or cancelling a stored response."""

from collections.abc import Mapping
from functools import partial

import aiohttp
import msgspec

from tidegate.config.serve import ServeConfig
from tidegate.fleet.probe import read_at_most
from tidegate.fleet.worker import Worker
from tidegate.gateway.http.engine_connection import IDLE_S
from tidegate.gateway.http.messages import HttpRequest, Reply, request_id, text_header_lines
from tidegate.gateway.relay.catalog import Catalog
from tidegate.gateway.relay.keys import Caller
from tidegate.gateway.relay.offload import LARGE_BODY_BYTES, Offload
from tidegate.gateway.relay.outgoing import forwarded
from tidegate.gateway.relay.refusals import no_engine_error
from tidegate.gateway.relay.response_owners import ResponseOwners
from tidegate.wire.apis import Api
from tidegate.wire.body import edit, outline, read_fields
from tidegate.wire.errors import ApiError

MAX_ANSWER_BYTES = 256 * 2**20
MAX_ENGINES_ASKED = 64


class Direct:
    """Owns the HTTP client for these routes, which are rare enough to afford aiohttp."""

    def __init__(
        self,
        config: ServeConfig,
        workers: Mapping[str, Worker],
        catalog: Catalog,
        response_owners: ResponseOwners,
        offload: Offload,
    ) -> None:
        self.config = config
        self._workers, self._catalog = workers, catalog
        self._response_owners, self._offload = response_owners, offload
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_S)
        self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())

    async def close(self) -> None:
        await self._session.close()

    async def ask_any_engine(self, http: HttpRequest, api: Api) -> Reply:
        workers = [worker for worker in self._workers.values() if worker.engine.ready]
        if http.method == b"POST":
            is_large = len(http.body) > LARGE_BODY_BYTES
            fields, spans = (
                await self._offload.run(partial(outline, api), http.body)
                if is_large
                else (read_fields(api, http.body), None)
            )
            model = self._catalog.resolve(fields.model)
            if fields.model is None:
                http.body = b"".join(edit(http.body, {"model": msgspec.json.encode(model)}, spans))
            workers = [w for w in workers if any(card.name == model for card in w.engine.info.models)]
        return await self._first_answer(http, sorted(workers, key=lambda worker: worker.engine.sequences))

    async def ask_for_stored(self, http: HttpRequest, answer_id: str, caller: Caller) -> Reply:
        holder = self._response_owners.engine_of(answer_id, caller)
        workers = [w for w in self._workers.values() if w.engine.healthy and holder in (None, w.url)]
        return await self._first_answer(http, workers)

    async def _first_answer(self, http: HttpRequest, workers: list[Worker]) -> Reply:
        """Ask each in turn until one answers other than 404: only some may know a route or an id."""
        reply, failure = None, no_engine_error()
        for worker in workers[:MAX_ENGINES_ASKED]:
            try:
                reply = await self._ask(http, worker)
            except (aiohttp.ClientError, TimeoutError) as error:
                failure = ApiError(502, f"The engine gave no answer ({type(error).__name__}).")
                continue
            if reply.status != 404:
                break
        if reply is None:
            raise failure
        return reply

    async def _ask(self, http: HttpRequest, worker: Worker) -> Reply:
        own_id, config = request_id(http), self.config
        headers = {name.decode(): value.decode(errors="replace") for name, value in forwarded(http.headers)}
        async with self._session.request(
            http.method.decode(),
            worker.url + http.target.decode(errors="replace"),
            data=http.body or None,
            timeout=aiohttp.ClientTimeout(
                config.first_byte_timeout_secs, sock_connect=config.connect_timeout_secs
            ),
            **worker.request_options(headers | {"x-request-id": own_id}),
        ) as answer:
            body = await read_at_most(answer, MAX_ANSWER_BYTES)
        if body is None:
            raise ApiError(502, f"The engine's answer exceeds {MAX_ANSWER_BYTES} bytes.")
        lines = {"content-type": answer.content_type, "x-request-id": own_id, "x-tidegate-engine": worker.url}
        return Reply(answer.status, body, text_header_lines(lines))
