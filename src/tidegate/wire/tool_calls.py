"""Finds a call of one of the client's tools in an answer's bytes, without parsing them.

A quote inside a JSON string is escaped, so text that speaks of a tool call matches none of these.
"""

import re
from typing import NamedTuple


class ToolCalls(NamedTuple):
    marker: bytes  # stands in every match, and is far cheaper to look for
    pattern: re.Pattern[bytes]

    def are_in(self, data: bytes) -> bool:
        return data.find(self.marker) >= 0 and self.pattern.search(data) is not None


# The call itself counts too: Ollama, and a forced `tool_choice`, give "stop" as the reason.
IN_CHAT = ToolCalls(
    b'tool_calls"', re.compile(rb'"(?:tool_calls"\s*:\s*\[\s*\{|finish_reason"\s*:\s*"tool_calls")')
)
# Calls that the engine carries out itself, such as `web_search_call`, bring no next turn.
IN_RESPONSE = ToolCalls(
    b'_call"',
    re.compile(rb'"type"\s*:\s*"(?:function|custom_tool|(?:local_)?shell|apply_patch|computer)_call"'),
)
IN_MESSAGE = ToolCalls(b'"tool_use"', re.compile(rb'"(?:type|stop_reason)"\s*:\s*"tool_use"'))
