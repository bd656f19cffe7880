"""Reading, measuring and editing request bodies."""

import json
from random import Random

import pytest

from tests.wire.support import JSON_TOKENS, ODD_VALUES, confuse, damage, encode
from tidegate.wire import apis
from tidegate.wire.edits import edit
from tidegate.wire.errors import ApiError
from tidegate.wire.requests.body import outline, read_fields
from tidegate.wire.requests.prompts import measure

NAMES = ("prompt", "tools", "kv_transfer_params", "extra", 'a"b', "é", "")
PARTS = [{"type": "text", "text": "高潮 " * 200}, {"type": "image_url", "image_url": {"url": "data:,AAAA"}}]
BODIES = [
    {"model": "m", "messages": [{"role": "user", "content": PARTS}], "tools": [{"name": "f"}], "n": 2},
    {"prompt": [[1, 2, 3], [4]], "input": ["a", "b"], "stream": True, "max_tokens": 5, "priority": -1},
    {"prompt": [1, 2, "x"], "input": [{"role": "user", "content": "a"}], "stream_options": {"a": True}},
    {"messages": [{"content": "a", "images": ["AAAA"]}], "text": "a", "query": "b", "documents": ["c"]},
]


def test_an_edit_keeps_the_order_and_every_other_values_bytes():
    for seed in range(500):
        rng = Random(seed)
        names, changed = (rng.sample(NAMES, rng.randint(0, len(NAMES))) for _ in range(2))
        values = {name: encode(confuse(rng.choice([*BODIES, *ODD_VALUES]), rng), rng) for name in names}
        body = b" { %b }\n" % b" ,\n".join(b"%b : %b" % (encode(name, rng), values[name]) for name in names)
        changes = {name: rng.choice((None, b"1.50")) for name in changed}
        kept = {
            json.dumps(name, ensure_ascii=False).encode(): raw for name, raw in (values | changes).items()
        }
        expected = b"{%b}" % b",".join(b"%b:%b" % pair for pair in kept.items() if pair[1])
        assert b"".join(edit(body, changes)) == expected, seed
        assert b"".join(edit(body, changes, outline(apis.COMPLETIONS, b"", body)[1])) == expected, seed


@pytest.mark.parametrize(
    "api", dict.fromkeys(apis.QUEUED.values()), ids=lambda api: "-".join(api.prompt_fields)
)
def test_a_damaged_body_is_read_or_gets_a_400(api):
    read = 0
    for seed in range(800):
        rng = Random(seed)
        body = encode(confuse(rng.choice(BODIES), rng), rng)
        if seed % 2:
            body = damage(body, rng, JSON_TOKENS)
        try:
            fields = read_fields(api, body)
            prompt = measure(api, fields, "m")
            spans = outline(api, b"", body)[1]
        except ApiError as error:
            assert error.status == 400 and json.loads(error.openai_body()), seed
            continue
        read += 1
        assert prompt.prompts >= 1 and 0 <= prompt.longest_share <= 1, seed
        if api.is_json:
            edited = b"".join(edit(body, {"model": b'"other"'}))
            assert edited == b"".join(edit(body, {"model": b'"other"'}, spans)), seed
            assert read_fields(api, edited).model == "other", seed
    assert 100 < read < 800 or not api.is_json


def test_prefix_hashes_are_those_of_the_first_release():
    """Replicas of different releases share them."""
    system = {"role": "system", "content": "high tide\n" * 150}
    user = {"role": "user", "content": "高潮 🌊" * 150}
    for escapes in (True, False):
        body = json.dumps({"messages": [system, user]}, ensure_ascii=escapes).encode()
        size = measure(apis.CHAT, read_fields(apis.CHAT, body), "m")
        assert size.text_bytes == 3163
        assert size.blocks == [9835465810129574689, 15113427789909521350, 15610108852240911101]
