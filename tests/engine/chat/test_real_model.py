"""The real small model, over schemas of every kind."""

import asyncio
import json
from collections import Counter

import jsonschema

from tests.engine.support import REAL_MODEL, load, serve


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


WORD, DIGIT = {"type": "string", "maxLength": 8}, {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    {"type": "boolean"},
    {"enum": ["red", "é🌊", 3, None]},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 50, "multipleOf": 5},
    {"type": "number", "minimum": 0.5, "maximum": 2.5},
    {"type": "string", "minLength": 3, "maxLength": 12},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"},
    {"type": "string", "format": "date"},
    {"type": ["integer", "null"]},
    {"type": "array", "items": DIGIT, "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    {"type": "object"},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 1},
    record(name={"type": "string"}),
    record(name=WORD, age=DIGIT),
    record(name=WORD, age=DIGIT) | {"required": []},
    record(pet=record(kind={"const": "cat"})),
    {"anyOf": [record(error=WORD), record(ok={"type": "boolean"})]},
    {"oneOf": [WORD, DIGIT]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    {"$ref": "#/$defs/link", "$defs": {"link": record(next={"anyOf": [{"$ref": "#/$defs/link"}, DIGIT]})}},
]


async def test_200_answers_keep_their_schemas():
    async def ask(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        answer = await served.chat(
            [{"role": "user", "content": "Answer in JSON."}],
            seed=seed,
            max_tokens=20,
            response_format={"type": "json_schema", "json_schema": {"name": "it", "schema": schema}},
        )
        (choice,) = answer.choices
        if choice.finish_reason != "length":
            jsonschema.validate(
                json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker()
            )
        return choice.finish_reason

    async with serve(load(REAL_MODEL, max_num_seqs=50)) as served:
        reasons = Counter(await asyncio.gather(*map(ask, range(200))))
    assert reasons.keys() <= {"stop", "length"} and reasons["stop"] >= 150
