"""The table of routes. Only those in `PUBLIC` answer without a key."""

from __future__ import annotations

import re
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from tidegate.core.reports import ModelCard
from tidegate.gateway import admin, direct, metrics
from tidegate.gateway.messages import HttpRequest, Reply, header_text, json_reply
from tidegate.gateway.status import page as status
from tidegate.gateway.tasks import Task, respond_later
from tidegate.wire import apis
from tidegate.wire.errors import ApiError

if TYPE_CHECKING:
    from tidegate.gateway.client import ClientConnection
    from tidegate.gateway.gateway import Gateway

Handler = Callable[["Gateway", HttpRequest], Reply | Coroutine[Any, Any, Reply]]
_STORED = re.compile(
    rb"(?:GET|DELETE) /v1/responses/([\w-]+)(?:/input_items)?|POST /v1/responses/([\w-]+)/cancel"
)


def health(gateway: Gateway, http: HttpRequest) -> Reply:
    return json_reply({"status": "ok"})


def ready(gateway: Gateway, http: HttpRequest) -> Reply:
    if gateway.stopping:
        raise ApiError(503, "This server is shutting down.", reason="draining", retry_after_s=1)
    if not gateway.is_ready():
        raise gateway.no_engine()
    return json_reply({"status": "ready"})


def models(gateway: Gateway, http: HttpRequest) -> Reply:
    known = gateway.dispatcher.fleet.models
    name = unquote(http.path.removeprefix(b"/v1/models").removeprefix(b"/"))
    if name:
        return json_reply(_model_json(gateway, known[gateway.model_name(name)].card))
    return json_reply(
        {"object": "list", "data": [_model_json(gateway, model.card) for model in known.values()]}
    )


def _model_json(gateway: Gateway, card: ModelCard) -> dict[str, Any]:
    tiers = gateway.dispatcher.fleet.models[card.name].context_tiers
    listing = {
        "id": card.name,
        "object": "model",
        "created": gateway.started_at,
        "owned_by": "tidegate-gateway",
    }
    return listing | {"max_model_len": max(tiers, default=None), "parent": card.parent}


PUBLIC: dict[bytes, Handler] = {
    b"/health": health,
    b"/healthz": health,
    b"/ready": ready,
    b"/readyz": ready,
    b"/metrics": metrics.page,
}
ADMIN: dict[bytes, dict[bytes, Handler]] = {
    b"/status.json": {b"GET": status.figures},
    b"/admin/reload": {b"POST": admin.reload},
    b"/admin/engines": {
        b"GET": admin.list_engines,
        b"POST": admin.add_engine,
        b"DELETE": admin.remove_engine,
    },
    b"/admin/engines/drain": {b"POST": admin.drain_engine},
    b"/admin/engines/resume": {b"POST": admin.resume_engine},
}


def serve(gateway: Gateway, client: ClientConnection, http: HttpRequest) -> None:
    """Everything but the queued inference routes."""
    method, path = b"GET" if http.method == b"HEAD" else http.method, http.path
    if method == b"GET" and path in PUBLIC:
        return _answer(gateway, client, http, PUBLIC[path])
    if method == b"GET" and path == b"/status":  # it checks the key itself, to ask a browser for it
        return _answer(gateway, client, http, status.page)
    if path in ADMIN:
        gateway.keyring.check_admin(http.headers, changes=method != b"GET")
        if method not in ADMIN[path]:
            raise _wrong_method(http)
        return _answer(gateway, client, http, ADMIN[path][method])
    caller = gateway.keyring.identify(http.headers, http.address)
    if method == b"GET" and (path == b"/v1/models" or path.startswith(b"/v1/models/")):
        return client.reply(models(gateway, http))
    if (api := apis.DIRECT.get((method, path))) is not None:
        return respond_later(gateway, client, http, api, direct.ask_any_engine(gateway, http, api))
    if stored := _STORED.fullmatch(b"%b %b" % (method, path)):
        work = direct.ask_for_stored(gateway, http, (stored[1] or stored[2]).decode(), caller)
        return respond_later(gateway, client, http, apis.RESPONSES, work)
    if path in apis.QUEUED or path in PUBLIC or (b"POST", path) in apis.DIRECT:
        raise _wrong_method(http)
    raise ApiError(404, f"There is no route {header_text(path)}.")


def _answer(gateway: Gateway, client: ClientConnection, http: HttpRequest, handler: Handler) -> None:
    """An operator's requests are never refused for load."""
    if isinstance(answer := handler(gateway, http), Reply):
        client.reply(answer)
    else:
        client.responder = Task(gateway, client, http, apis.CHAT, answer)


def _wrong_method(http: HttpRequest) -> ApiError:
    return ApiError(405, f"{header_text(http.path)} does not take {http.method.decode()}.")
