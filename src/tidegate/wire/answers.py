"""What an engine's answer, or one event of it, says besides its text: usage, an id, or an error."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from tidegate.core.types.outcomes import Usage

Tokens = Annotated[int, Meta(ge=0, le=2**40)]
MAX_MESSAGE_LENGTH = 4096
_STATUS_BY_TYPE = {"overloaded_error": 503, "unavailable_error": 503, "invalid_request_error": 400}


class _Details(Struct, gc=False):
    cached_tokens: Tokens | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: Tokens | None = None  # Anthropic's are not part of `input_tokens`


class Answer(Struct, gc=False):
    id: Any = None
    type: Any = None
    object: Any = None
    code: Any = None
    error: Any = None
    usage: _Usage | None = None
    choices: Raw = Raw()
    kv_transfer_params: Raw = Raw()
    response: Answer | str | None = None  # inside a Responses event; Ollama's is text
    message: Answer | str | None = None  # inside Anthropic's opening event; SGLang's is an error's text
    prompt_eval_count: Tokens | None = None
    eval_count: Tokens | None = None

    @property
    def inner(self) -> Answer:
        nested = self.response or self.message
        return nested if isinstance(nested, Answer) else self

    def error_status(self) -> int | None:
        """The status that this error should have had, if it is one. Engines send some behind a 200."""
        error = self.inner.error if self.response or self.message else self.error
        if not error and self.object != "error" and self.type != "error":
            return None
        code, kind = (error.get("code"), error.get("type")) if isinstance(error, dict) else (self.code, None)
        if isinstance(code, str) and code.isdecimal() and len(code) == 3:
            code = int(code)
        return code if isinstance(code, int) and 400 <= code < 600 else _STATUS_BY_TYPE.get(str(kind), 502)

    def token_usage(self, earlier: Usage | None = None) -> Usage | None:
        """Anthropic's streams give the prompt's tokens first, and the answer's last."""
        usage = self.usage or self.inner.usage
        if usage is None:
            return (
                earlier
                if self.prompt_eval_count is None
                else Usage(self.prompt_eval_count, self.eval_count or 0)
            )
        output_tokens = usage.completion_tokens or usage.output_tokens or 0
        prompt_tokens = usage.prompt_tokens or (usage.input_tokens or 0) + (
            usage.cache_read_input_tokens or 0
        )
        if not prompt_tokens:
            return earlier and Usage(earlier.prompt_tokens, output_tokens, earlier.cached_tokens)
        details = usage.prompt_tokens_details or usage.input_tokens_details
        return Usage(
            prompt_tokens, output_tokens, details.cached_tokens if details else usage.cache_read_input_tokens
        )


_decode = msgspec.json.Decoder(Answer).decode
_OPAQUE = Answer()


def error_message(body: bytes) -> str:
    """An error's words, wherever its engine puts them."""
    answer = read_answer(body)
    error = answer.inner.error or answer.message
    words = error.get("message") if isinstance(error, dict) else error
    return (words if isinstance(words, str) else body.decode(errors="replace"))[:MAX_MESSAGE_LENGTH]


def read_answer(data: bytes) -> Answer:
    """What cannot be read says nothing, and is relayed all the same."""
    try:
        return _decode(data)
    except (ValueError, RecursionError):
        return _OPAQUE
