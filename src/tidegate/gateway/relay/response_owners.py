"""Which engine holds each stored response, and for whom."""

from tidegate.core.types.lru import Lru
from tidegate.core.types.request import Tenant
from tidegate.gateway.relay.keys import Caller
from tidegate.wire.errors import ApiError

MAX_IDS = 100_000
MAX_ID_LENGTH = 256


class ResponseOwners:
    """Owns the engine and the tenant of each recent id."""

    def __init__(self) -> None:
        self._places: Lru[str, tuple[str, str]] = Lru(MAX_IDS)

    def add(self, answer_id: object, engine_name: str, tenant: Tenant) -> None:
        if isinstance(answer_id, str) and len(answer_id) <= MAX_ID_LENGTH:
            self._places.put(answer_id, (engine_name, tenant.name))

    def engine_of(self, answer_id: str, caller: Caller) -> str | None:
        """`None` for an id that is too old, or that another replica saw."""
        engine_name, owner = self._places.get(answer_id, (None, caller.tenant.name))
        if caller.has_own_key and owner != caller.tenant.name:
            raise ApiError(404, "No stored response has this id.")
        return engine_name
