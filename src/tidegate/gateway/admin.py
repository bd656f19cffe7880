"""Routes that change the gateway while it runs. `routes.py` checks the admin key before any of them."""

from __future__ import annotations

import logging
import re
from time import monotonic
from typing import TYPE_CHECKING
from urllib.parse import parse_qs

import msgspec

from tidegate.config.errors import ConfigError
from tidegate.config.serve import WorkerConfig
from tidegate.config.urls import canonical_url
from tidegate.fleet.discovery import MAX_ENGINES
from tidegate.fleet.worker import Worker
from tidegate.gateway.messages import HttpRequest, Reply, json_reply
from tidegate.gateway.status.engines import read_engine
from tidegate.wire.body import invalid_json
from tidegate.wire.errors import ApiError

if TYPE_CHECKING:
    from tidegate.gateway.gateway import Gateway

log = logging.getLogger("tidegate")
_is_key = re.compile(r"[ -~]+").fullmatch


async def reload(gateway: Gateway, http: HttpRequest) -> Reply:
    try:
        await gateway.reloader.reload()
    except ConfigError as error:
        raise ApiError(400, f"The old configuration stays. {error}") from None
    return json_reply({"status": "reloaded"})


def list_engines(gateway: Gateway, http: HttpRequest) -> Reply:
    dispatcher, now = gateway.dispatcher, monotonic()
    return json_reply(
        {"engines": [read_engine(w, dispatcher, now) for w in gateway.registry.workers.values()]}
    )


def add_engine(gateway: Gateway, http: HttpRequest) -> Reply:
    try:
        config = msgspec.json.decode(http.body, type=WorkerConfig)
    except (ValueError, RecursionError) as error:
        raise invalid_json(error) from None
    if config.api_key is not None and not _is_key(config.api_key):
        raise ApiError(400, "A key is one line of printable ASCII, and not empty.", "api_key")
    registry, url = gateway.registry, _canonical(config.url)
    if url in registry.workers:
        raise ApiError(409, f"{url} is already an engine. To change it, remove it first.", "url")
    if len(registry.workers) >= MAX_ENGINES:
        raise ApiError(409, f"There are {MAX_ENGINES} engines, which is the limit.")
    try:
        worker = registry.add(config)
    except ConfigError as error:
        raise ApiError(400, str(error)) from None
    log.info("%s is added", url)
    return _describe(gateway, worker)._replace(status=201)


def remove_engine(gateway: Gateway, http: HttpRequest) -> Reply:
    worker = _named_engine(gateway, http)
    if worker.engine.supervised:
        raise ApiError(409, "The embedded engine cannot be removed. Drain it instead.", "url")
    gateway.registry.remove(worker.url)
    return _describe(gateway, worker)


def drain_engine(gateway: Gateway, http: HttpRequest) -> Reply:
    return _set_draining(gateway, http, True)


def resume_engine(gateway: Gateway, http: HttpRequest) -> Reply:
    return _set_draining(gateway, http, False)


def _set_draining(gateway: Gateway, http: HttpRequest, draining: bool) -> Reply:
    worker = _named_engine(gateway, http)
    gateway.registry.drain(worker.url, draining)
    log.info("%s %s", worker.url, "is draining" if draining else "takes requests again")
    return _describe(gateway, worker)


def _describe(gateway: Gateway, worker: Worker) -> Reply:
    return json_reply(read_engine(worker, gateway.dispatcher, monotonic()))


def _named_engine(gateway: Gateway, http: HttpRequest) -> Worker:
    urls = parse_qs(http.target.partition(b"?")[2].decode(errors="replace")).get("url", [])
    if len(urls) != 1:
        raise ApiError(400, "Name one engine, with `?url=`.", "url")
    url = _canonical(urls[0])
    if url not in gateway.registry.workers:
        raise ApiError(404, f"There is no engine {url}.", "url")
    return gateway.registry.workers[url]


def _canonical(typed: str) -> str:
    try:
        return canonical_url(typed, "url")
    except ConfigError as error:
        raise ApiError(400, str(error), "url") from None
