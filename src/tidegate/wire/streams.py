"""Follows a stream of server-sent events or JSON lines, however its bytes are cut.

Only whole events are passed on, so that an error event can follow at any time. Past the first token,
events are counted and searched, not parsed.
"""

import re

import msgspec

from tidegate.core.types.outcomes import Usage
from tidegate.wire.answers import read_answer
from tidegate.wire.apis import Api

MAX_EVENT_BYTES = 16 * 2**20
_EVENT = re.compile(rb".*?\n\r?\n", re.DOTALL)
_DATA_LINE = re.compile(rb"^data:(.*)", re.MULTILINE)
_LAST_CHOICE = (b'"finish_reason":"', b'"finish_reason": "')


class EventTooLarge(Exception):
    pass


class EventStream:
    """Owns the unfinished last event of one stream, and what the stream has said so far."""

    __slots__ = (
        "_api",
        "_end",
        "_has_totals",
        "_hides_usage",
        "_last",
        "_partial",
        "_tool_marker",
        "answer_id",
        "calls_tool",
        "error",
        "has_data",
        "started",
        "tokens",
        "usage",
    )

    def __init__(self, api: Api, json_lines: bool, hides_usage: bool) -> None:
        self._api = api
        self._end = b"\n" if json_lines else b"\n\n"
        self._hides_usage = hides_usage  # we asked for it, and the client did not
        self._tool_marker = api.tool_calls.marker
        self._partial = bytearray()
        self._last = b""
        self._has_totals = False  # the usage that follows the last choice has come
        self.has_data = False  # more than comments has come
        self.started = False  # the first token has come
        self.calls_tool = False
        self.tokens = 0  # in the events that `feed` last returned
        self.usage: Usage | None = None
        self.error: tuple[int, bytes] | None = None  # its status and JSON
        self.answer_id: str | None = None

    @property
    def has_ended(self) -> bool:
        """Its closing event has come."""
        return any(marker in self._last for marker in self._api.end_markers)

    @property
    def is_whole(self) -> bool:
        """Asked once the body has ended. Some servers send no `[DONE]` after their last choice."""
        markers = self._api.end_markers
        if not markers or self._has_totals:
            return True
        return any(marker in self._last for marker in (*markers, *_LAST_CHOICE))

    def feed(self, data: bytes) -> bytes:
        """Return the events that these bytes complete."""
        if self._partial or not data.endswith(self._end):
            data = self._whole_events(data)
        if self.started and data.find(b'"error"') < 0 and data.find(self._api.usage_marker) < 0:
            self.tokens = data.count(self._api.token_marker)
        else:
            data = self._read(data)
        if data.find(self._tool_marker) >= 0 and not self.calls_tool:
            self.calls_tool = self._api.tool_calls.are_in(data)
        if self.tokens or b"data:" in data:  # comments may trail the end
            self._last = data
        return data

    def flush(self) -> bytes:
        """At the end, the last event may lack its blank line. One that was cut short is dropped."""
        rest = bytes(self._partial).rstrip()
        self._partial.clear()
        self.tokens = 0
        return self.feed(rest + self._end) if rest.endswith((b"}", b"[DONE]")) else b""

    def _whole_events(self, data: bytes) -> bytes:
        partial = self._partial
        start = max(0, len(partial) - 2)
        partial += data
        endings = (self._end, b"\n\r\n")
        cut = max((at + len(end) for end in endings if (at := partial.rfind(end, start)) >= 0), default=0)
        if len(partial) - cut > MAX_EVENT_BYTES:
            raise EventTooLarge
        whole = bytes(partial[:cut])
        del partial[:cut]
        return whole

    def _read(self, data: bytes) -> bytes:
        json_lines = self._end == b"\n"
        kept, self.tokens = [], 0
        for event in data.splitlines(keepends=True) if json_lines else _EVENT.findall(data):
            payload = (event if json_lines else b"\n".join(_DATA_LINE.findall(event))).strip()
            if not payload or self._read_event(event, payload):
                kept.append(event)
        return b"".join(kept)

    def _read_event(self, event: bytes, payload: bytes) -> bool:
        """Whether the client is to see it."""
        self.has_data = True
        answer = read_answer(payload)
        if (status := answer.error_status()) is not None:
            self.error = self.error or (status, payload)
            return True
        self.usage = answer.token_usage(self.usage)
        if answer.usage is not None and bytes(answer.choices) == b"[]":
            self._has_totals = self.started
            return not self._hides_usage
        if self.answer_id is None and isinstance(answer.inner.id, str):
            self.answer_id = answer.inner.id
        self.started = self.started or self._has_token(payload)
        self.tokens += self.started and self._api.token_marker in event
        return True

    def _has_token(self, payload: bytes) -> bool:
        try:
            return self._api.has_token(msgspec.json.decode(payload))
        except (ValueError, RecursionError, AttributeError, TypeError):
            return payload != b"[DONE]"  # output in a form that we do not know
