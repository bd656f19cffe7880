"""Routes that skip the queue: counting tokens, and reading or cancelling a stored response."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import aiohttp
import msgspec

from tidegate.fleet.worker import Worker
from tidegate.gateway.intake import request_id
from tidegate.gateway.keys import Caller
from tidegate.gateway.messages import HttpRequest, Reply, text_header_lines
from tidegate.gateway.offload import LARGE_BODY_BYTES
from tidegate.gateway.outgoing import is_forwarded
from tidegate.wire.apis import Api
from tidegate.wire.body import edit, outline, read_fields
from tidegate.wire.errors import ApiError

if TYPE_CHECKING:
    from tidegate.gateway.gateway import Gateway

MAX_ANSWER_BYTES = 256 * 2**20
MAX_ENGINES_ASKED = 64


async def ask_any_engine(gateway: Gateway, http: HttpRequest, api: Api) -> Reply:
    workers = [worker for worker in gateway.registry.workers.values() if worker.engine.ready]
    if http.method == b"POST":
        is_large = len(http.body) > LARGE_BODY_BYTES
        fields, spans = (
            await gateway.offload.run(partial(outline, api), http.body)
            if is_large
            else (read_fields(api, http.body), None)
        )
        model = gateway.model_name(fields.model)
        if fields.model is None:
            http.body = b"".join(edit(http.body, {"model": msgspec.json.encode(model)}, spans))
        workers = [w for w in workers if any(card.name == model for card in w.engine.info.models)]
    return await _first_answer(gateway, http, sorted(workers, key=lambda worker: worker.engine.sequences))


async def ask_for_stored(gateway: Gateway, http: HttpRequest, answer_id: str, caller: Caller) -> Reply:
    holder = gateway.stored_answers.engine_of(answer_id, caller)
    workers = [w for w in gateway.registry.workers.values() if w.engine.healthy and holder in (None, w.url)]
    return await _first_answer(gateway, http, workers)


async def _first_answer(gateway: Gateway, http: HttpRequest, workers: list[Worker]) -> Reply:
    """In a mixed fleet, only some engines know a route or an id."""
    reply, failure = None, gateway.no_engine()
    for worker in workers[:MAX_ENGINES_ASKED]:
        try:
            reply = await _ask(gateway, http, worker)
        except (aiohttp.ClientError, TimeoutError) as error:
            failure = ApiError(502, f"The engine gave no answer ({type(error).__name__}).")
            continue
        if reply.status != 404:
            break
    if reply is None:
        raise failure
    return reply


async def _ask(gateway: Gateway, http: HttpRequest, worker: Worker) -> Reply:
    own_id, config = request_id(http), gateway.config
    headers = {
        name.decode(): value.decode(errors="replace")
        for name, value in http.headers.items()
        if is_forwarded(name)
    }
    headers |= {"host": worker.host_header, "x-request-id": own_id}
    if worker.api_key is not None:
        headers["authorization"] = f"Bearer {worker.api_key}"
    async with gateway.http_session.request(
        http.method.decode(),
        worker.url + http.target.decode(errors="replace"),
        data=http.body or None,
        headers=headers,
        ssl=worker.tls or True,
        server_hostname=worker.server_name if worker.tls else None,
        allow_redirects=False,
        timeout=aiohttp.ClientTimeout(
            config.first_byte_timeout_secs, sock_connect=config.connect_timeout_secs
        ),
    ) as answer:
        body = bytearray()
        async for piece in answer.content.iter_any():
            body += piece
            if len(body) > MAX_ANSWER_BYTES:
                raise ApiError(502, f"The engine's answer exceeds {MAX_ANSWER_BYTES} bytes.")
    lines = {"content-type": answer.content_type, "x-request-id": own_id, "x-tidegate-engine": worker.url}
    return Reply(answer.status, bytes(body), text_header_lines(lines))
