"""What the formats share: the names of their fields, and a line before its time is understood."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from tidegate.config.errors import ConfigError
from tidegate.sim.traces.rows import DEFAULT_TENANT, Row

TimeUnit = Literal["s", "ms", "us", "ns", "days"]
Tokens = Annotated[int, Meta(ge=0, le=10**8)]

# Names are in lower case here, without spaces or punctuation.
_UNIT_WORDS: dict[TimeUnit | None, tuple[str, ...]] = {
    None: ("", "utc"),
    "s": ("s", "sec", "secs", "seconds"),
    "ms": ("ms", "msec", "millis", "milliseconds"),
    "us": ("us", "\u03bcs", "usec", "micros", "microseconds"),
    "ns": ("ns", "nanos", "nanoseconds"),
}
_USUAL_TIMES = ("timestamp", "time", "arrival", "arrivaltime", "datetime")
_OTHER_TIMES = ("arrivedat", "arrivaltimestamp", "requesttime", "starttime", "createdat", "created", "ts")
_TIME_UNITS = {
    name + word: unit
    for name in (*_USUAL_TIMES, *_OTHER_TIMES)
    for unit, words in _UNIT_WORDS.items()
    for word in words
}
# A public format is known by its name for the prompt: Mooncake's, and BurstGPT's.
_CUSTOMARY_UNITS: dict[str, TimeUnit] = {"inputlength": "ms", "requesttokens": "s"}


def _lengths(*nouns: str) -> list[str]:
    forms = ("{}tokens", "{}toks", "{}length", "{}len", "{}tokencount", "num{}tokens", "n{}tokens")
    return [form.format(noun) for noun in nouns for form in forms]


# These count only in a file that has no usual name for the field. Beside one, they are extra columns.
_OTHER_FIELDS = {
    **dict.fromkeys(_TIME_UNITS, "time"),
    **dict.fromkeys((*_lengths("input", "prompt", "context", "request", "prefill"), "isl"), "prompt_tokens"),
    **dict.fromkeys(
        (*_lengths("output", "generated", "completion", "response", "decode"), "osl"), "output_tokens"
    ),
}
_USUAL_FIELDS = {
    **{name + word: "time" for name in _USUAL_TIMES for word in ("", "utc", "s", "seconds", "ms")},
    **dict.fromkeys(("inputlength", "contexttokens", "prompttokens", "inputtokens"), "prompt_tokens"),
    **dict.fromkeys(("outputlength", "generatedtokens", "outputtokens", "completiontokens"), "output_tokens"),
    "hashids": "blocks",
    "tenant": "tenant",
    "priority": "priority",
    "stream": "stream",
    "batch": "batch",
}
REQUIRED = {
    "time": "`timestamp`",
    "prompt_tokens": "`input_length` or `ContextTokens`",
    "output_tokens": "`output_length` or `GeneratedTokens`",
}


class LineError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


class HoldsSessionsError(ConfigError):
    """A file of sessions was read as a trace of requests."""


class Entry(NamedTuple):
    line: int
    stamp: str | float  # as it is written
    unit: TimeUnit | None  # of a number, if its field's name says
    row: Row
    customary_unit: TimeUnit | None = None  # of its format, which a file may not keep to


class LineFields(Struct):
    time: str | float
    prompt_tokens: Tokens
    output_tokens: Tokens
    blocks: tuple[Annotated[int, Meta(ge=0)], ...] = ()
    tenant: str | int = DEFAULT_TENANT
    priority: int = 0
    stream: bool = True
    batch: bool = False


class Columns:
    """Which of a file's names holds each field."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names: dict[str, str] = {}
        self.repeated: tuple[str, str] | None = None
        bare = [(bare_name(name), name) for name in names]
        usual = [(_USUAL_FIELDS[key], name) for key, name in bare if key in _USUAL_FIELDS]
        others = [(_OTHER_FIELDS[key], name) for key, name in bare if key in _OTHER_FIELDS]
        for field, name in usual + [(field, name) for field, name in others if field not in dict(usual)]:
            if field in self.names:
                self.repeated = (self.names[field], name)
            self.names[field] = name
        self.missing = [hint for field, hint in REQUIRED.items() if field not in self.names]
        self._unit = _TIME_UNITS.get(bare_name(self.names.get("time", "")))
        self._customary_unit = _CUSTOMARY_UNITS.get(bare_name(self.names.get("prompt_tokens", "")))

    def check(self, line: int) -> None:
        if self.missing:
            raise LineError(line, f"a trace needs {', and '.join(self.missing)}")
        if self.repeated:
            raise LineError(
                line, "both {!r} and {!r} could hold the same field. Remove one".format(*self.repeated)
            )

    def entry(self, line: int, values: dict[str, Any]) -> Entry:
        """`values` are by field."""
        try:
            fields = msgspec.convert(values, LineFields, strict=False)
        except msgspec.ValidationError as error:
            cause, _, path = str(error).partition(" - at `$.")
            field = re.split(r"[\[`]", path)[0]
            if field not in values:
                empty = next(self.names[field] for field in REQUIRED if field not in values)
                raise LineError(line, f"{empty!r} has no value") from None
            raise LineError(line, f"{self.names[field]!r} is {values[field]!r:.60}. {cause}") from None
        row = Row(
            arrival_s=0.0,
            prompt_tokens=max(1, fields.prompt_tokens),
            output_tokens=max(1, fields.output_tokens),
            blocks=fields.blocks,
            tenant=str(fields.tenant),
            priority=fields.priority,
            stream=fields.stream,
            batch=fields.batch,
        )
        return Entry(line, fields.time, self._unit, row, self._customary_unit)


def bare_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
