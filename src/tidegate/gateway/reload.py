"""Reads the configuration again. Waiters, streams and counts are kept; a bad file changes nothing."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from tidegate.config.errors import ConfigError
from tidegate.config.options import ModelOptions, ServerOptions
from tidegate.config.serve import ServeConfig
from tidegate.wire.token_counts import check_tokenizer

if TYPE_CHECKING:
    from tidegate.gateway.gateway import Gateway

log = logging.getLogger("tidegate")
NEED_RESTART = (
    *(
        "host",
        "port",
        "ssl_certfile",
        "ssl_keyfile",
        "shared_state",
        "log_level",
        "access_log",
        "request_log",
    ),
    *(name for name in ModelOptions.__struct_fields__ if name not in ServerOptions.__struct_fields__),
)


class Reloader:
    def __init__(self, gateway: Gateway, load_config: Callable[[], ServeConfig]) -> None:
        self.problem: str | None = None  # why the last reload was refused
        self._gateway = gateway
        self._load_config = load_config
        self._one_at_a_time = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None

    def on_signal(self) -> None:
        self._task = asyncio.create_task(self._reload_quietly())

    async def reload(self) -> None:
        async with self._one_at_a_time:
            try:
                config = await asyncio.to_thread(self._load_config)
                fixed = [
                    key for key in NEED_RESTART if getattr(config, key) != getattr(self._gateway.config, key)
                ]
                if fixed:
                    raise ConfigError(f"{', '.join(fixed)}: a change needs a restart.")
                await check_tokenizers(self._gateway, config)
                self._gateway.configure(config)
                self.problem = None
            except ConfigError as error:
                self.problem = str(error)
                log.error("The configuration was not reloaded, and the old one stays: %s", error)
                raise
        log.info("Reloaded the configuration.")

    async def _reload_quietly(self) -> None:
        with suppress(ConfigError):
            await self.reload()


def tokenizer_paths(config: ServeConfig) -> set[str]:
    paths = (config.tokenizer_path, *(model.tokenizer_path for model in config.models.values()))
    return {path for path in paths if path}


async def check_tokenizers(gateway: Gateway, config: ServeConfig) -> None:
    for path in tokenizer_paths(config):
        if problem := await gateway.offload.run(partial(check_tokenizer, path), b""):
            raise ConfigError(f"tokenizer_path: cannot load {path}: {problem}")
