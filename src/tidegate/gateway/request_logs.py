"""The two logs with a line a request: one for people, and one that `simulate` and `replay` read."""

from __future__ import annotations

import hashlib
import os
import secrets
import sys
import time
from typing import TYPE_CHECKING

from msgspec import Struct

from tidegate.config.errors import ConfigError
from tidegate.config.serve import ServeConfig
from tidegate.core.models import PRIOR_TOKENS_PER_BYTE
from tidegate.gateway.line_writer import LineWriter
from tidegate.gateway.messages import HttpRequest, header_text
from tidegate.wire.errors import ApiError
from tidegate.wire.request_log import RequestRecord

if TYPE_CHECKING:
    from tidegate.gateway.exchange import Exchange


class AccessRecord(Struct, omit_defaults=True, gc=False):
    time: float
    id: str
    path: str
    status: int
    outcome: str | None
    reason: str | None = None
    tenant: str | None = None
    model: str | None = None
    priority: int | None = None
    engine: str | None = None
    why: str | None = None
    wait_ms: int | None = None
    first_token_ms: int | None = None
    total_ms: int | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    traceparent: str | None = None


class RequestLogs:
    def __init__(self, config: ServeConfig) -> None:
        wants_access = config.access_log and config.log_level in ("debug", "info")
        self._trace = LineWriter(_open(config.request_log)) if config.request_log else None
        self._access = LineWriter(os.dup(sys.stdout.fileno())) if wants_access else None
        self.writers = [writer for writer in (self._access, self._trace) if writer is not None]
        self._hash_key = secrets.token_bytes(16)  # without it, a guessed prompt could be confirmed

    def on_rejected(self, request_id: str, http: HttpRequest, error: ApiError) -> None:
        if self._access is not None:
            outcome = "refused" if error.reason else "invalid"
            record = AccessRecord(
                time.time(), request_id, header_text(http.path), error.status, outcome, error.reason
            )
            record.traceparent = header_text(http.headers.get(b"traceparent", b"")) or None
            self._access.records.append(record)

    def on_end(self, exchange: Exchange, prompt_tokens: int, wait_s: float, now: float) -> None:
        request = exchange.request
        reason = request.refusal.reason if request.refusal else None
        first_token_s = None if request.first_token_s is None else request.first_token_s - request.arrival_s
        end_s = now - request.arrival_s
        if self._access is not None:
            trace = exchange.http.headers.get(b"traceparent")
            self._access.records.append(
                AccessRecord(
                    time.time(),
                    request.id,
                    exchange.http.path.decode(),
                    exchange.status,
                    request.outcome,
                    reason,
                    request.tenant.name,
                    request.model,
                    request.priority,
                    exchange.engine_name,
                    request.why or None,
                    int(wait_s * 1000),
                    None if first_token_s is None else int(first_token_s * 1000),
                    int(end_s * 1000),
                    prompt_tokens,
                    request.output_tokens,
                    header_text(trace) if trace else None,
                )
            )
        if self._trace is not None and request.outcome is not None:
            self._trace.records.append(
                RequestRecord(
                    arrival_s=time.time() - end_s,
                    model=request.model,
                    tenant=request.tenant.name,
                    priority=request.priority,
                    batch=request.batch,
                    stream=request.stream,
                    sequences=request.sequences,
                    prompt_tokens=prompt_tokens or max(1, round(request.body_bytes * PRIOR_TOKENS_PER_BYTE)),
                    cached_tokens=exchange.usage.cached_tokens if exchange.usage else None,
                    output_tokens=request.output_tokens,
                    max_output_tokens=request.max_output_tokens,
                    outcome=request.outcome,
                    reason=reason,
                    engine=exchange.engine_name,
                    wait_s=wait_s,
                    first_token_s=first_token_s,
                    end_s=end_s,
                    ttft_target_s=request.ttft_target_s,
                    tpot_target_s=request.tpot_target_s,
                    block_tokens=request.block_tokens * prompt_tokens / max(request.prompt_tokens, 1),
                    blocks=[self._keyed(block) for block in request.blocks],
                )
            )

    def _keyed(self, block: int) -> int:
        """48 bits, which every JSON reader keeps exact."""
        return int.from_bytes(hashlib.blake2b(block.to_bytes(8), key=self._hash_key, digest_size=6).digest())


def _open(path: str) -> int:
    try:
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)
    except OSError as error:
        raise ConfigError(f"request_log: cannot write {path}: {error.strerror}") from None
