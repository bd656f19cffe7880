"""Answers in OpenAI's shapes, whole or as the events of a stream."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec

from tidegate.engine.generation import Delta
from tidegate.engine.sequence import Request
from tidegate.engine.tokenizer import Tokenizer
from tidegate.engine.work import Sample

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


class ReplyEncoder(ABC):
    """Turns one request's deltas into JSON. Owns those that it has not reported yet."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: Request, model: str, tokenizer: Tokenizer, with_logprobs: bool) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._with_logprobs = with_logprobs
        self._head = {"id": f"{self.id_prefix}-{request.id}", "created": int(time.time()), "model": model}
        self._unreported: list[list[Delta]] = [[] for _ in range(request.num_seqs)]

    def whole(self, deltas: list[Delta]) -> bytes:
        for delta in deltas:
            self._unreported[delta.choice].append(delta)
        choices = [self._choice(index, streaming=False) for index in range(self._request.num_seqs)]
        return self._encode(self.whole_object, choices=choices, usage=self._usage())

    def events(self, deltas: list[Delta]) -> bytes:
        """A token whose text is held back is reported along with the next that has some."""
        events = []
        for delta in deltas:
            self._unreported[delta.choice].append(delta)
            if delta.text or delta.finish_reason:
                events.append(
                    event(
                        self._encode(self.chunk_object, choices=[self._choice(delta.choice, streaming=True)])
                    )
                )
        return b"".join(events)

    def usage_event(self) -> bytes:
        return event(self._encode(self.chunk_object, choices=[], usage=self._usage()))

    def _choice(self, index: int, streaming: bool) -> Json:
        deltas, self._unreported[index] = self._unreported[index], []
        return {
            "index": index,
            **self._content(index, "".join(delta.text for delta in deltas), streaming),
            "logprobs": self._logprobs(index, [delta.sample for delta in deltas])
            if self._with_logprobs
            else None,
            "finish_reason": deltas[-1].finish_reason,
        }

    def _usage(self) -> Json:
        sequences = self._request.sequences
        one_of_each_prompt = [each for each in sequences if each is each.siblings[0]]
        prompt_tokens = sum(each.prompt_len for each in one_of_each_prompt)
        completion_tokens = sum(each.output_len for each in sequences)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(each.cached_len or 0 for each in one_of_each_prompt)
            },
        }

    def _encode(self, kind: str, **fields: Any) -> bytes:
        return msgspec.json.encode({**self._head, "object": kind, **fields})

    def _token(self, token_id: int, logprob: float) -> Json:
        raw = self._tokenizer.token_bytes(token_id)
        return {
            "token": raw.decode(errors="backslashreplace"),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(raw),
        }

    @abstractmethod
    def _content(self, index: int, text: str, streaming: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, samples: list[Sample]) -> Json: ...


class ChatEncoder(ReplyEncoder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: Request, model: str, tokenizer: Tokenizer, with_logprobs: bool) -> None:
        super().__init__(request, model, tokenizer, with_logprobs)
        self._begun: set[int] = set()

    def _content(self, index: int, text: str, streaming: bool) -> Json:
        role = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        return {"delta" if streaming else "message": {**role, "content": text}}

    def _logprobs(self, index: int, samples: list[Sample]) -> Json:
        return {
            "content": [
                {
                    **self._token(token_id, logprob),
                    "top_logprobs": [self._token(*each) for each in alternatives],
                }
                for token_id, logprob, alternatives in samples
            ]
        }


class CompletionEncoder(ReplyEncoder):
    """Also owns each choice's position in its text, for `text_offset`."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: Request, model: str, tokenizer: Tokenizer, with_logprobs: bool) -> None:
        super().__init__(request, model, tokenizer, with_logprobs)
        self._offsets = [0] * request.num_seqs

    def _content(self, index: int, text: str, streaming: bool) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, samples: list[Sample]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, logprob, alternatives in samples:
            chosen = self._token(token_id, logprob)
            top = [*(self._token(*each) for each in alternatives), chosen]
            columns["tokens"].append(chosen["token"])
            columns["token_logprobs"].append(chosen["logprob"])
            columns["top_logprobs"].append({each["token"]: each["logprob"] for each in top})
            columns["text_offset"].append(self._offsets[index])
            # Count the characters that begin in this token: every byte but UTF-8's continuation bytes.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in chosen["bytes"])
        return columns
