"""From an HTTP request to the core's request: identify, see if there is room, measure, submit."""

from __future__ import annotations

import math
import re
import secrets
from functools import partial
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING

from tidegate.config.targets import targets_s
from tidegate.core.request import NEW, Request
from tidegate.gateway.exchange import Exchange
from tidegate.gateway.keys import Caller
from tidegate.gateway.messages import HttpRequest, header_text
from tidegate.gateway.offload import LARGE_BODY_BYTES
from tidegate.gateway.steps import SMALL_BODY_BYTES
from tidegate.gateway.tasks import respond_later
from tidegate.wire.apis import Api
from tidegate.wire.body import Fields, outline, read_fields
from tidegate.wire.errors import ApiError
from tidegate.wire.prompts import Prompt, measure
from tidegate.wire.token_counts import measure_body

if TYPE_CHECKING:
    from tidegate.gateway.client import ClientConnection
    from tidegate.gateway.gateway import Gateway

TURN_BYTES = 3 * 2**20  # of small bodies measured in one turn of the loop; any more wait like large ones
_is_plain_id = re.compile(rb"[!-~]{1,128}").fullmatch
_ID_PREFIX = secrets.token_hex(8)
_serial = count(10**8)
_OPTIONAL_HEADERS = frozenset(
    b"x-session-id x-sgl-routing-key x-tidegate-class x-tidegate-ttft-slo-ms x-tidegate-tpot-slo-ms "
    b"x-sgl-ttft-slo-ms x-sgl-tps-slo".split()
)


def request_id(http: HttpRequest) -> str:
    given = http.headers.get(b"x-request-id")
    return given.decode() if given and _is_plain_id(given) else f"{_ID_PREFIX}{next(_serial)}"


def take_in(gateway: Gateway, client: ClientConnection, http: HttpRequest, api: Api) -> None:
    now = monotonic()
    caller = gateway.keyring.identify(http.headers, http.address)
    if len(http.body) > SMALL_BODY_BYTES or gateway.turn_bytes > TURN_BYTES or gateway.has_tokenizers:
        return respond_later(
            gateway, client, http, api, _take_in_slowly(gateway, client, http, api, caller, now)
        )
    fields = read_fields(api, http.body)
    request = _describe(gateway, http, api, fields, caller, now)
    gateway.turn_bytes += len(http.body)
    gateway.steps.add(partial(_admit, gateway, Exchange(gateway, client, http, api, fields, None, request)))


def _admit(gateway: Gateway, exchange: Exchange) -> None:
    request, now = exchange.request, monotonic()
    gateway.turn_bytes -= request.body_bytes
    try:
        if gateway.dispatcher.screen(request, now):
            _submit(gateway, exchange, measure(exchange.api, exchange.fields, request.model), now)
    except Exception as error:
        gateway.fail(exchange.client, exchange.http, exchange.api, error)
    gateway.steps.add(gateway.carry_out)


async def _take_in_slowly(
    gateway: Gateway, client: ClientConnection, http: HttpRequest, api: Api, caller: Caller, arrival_s: float
) -> None:
    """The same steps, with the heavy ones in their turn or in another process."""
    is_large, spans = len(http.body) > LARGE_BODY_BYTES, None
    if is_large:
        fields, spans = await gateway.offload.run(partial(outline, api), http.body)
    else:
        await gateway.turns.wait()
        fields = read_fields(api, http.body)
    request = _describe(gateway, http, api, fields, caller, arrival_s)
    exchange = Exchange(gateway, client, http, api, fields, spans, request)
    if gateway.dispatcher.screen(request, monotonic()):
        tokenizer = gateway.tokenizer_for(request.model)
        if is_large or tokenizer:
            prompt = await gateway.offload.run(
                partial(measure_body, api, request.model, tokenizer), http.body
            )
        else:
            prompt = measure(api, fields, request.model)
        _submit(gateway, exchange, prompt, monotonic())
    gateway.carry_out()


def _describe(
    gateway: Gateway, http: HttpRequest, api: Api, fields: Fields, caller: Caller, now: float
) -> Request:
    headers, tenant = http.headers, caller.config
    model = gateway.model_name(fields.model)
    request = Request(request_id(http), now, model, caller.tenant)
    request.priority = fields.priority or 0
    request.body_bytes = len(http.body)
    request.stream = api.generates and (api.streams_by_default if fields.stream is None else fields.stream)
    request.max_output_tokens = fields.output_limit if api.generates else 0
    request.ttft_target_s, request.tpot_target_s = targets_s(gateway.config, tenant, model)
    if fields.n is not None and api.generates:
        request.sequences = _checked_sequences(gateway, fields.n)
    if tenant is not None:
        request.priority, request.batch = max(request.priority, tenant.best_priority), tenant.batch
    if caller.user_header is not None:
        request.user = header_text(headers.get(caller.user_header, b""))
    if fields.previous_response_id is not None:
        request.pinned_engine = gateway.stored_answers.engine_of(fields.previous_response_id, caller)
    if not _OPTIONAL_HEADERS.isdisjoint(headers):
        _read_headers(request, headers, caller)
    return request


def _read_headers(request: Request, headers: dict[bytes, bytes], caller: Caller) -> None:
    if session := headers.get(b"x-session-id") or headers.get(b"x-sgl-routing-key"):
        request.session = session.decode(errors="replace")
    traffic_class = headers.get(b"x-tidegate-class", b"interactive").strip().lower()
    if traffic_class not in (b"batch", b"interactive"):
        raise ApiError(400, "`x-tidegate-class` must be `batch` or `interactive`.")
    request.batch = request.batch or traffic_class == b"batch"
    if ttft_ms := _positive(headers, b"x-tidegate-ttft-slo-ms") or _positive(headers, b"x-sgl-ttft-slo-ms"):
        request.ttft_target_s = ttft_ms / 1000
    tpot_ms, tokens_per_s = (
        _positive(headers, b"x-tidegate-tpot-slo-ms"),
        _positive(headers, b"x-sgl-tps-slo"),
    )
    if tpot_s := tpot_ms / 1000 if tpot_ms else tokens_per_s and 1 / tokens_per_s:
        # A tight gap slows the intake of everyone on the engine, so a key's own cannot be tightened.
        request.tpot_target_s = max(tpot_s, request.tpot_target_s or 0) if caller.has_own_key else tpot_s


def _positive(headers: dict[bytes, bytes], name: bytes) -> float | None:
    if name not in headers:
        return None
    try:
        value = float(headers[name])
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ApiError(400, f"`{name.decode()}` must be a positive number.")
    return value


def _checked_sequences(gateway: Gateway, sequences: int) -> int:
    limit = gateway.config.max_sequences_per_request
    if len(workers := gateway.registry.workers) == 1:
        (only,) = workers.values()
        if only.engine.supervised:  # it starts a request whole or not at all
            limit = min(limit, only.engine.info.max_sequences or limit)
    if sequences > limit:
        raise ApiError(400, f"`n` times the number of prompts is {sequences}; the limit is {limit}.", "n")
    return sequences


def _submit(gateway: Gateway, exchange: Exchange, prompt: Prompt, now: float) -> None:
    request = exchange.request
    if request.stage is not NEW:
        return  # its client left while it was being measured
    exchange.prompt = prompt
    if prompt.count > 1 and exchange.api.generates:
        request.sequences = _checked_sequences(gateway, request.sequences * prompt.count)
    tokens = prompt.counted_tokens
    if not prompt.exact:
        tokens += gateway.dispatcher.fleet.models[request.model].estimate_tokens(prompt.text_bytes)
    request.prompt_tokens = tokens
    if prompt.count > 1:
        request.input_tokens = round(tokens * prompt.longest_share)
    request.exact, request.blocks, request.block_tokens = (
        prompt.exact,
        prompt.blocks,
        tokens * prompt.block_share,
    )
    gateway.dispatcher.submit(request, now)
