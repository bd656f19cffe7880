"""The limits on what clients may send, and on the memory that their bodies take before the queue."""

from msgspec import Struct

from tidegate.wire.errors import ApiError


class InputLimits(Struct, frozen=True, kw_only=True):
    max_connections: int
    max_header_bytes: int
    max_body_bytes: int
    client_timeout_s: float
    takes_uploads: bool = False  # their route has a limit of its own


class ByteBudget:
    """Owns the count of bytes in bodies that are being received or measured."""

    def __init__(self, max_bytes: int, refusal: ApiError) -> None:
        self.used_bytes = 0
        self.configure(max_bytes, refusal)

    def configure(self, max_bytes: int, refusal: ApiError) -> None:
        self._max_bytes, self._refusal = max_bytes, refusal

    def refusal(self) -> ApiError | None:
        """The answer to a body that comes while the budget is spent."""
        return ApiError(*self._refusal.args) if self.used_bytes > self._max_bytes else None

    def take(self, size_bytes: int) -> None:
        self.used_bytes += size_bytes

    def give_back(self, size_bytes: int) -> None:
        self.used_bytes -= size_bytes
