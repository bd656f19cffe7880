"""One turn of a coding agent, and its hold on a cache afterwards."""

from collections.abc import Sequence

from msgspec import Struct

from tidegate.core.types.order import Level
from tidegate.core.types.request import Tenant


class Turn(Struct, frozen=True, array_like=True):
    """All that sessions need to know of a request, whichever replica has it."""

    model: str
    tenant: Tenant
    level: Level
    session: str | None
    blocks: Sequence[int]
    block_tokens: float


class Claim(Struct, gc=False):
    """A history is in use, or is expected back. Until then, cold turns do not evict it."""

    tenant: Tenant
    level: Level
    until_s: float
    used_s: float
