"""What can go wrong with a modelled engine, and for how long."""

import math
import re
from enum import StrEnum
from typing import NamedTuple

from tidegate.config.errors import ConfigError


class FaultKind(StrEnum):
    STALL = "stall"  # it computes nothing, and still answers probes
    DIE = "die"  # its requests and its cache are lost
    MUTE = "mute"  # its load reports stop, and go stale
    BUSY = "busy"  # it refuses new requests with a 503


class Fault(NamedTuple):
    kind: FaultKind
    engine_index: int
    from_s: float
    until_s: float = math.inf


_SECONDS = r"\d+(?:\.\d+)?"
_FAULT = re.compile(rf"({'|'.join(FaultKind)}):(\d+)@({_SECONDS})(?:\+({_SECONDS}))?")


def parse_fault(text: str) -> Fault:
    match = _FAULT.fullmatch(text)
    if match is None:
        raise ConfigError(
            f"fault {text!r}: write KIND:ENGINE@START or KIND:ENGINE@START+SECONDS, as in die:0@30+10. "
            f"The kinds are {', '.join(FaultKind)}, and engines count from 0"
        )
    kind, engine_index, from_s, lasts_s = match.groups()
    return Fault(FaultKind(kind), int(engine_index), float(from_s), float(from_s) + float(lasts_s or "inf"))
