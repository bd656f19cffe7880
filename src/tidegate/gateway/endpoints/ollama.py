"""Ollama's lists of models, merged over the engines that have them."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from tidegate.fleet.dialects.ollama import TAGS_PATH, Entries, Entry, Ollama
from tidegate.fleet.worker import Worker
from tidegate.gateway.endpoints.direct import Direct
from tidegate.gateway.http.messages import HttpRequest, Reply, json_reply
from tidegate.wire.errors import ApiError

LIST_TIMEOUT_S = 4.0
PATHS = (TAGS_PATH.encode(), b"/api/ps")


async def merged_list(direct: Direct, workers: Mapping[str, Worker], http: HttpRequest) -> Reply:
    """An engine that is down gives the models that it last listed, and has none loaded."""

    async def list_of(worker: Worker) -> list[Entry] | None:
        if worker.engine.healthy:
            with suppress(ApiError, TimeoutError, ValueError, RecursionError):
                async with asyncio.timeout(LIST_TIMEOUT_S):
                    if (reply := await direct.ask(http, worker)).status == 200:
                        return msgspec.json.decode(reply.body, type=Entries).models or []
        if not isinstance(worker.dialect, Ollama):
            return None
        tags = worker.dialect.tags if http.path == PATHS[0] else []
        return [entry for entry in tags if entry.get("name") in worker.engine.cards]

    asked = [worker for worker in workers.values() if worker.dialect.speaks_ollama]
    lists = [each for each in await asyncio.gather(*map(list_of, asked)) if each is not None]
    if not lists:
        return await direct.first_answer(http, [worker for worker in workers.values() if worker.engine.ready])
    by_name: dict[str, Entry] = {}
    for entry in (entry for each in lists for entry in each):
        by_name.setdefault(str(entry.get("name")), entry)
    return json_reply({"models": list(by_name.values())})


def greeting(workers: Mapping[str, Worker]) -> Reply:
    """Ollama's clients ask for `/` first, and some read the words."""
    has_ollama = any(isinstance(worker.dialect, Ollama) for worker in workers.values())
    text = b"Ollama is running" if has_ollama else b"Tidegate is running"
    return Reply(200, text, b"content-type: text/plain; charset=utf-8\r\n")
