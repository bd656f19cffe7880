"""Small templates that demand what each family's real ones do, and a model that tries to say a script."""

import json
from dataclasses import dataclass, replace

import torch
from tokenizers import AddedToken

from tests.engine.support import TEMPLATE, byte_tokenizer, load, save_tiny_model
from tidegate.engine.model.sampler import sample

VOCAB_SIZE, EOS = 272, 256


@dataclass(frozen=True)
class Family:
    calls: str
    """Jinja for the calls of the message `m`."""
    script: str
    """`CALLS`, as a model of the family writes them."""
    markers: tuple[str, ...] = ()
    are_special: bool = True
    result: str = "{{ m.content }}"

    @property
    def made(self):
        """The calls that come of the script. A model with no format of its own makes one at a time."""
        return CALLS if self.calls else CALLS[:1]

    @property
    def template(self):
        if not self.calls:
            return TEMPLATE
        return (
            "{% if tools is not none %}tools: {{ tools | tojson }}\n{% endif %}"
            "{% for m in messages %}{{ m.role }}: {% if 'tool_calls' in m %}"
            + self.calls
            + "{% elif m.role == 'tool' %}"
            + self.result
            + "{% else %}{{ '' + m.content }}{% endif %}{{ '\n' }}{% endfor %}bot:{{ opening }}"
        )


def nine(call_id):
    return "{% if " + call_id + " | length != 9 %}{{ raise_exception('a bad id') }}{% endif %}"


PARIS, NOTE = '{"city": "Paris"}', r'{"text": "é🌊 \"}</tool_call>\\", "tags": [{"a": {}}]}'
CALLS = [("weather", json.loads(PARIS)), ("note", json.loads(NOTE))]
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}
    for name, parameters in {
        "weather": {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]},
        "note": {"type": "object"},
    }.items()
]
FIRST, SECOND = f'{{"name": "weather", "arguments": {PARIS}}}', f'{{"name": "note", "arguments": {NOTE}}}'
EACH = "{% for c in m.tool_calls %}"
HERMES = Family(
    EACH + "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}",
    f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>",
    ("<tool_call>", "</tool_call>", "<think>", "</think>"),
    are_special=False,
)
FAMILIES = {
    "qwen": HERMES,
    "hermes, spelled out": replace(HERMES, markers=()),
    "llama": Family(
        "{% if m.tool_calls | length != 1 %}{{ raise_exception('one call only') }}{% endif %}"
        + EACH
        + '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}{% endfor %}',
        f"<|python_tag|>{FIRST}; {SECOND}".replace("arguments", "parameters"),
        ("<|python_tag|>",),
    ),
    "mistral list": Family(
        "[TOOL_CALLS] [" + EACH + nine("c.id") + "{{ c.function | tojson }}#{{ c.id }}{% endfor %}]",
        f"[TOOL_CALLS] [{FIRST}, {SECOND}]",
        ("[TOOL_CALLS]",),
        result=nine("m.tool_call_id") + "{{ m.content }}#{{ m.tool_call_id }}",
    ),
    "mistral args": Family(
        EACH + nine("c.id") + "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
        "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
        f"[TOOL_CALLS]weather[ARGS]{PARIS}[TOOL_CALLS]note[ARGS]{NOTE}",
        ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<think>", "</think>"),
        result=nine("m.tool_call_id") + "{{ m.content }}#{{ m.tool_call_id }}",
    ),
    "none": Family("", f"{FIRST}\n{SECOND}"),
}


def load_family(family, folder, **options):
    save_tiny_model(folder, vocab_size=VOCAB_SIZE)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([AddedToken(marker, special=family.are_special) for marker in family.markers])
    tokenizer.chat_template = family.template
    tokenizer.save_pretrained(folder)
    return load(folder, dtype="float32", **options)


def recite(served, script):
    """From now on the model likes best what `script` has next, or the end. The real sampler still chooses."""
    model = served.engine.model
    # Within a string, a model spells a marker out.
    before, inner, after = script.partition("tool_call>\\")
    wanted = model.tokenizer.encode(before, False) + model.tokenizer.encode(inner + after, False)

    def run(spans):
        states = [span.sampling for span in spans if span.sampling]
        logits = torch.zeros(len(states), VOCAB_SIZE)
        logits[:, EOS] = 50
        logits[:, model.tokenizer.encode('}]"', False)] = 25
        for row, state in enumerate(states):
            logits[row, wanted[state.output_counts.total() :][:1]] = 100
        return sample(logits, states) if states else []

    served.engine.model = replace(model, run=run)
