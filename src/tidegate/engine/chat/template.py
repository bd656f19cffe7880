"""Puts tools, earlier calls and their results in the terms that a model's chat template knows."""

import json
from typing import Any

import regex

from tidegate.engine.chat.formats import FAMILIES, HERMES, PLAIN, CallFormat, short_id
from tidegate.engine.tokenizer import Tokenizer
from tidegate.wire.errors import ApiError

Json = dict[str, Any]

_PROBE_TOOL = {
    "name": "probe",
    "description": "PROBE_TOOL",
    "parameters": {
        "type": "object",
        "properties": {"word": {"type": "string", "description": "A word."}},
        "required": ["word"],
    },
}
_PROBE_CALL = {"name": "probe", "arguments": {"word": "PROBE_CALL"}}
_PROBE_MESSAGES: list[Json] = [
    {"role": "user", "content": "Go."},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "probe0001", "type": "function", "function": _PROBE_CALL}],
    },
    {"role": "tool", "content": "PROBE_RESULT", "tool_call_id": "probe0001", "name": "probe"},
]


class ChatTemplate:
    """Learns the model's format by having its template render a call. Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, parser: str | None) -> None:
        self._tokenizer = tokenizer
        try:
            text = tokenizer.render_chat(
                _PROBE_MESSAGES, {"tools": [{"type": "function", "function": _PROBE_TOOL}]}
            )
        except ApiError:
            text = ""
        named = [each for each in FAMILIES if each.parser == parser]
        candidates = [each for each in named or FAMILIES if _is_spelled_in(text, each)] + named
        self.knows_tools = bool(candidates) and all(
            word in text for word in ("PROBE_TOOL", "PROBE_CALL", "PROBE_RESULT")
        )
        self.call_format = next(iter(candidates), HERMES if HERMES.marker in text else PLAIN)

    def render(self, messages: list[Json], tools: list[Json], options: Json) -> str:
        if not self.knows_tools:
            return self._tokenizer.render_chat(_in_words(messages, tools, self.call_format), options)
        if self.call_format.has_one_call_a_message:
            messages = _with_one_call_a_message(messages)
        if self.call_format.has_short_ids:
            messages = [_with_short_ids(message) for message in messages]
        return self._tokenizer.render_chat(messages, options | {"tools": tools or None})


def _is_spelled_in(text: str, call_format: CallFormat) -> bool:
    if call_format.is_marker_optional:  # nothing but its very words tells it from other JSON
        call = call_format.spell([("probe", _dump(_PROBE_CALL["arguments"]))])
        return call.replace(" ", "") in text.replace(" ", "")
    return bool(regex.search(call_format.opening_pattern + call_format.head_pattern + r'\s*"word"', text))


def _with_short_ids(message: Json) -> Json:
    if "tool_calls" in message:
        calls = [call | {"id": short_id(call["id"])} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}
    if "tool_call_id" in message:
        return message | {"tool_call_id": short_id(message["tool_call_id"])}
    return message


def _with_one_call_a_message(messages: list[Json]) -> list[Json]:
    """Parallel calls become turns, each followed by its result."""
    turns: list[list[Json]] = []
    turn_of_call: dict[str | None, list[Json]] = {}
    for message in messages:
        if "tool_calls" in message:
            for number, call in enumerate(message["tool_calls"]):
                turns.append([message | {"tool_calls": [call]} | ({"content": ""} if number else {})])
                turn_of_call[call["id"]] = turns[-1]
        elif turn := turn_of_call.pop(message.get("tool_call_id"), None):
            turn.append(message)
        else:
            turns.append([message])
    return [message for turn in turns for message in turn]


def _in_words(messages: list[Json], tools: list[Json], call_format: CallFormat) -> list[Json]:
    """For a template that knows no tools. It adds no message, as many demand that the roles alternate."""
    turns: list[tuple[Json, list[str]]] = []
    follows_result = False
    for message in messages:
        is_result, texts = message["role"] == "tool", [message["content"]]
        if is_result:
            texts = [f"Result of {message.get('name', 'the call')}: {message['content']}"]
            message = {"role": "user"}
        elif functions := [call["function"] for call in message.get("tool_calls", ())]:
            texts.append(call_format.spell([(each["name"], _dump(each["arguments"])) for each in functions]))
            message = {"role": message["role"]}
        if follows_result and message["role"] == "user":
            turns[-1][1].extend(texts)
        else:
            turns.append((message, texts))
        follows_result = is_result
    if tools:
        listing = "\n".join(_dump(tool["function"]) for tool in tools)
        example = call_format.spell([("TOOL", '{"PARAMETER": VALUE}')])
        turns[0][1].insert(0, f"You can use these tools:\n{listing}\nTo use one, answer with:\n{example}\n")
    elif follows_result:
        turns[-1][1].append("Now answer me in plain words.")  # or a small model writes its call again
    return [message | {"content": "\n".join(filter(None, texts))} for message, texts in turns]


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
