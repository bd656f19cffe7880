"""The status page, and the figures that it polls."""

from __future__ import annotations

import base64
import hashlib
import time
from collections import Counter
from functools import cache
from importlib.resources import files
from time import monotonic
from typing import TYPE_CHECKING, Any

import msgspec

from tidegate.core.outcomes import Reason
from tidegate.gateway.messages import JSON_TYPE, HttpRequest, Reply, text_header_lines
from tidegate.gateway.status.census import Census
from tidegate.gateway.status.engines import read_engine
from tidegate.wire.errors import ApiError

if TYPE_CHECKING:
    from tidegate.gateway.gateway import Gateway

NO_STORE = b"cache-control: no-store\r\n"
MAX_ROWS = 64


def page(gateway: Gateway, http: HttpRequest) -> Reply:
    """The page holds no figure. A browser cannot send the key, so it also comes with the 401, and asks."""
    try:
        gateway.keyring.check_admin(http.headers, changes=False)
    except ApiError as error:
        return _document()._replace(status=error.status)
    return _document()


async def figures(gateway: Gateway, http: HttpRequest) -> Reply:
    census = await gateway.census.take()
    dispatcher, config, now = gateway.dispatcher, gateway.config, monotonic()
    tenants = sorted(gateway.telemetry.by_tenant.items(), key=lambda item: -item[1].requests)
    values = {
        "state": "draining" if gateway.stopping else "ready" if gateway.is_ready() else "no_engine",
        "uptime_s": int(time.time()) - gateway.started_at,
        "reload_problem": gateway.reloader.problem,
        "ttft_slo_ms": config.ttft_slo_ms,
        "tpot_slo_ms": config.tpot_slo_ms,
        "waiting": len(dispatcher.queue),
        "running": dispatcher.running,
        "demand": gateway.history.demand.by_model(),
        "holds": _holds(gateway),
        "queue": _queue(census, now),
        "tenants": dict(tenants[:MAX_ROWS]),
        "engines": [read_engine(worker, dispatcher, now) for worker in gateway.registry.workers.values()],
        "history": list(gateway.history.moments),
    }
    return Reply(200, msgspec.json.encode(values), JSON_TYPE + NO_STORE)


def _holds(gateway: Gateway) -> list[dict[str, Any]]:
    """What keeps waiters back right now, and on how many engines."""
    routes = gateway.dispatcher.queue.routes
    closed = {
        (route.model.card.name, cause, engine)
        for route in routes
        for pool in route.pools
        for engine, cause in pool.closed.items()
    }
    engines = Counter((model, cause) for model, cause, _ in closed)
    engines.update(
        {(route.model.card.name, Reason.NO_ENGINE): 0 for route in routes if not route.has_engine()}
    )
    return [
        {"model": model, "cause": cause, "engines": count}
        for (model, cause), count in sorted(engines.items())[:MAX_ROWS]
    ]


def _queue(census: Census, now: float) -> list[dict[str, Any]]:
    """The largest groups, in the order of service."""
    largest = census.waiting.most_common(MAX_ROWS)
    largest.sort(key=lambda row: (row[0].batch, row[0].priority is None, row[0].priority or 0))
    return [
        group._asdict() | {"requests": count, "longest_wait_s": now - census.first_arrival_s[group]}
        for group, count in largest
    ]


@cache
def _document() -> Reply:
    folder = files(__package__)
    html, style, script = (
        folder.joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; style-src {_fingerprint(style)}; script-src {_fingerprint(script)}; "
        "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
    )
    headers = {"content-type": "text/html; charset=utf-8", "content-security-policy": policy}
    return Reply(200, html.encode(), text_header_lines(headers) + NO_STORE)


def _fingerprint(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
