"""What a server prints once it can answer."""

import json
import shlex


def ready_line(base_url: str, model: str) -> str:
    body = {"model": model, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    curl = [
        "curl",
        f"{base_url}/v1/chat/completions",
        "-H",
        "Content-Type: application/json",
        "-d",
        json.dumps(body),
    ]
    return f"Ready at {base_url}. Try: {shlex.join(curl)}"
