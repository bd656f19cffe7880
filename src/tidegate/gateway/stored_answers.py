"""Which engine holds each stored response, and for whom."""

from collections import OrderedDict

from tidegate.core.settings import Tenant
from tidegate.gateway.keys import Caller
from tidegate.wire.errors import ApiError

MAX_IDS = 100_000
MAX_ID_LENGTH = 256


class StoredAnswers:
    def __init__(self) -> None:
        self._places: OrderedDict[str, tuple[str, str]] = OrderedDict()

    def add(self, answer_id: object, engine_name: str | None, tenant: Tenant) -> None:
        if isinstance(answer_id, str) and len(answer_id) <= MAX_ID_LENGTH and engine_name is not None:
            self._places[answer_id] = (engine_name, tenant.name)
            if len(self._places) > MAX_IDS:
                self._places.popitem(last=False)

    def engine_of(self, answer_id: str, caller: Caller) -> str | None:
        """`None` for an id that is too old, or that another replica saw."""
        engine_name, owner = self._places.get(answer_id, (None, caller.tenant.name))
        if caller.has_own_key and owner != caller.tenant.name:
            raise ApiError(404, "No stored response has this id.")
        return engine_name
