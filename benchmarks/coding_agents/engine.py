"""A mock engine that plays a model's part in one task: it calls the shell, reads the result, and is done.

Its events are those of each API in full, as the agents check more of them than the SDKs do.
"""

import asyncio
import json
from itertools import count

from aiohttp import web

from benchmarks.coding_agents.clients import MODEL
from tests.support.mock_engine_answers import DONE, event

WORD = "spring-tide"
COMMAND = f"echo {WORD} | tee proof.txt"
LAST_WORDS = "The word is written."
SHELLS = {
    "exec_command": {"cmd": COMMAND},
    "shell_command": {"command": COMMAND},
    "Bash": {"command": COMMAND},
    "bash": {"command": COMMAND, "description": "Write the word"},
}
BLOCKER = "blocker"  # the `user` of a request that is answered only after `release`


class ScriptedEngine:
    """Owns the signal that lets the blocking request end, and the count of turns that are yet to fail."""

    def __init__(self, failures):
        self._failures = failures
        self.is_blocked, self.release, self._serials = asyncio.Event(), asyncio.Event(), count(1)
        self.app = web.Application(client_max_size=2**26)
        self.app.router.add_get("/v1/models", self._models)
        for path in ANSWERS:
            self.app.router.add_post(path, self._answer)

    async def _models(self, request):
        return web.json_response({"object": "list", "data": [{"id": MODEL, "object": "model"}]})

    async def _answer(self, request):
        body = await request.json()
        if body.get("user") == BLOCKER:
            self.is_blocked.set()
            await self.release.wait()
        tools = [tool.get("function", tool).get("name") for tool in body.get("tools") or ()]
        has_result = WORD in json.dumps(body.get("messages") or body["input"])
        shell = None if has_result else next((name for name in tools if name in SHELLS), None)
        if shell and self._failures:
            self._failures -= 1
            request.transport.close()
            return web.Response()
        prompt_tokens = request.content_length // 4
        whole, events = ANSWERS[request.path](shell, next(self._serials), prompt_tokens)
        if not body.get("stream"):
            return web.json_response(whole)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for each in events:
            await response.write(each)
            await asyncio.sleep(0.01)
        return response


def _pieces(text):
    return [text[start : start + 8] for start in range(0, len(text), 8)]


def chat(shell, serial, prompt_tokens):
    envelope = {"id": f"chatcmpl-{serial}", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 9, "total_tokens": prompt_tokens + 9}
    if shell:
        arguments = json.dumps(SHELLS[shell])
        call = {
            "id": f"call_{serial}",
            "type": "function",
            "function": {"name": shell, "arguments": arguments},
        }
        parts = [{**call, "function": {"name": shell, "arguments": ""}}]
        parts += [{"function": {"arguments": piece}} for piece in _pieces(arguments)]
        deltas = [{"tool_calls": [{"index": 0, **part}]} for part in parts]
        message, reason = {"content": None, "tool_calls": [call]}, "tool_calls"
    else:
        deltas = [{"content": piece} for piece in _pieces(LAST_WORDS)]
        message, reason = {"content": LAST_WORDS}, "stop"
    choices = [{"delta": delta, "finish_reason": None} for delta in ({"role": "assistant"}, *deltas)]
    choices.append({"delta": {}, "finish_reason": reason})
    events = [event({**envelope, "choices": [{"index": 0, **choice}]}) for choice in choices]
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}
    whole = {**envelope, "object": "chat.completion", "choices": [choice], "usage": usage}
    return whole, [*events, event({**envelope, "choices": [], "usage": usage}), DONE]


def response(shell, serial, prompt_tokens):
    where = {"item_id": f"item_{serial}", "output_index": 0}
    if shell:
        arguments = json.dumps(SHELLS[shell])
        empty = {"type": "function_call", "call_id": f"call_{serial}", "name": shell, "arguments": ""}
        content = {"arguments": arguments}
        inner = [("function_call_arguments.delta", {"delta": piece}) for piece in _pieces(arguments)]
        inner.append(("function_call_arguments.done", content))
    else:
        part = {"type": "output_text", "text": LAST_WORDS, "annotations": []}
        empty, content = {"type": "message", "role": "assistant", "content": []}, {"content": [part]}
        where["content_index"] = 0
        inner = [("content_part.added", {"part": {**part, "text": ""}})]
        inner += [("output_text.delta", {"delta": piece}) for piece in _pieces(LAST_WORDS)]
        inner += [("output_text.done", {"text": LAST_WORDS}), ("content_part.done", {"part": part})]
    empty |= {"id": where["item_id"], "status": "in_progress"}
    item = {**empty, **content, "status": "completed"}
    begun = {"id": f"resp_{serial}", "object": "response", "created_at": 1, "model": MODEL}
    begun |= {"status": "in_progress", "output": []}
    usage = {"input_tokens": prompt_tokens, "output_tokens": 9, "total_tokens": prompt_tokens + 9}
    whole = {**begun, "status": "completed", "output": [item], "usage": usage}
    steps = [
        ("created", {"response": begun}),
        ("in_progress", {"response": begun}),
        ("output_item.added", {"output_index": 0, "item": empty}),
        *((kind, where | fields) for kind, fields in inner),
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": whole}),
    ]
    return whole, [
        event({"type": f"response.{kind}", "sequence_number": number, **fields}, named=True)
        for number, (kind, fields) in enumerate(steps)
    ]


def message(shell, serial, prompt_tokens):
    if shell:
        empty, reason = {"type": "tool_use", "id": f"toolu_{serial}", "name": shell, "input": {}}, "tool_use"
        block = {**empty, "input": SHELLS[shell]}
        pieces = _pieces(json.dumps(SHELLS[shell]))
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    else:
        empty, reason = {"type": "text", "text": ""}, "end_turn"
        block = {**empty, "text": LAST_WORDS}
        deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(LAST_WORDS)]
    begun = {"id": f"msg_{serial}", "type": "message", "role": "assistant", "model": MODEL, "content": []}
    begun |= {"stop_reason": None, "usage": {"input_tokens": prompt_tokens, "output_tokens": 0}}
    usage = {"input_tokens": prompt_tokens, "output_tokens": 9}
    steps = [
        {"type": "message_start", "message": begun},
        {"type": "content_block_start", "index": 0, "content_block": empty},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason, "stop_sequence": None}, "usage": usage},
        {"type": "message_stop"},
    ]
    whole = {**begun, "content": [block], "stop_reason": reason, "usage": usage}
    return whole, [event(step, named=True) for step in steps]


ANSWERS = {"/v1/chat/completions": chat, "/v1/responses": response, "/v1/messages": message}
