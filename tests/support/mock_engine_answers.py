"""What a mock engine answers on each API, whole or as events."""

import json
from dataclasses import dataclass, field

TOOL_ARGUMENTS = '{"city": "北京"}'


@dataclass
class Answer:
    whole: dict
    opening: list[bytes] = field(default_factory=list)  # events that carry no token
    tokens: list[bytes] = field(default_factory=list)
    closing: list[bytes] = field(default_factory=list)


def event(payload, named=False):
    name = f"event: {payload['type']}\n" if named else ""
    return f"{name}data: {json.dumps(payload, ensure_ascii=False)}\n\n".encode()


DONE = b"data: [DONE]\n\n"


def _tool_name(body):
    tools = body.get("tools")
    return tools and tools[0].get("function", tools[0])["name"]


def _usage(prompt_tokens, output_tokens):
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": prompt_tokens + output_tokens,
    }


def _openai_ending(body, envelope, usage):
    wanted = (body.get("stream_options") or {}).get("include_usage")
    return [event({**envelope, "choices": [], "usage": usage})] * bool(wanted) + [DONE]


def chat(body, words, prompt_tokens, serial):
    envelope = {"id": f"chatcmpl-{serial}", "object": "chat.completion.chunk", "created": 1}
    envelope["model"] = body.get("model")
    usage = _usage(prompt_tokens, len(words))

    def chunk(delta, finish_reason=None):
        return event({**envelope, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    if tool := _tool_name(body):
        call = {"id": "call_1", "type": "function", "function": {"name": tool, "arguments": TOOL_ARGUMENTS}}
        message, reason = {"content": None, "tool_calls": [call]}, "tool_calls"
        pieces = [{**call, "function": {"name": tool, "arguments": ""}}]
        pieces += [{"function": {"arguments": letter}} for letter in TOOL_ARGUMENTS]
        deltas = [{"tool_calls": [{"index": 0, **piece}]} for piece in pieces]
    else:
        message, reason, deltas = {"content": "".join(words)}, "stop", [{"content": word} for word in words]
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}
    return Answer(
        {**envelope, "object": "chat.completion", "choices": [choice], "usage": usage},
        [chunk({"role": "assistant", "content": ""})],
        [chunk(delta) for delta in deltas],
        [chunk({}, reason), *_openai_ending(body, envelope, usage)],
    )


def completion(body, words, prompt_tokens, serial):
    envelope = {"id": f"cmpl-{serial}", "object": "text_completion", "created": 1, "model": body.get("model")}
    usage = _usage(prompt_tokens, len(words))

    def part(text, finish_reason=None):
        return {**envelope, "choices": [{"index": 0, "text": text, "finish_reason": finish_reason}]}

    return Answer(
        {**part("".join(words), "stop"), "usage": usage},
        tokens=[event(part(word)) for word in words],
        closing=[event(part("", "stop")), *_openai_ending(body, envelope, usage)],
    )


def response(body, words, prompt_tokens, serial):
    def named(kind, **fields):
        return event({"type": f"response.{kind}", "sequence_number": 0, **fields}, named=True)

    where = {"item_id": "item_1", "output_index": 0}
    if tool := _tool_name(body):
        item = {"type": "function_call", "call_id": "call_1", "name": tool, "arguments": TOOL_ARGUMENTS}
        tokens = [named("function_call_arguments.delta", **where, delta=letter) for letter in TOOL_ARGUMENTS]
    else:
        text = {"type": "output_text", "text": "".join(words), "annotations": []}
        item = {"type": "message", "role": "assistant", "content": [text]}
        tokens = [named("output_text.delta", **where, content_index=0, delta=word) for word in words]
    started = {"id": f"resp_{serial}", "object": "response", "created_at": 1, "model": body.get("model")}
    started["previous_response_id"] = body.get("previous_response_id")
    usage = {"input_tokens": prompt_tokens, "output_tokens": len(words)}
    whole = {**started, "status": "completed", "output": [{"id": "item_1", **item}], "usage": usage}
    opening = named("created", response={**started, "status": "in_progress", "output": []})
    return Answer(whole, [opening], tokens, [named("completed", response=whole)])


def message(body, words, prompt_tokens, serial):
    def named(kind, **fields):
        return event({"type": kind, **fields}, named=True)

    if tool := _tool_name(body):
        empty, reason = {"type": "tool_use", "id": "toolu_1", "name": tool, "input": {}}, "tool_use"
        block = {**empty, "input": json.loads(TOOL_ARGUMENTS)}
        deltas = [{"type": "input_json_delta", "partial_json": letter} for letter in TOOL_ARGUMENTS]
    else:
        empty, reason = {"type": "text", "text": ""}, "end_turn"
        block = {**empty, "text": "".join(words)}
        deltas = [{"type": "text_delta", "text": word} for word in words]
    envelope = {"id": f"msg_{serial}", "type": "message", "role": "assistant", "model": body.get("model")}
    usage = {"input_tokens": prompt_tokens, "output_tokens": len(words)}
    return Answer(
        {**envelope, "content": [block], "stop_reason": reason, "usage": usage},
        [
            named(
                "message_start", message={**envelope, "content": [], "usage": {**usage, "output_tokens": 0}}
            ),
            named("content_block_start", index=0, content_block=empty),
        ],
        [named("content_block_delta", index=0, delta=delta) for delta in deltas],
        [
            named("content_block_stop", index=0),
            named("message_delta", delta={"stop_reason": reason}, usage={"output_tokens": len(words)}),
            named("message_stop"),
        ],
    )


def embedding(body, words, prompt_tokens, serial):
    inputs = body["input"] if isinstance(body["input"], list) else [body["input"]]
    data = [{"object": "embedding", "index": n, "embedding": [0.5, -0.25]} for n in range(len(inputs))]
    return Answer(
        {"object": "list", "model": body.get("model"), "data": data, "usage": _usage(prompt_tokens, 0)}
    )


def other(body, words, prompt_tokens, serial):
    return Answer({"text": "".join(words)})


ANSWERS = {
    "/v1/chat/completions": chat,
    "/v1/completions": completion,
    "/v1/responses": response,
    "/v1/messages": message,
    "/v1/embeddings": embedding,
}


def error(dialect, status, text, in_stream=False):
    """An error in the dialect's own spelling."""
    if dialect == "sglang" and not in_stream:
        return {"object": "error", "message": text, "type": str(status), "param": None, "code": status}
    if dialect == "ollama":
        return {"error": {"message": text, "type": "api_error", "param": None, "code": None}}
    busy_type = {"sglang": "SERVICE_UNAVAILABLE", "llama-server": "unavailable_error"}
    kind = busy_type.get(dialect, "Service Unavailable") if status == 503 else "Error"
    return {"error": {"message": text, "type": kind, "param": None, "code": status}}


def aborted(received, words=()):
    """A `script`: what a vLLM that is stopping answers, behind a 200."""
    body = received.json
    answer = ANSWERS[received.path](body, words, 5, 0)

    def spoiled(data):
        for usual, instead in (
            (b'"finish_reason": "stop"', b'"finish_reason": "abort"'),
            (b'"stop_reason": "end_turn"', b'"stop_reason": null'),
            (b'"status": "completed"', b'"status": "cancelled"'),
        ):
            data = data.replace(usual, instead)
        return data

    if body.get("stream"):
        return [spoiled(each) for each in (*answer.opening, *answer.tokens, *answer.closing)]
    return 200, spoiled(json.dumps(answer.whole).encode())


def sglang_refusal(received):
    """A `script`: how SGLang says behind a stream's 200 that its queue is full."""
    text = "The request queue is full."
    if received.path == "/generate":
        reason = {"type": "abort", "message": text, "status_code": 503}
        return [event({"text": "", "meta_info": {"finish_reason": reason}}), DONE]
    opening = ANSWERS[received.path](received.json, [], 5, 0).opening
    if received.path == "/v1/responses":
        failed = {"status": "failed", "error": {"code": "server_error", "message": text}}
        return [*opening, event({"type": "response.failed", "response": failed}, named=True)]
    if received.path == "/v1/messages":
        return [
            *opening,
            event({"type": "error", "error": {"type": "api_error", "message": text}}, named=True),
        ]
    return [event(error("sglang", 503, text, in_stream=True)), DONE]
