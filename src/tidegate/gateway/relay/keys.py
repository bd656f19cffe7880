"""Who is calling. Where tenants have keys, the key decides; otherwise the client names itself."""

import hashlib
import hmac
from functools import lru_cache
from typing import NamedTuple

from tidegate.config.core_settings import core_tenant
from tidegate.config.secrets import key_digest
from tidegate.config.serve import ServeConfig, TenantConfig
from tidegate.core.types.request import Tenant
from tidegate.gateway.http.messages import header_text
from tidegate.wire.errors import ApiError

Headers = dict[bytes, bytes]


class Caller(NamedTuple):
    tenant: Tenant
    config: TenantConfig | None = None
    user_header: bytes | None = None
    key_digests: tuple[bytes, ...] = ()  # of its tenant's own keys, if it is known by one


class Keyring:
    """Owns the digests of all keys, and the tenant of each."""

    def __init__(self, config: ServeConfig) -> None:
        self.configure(config)

    def configure(self, config: ServeConfig) -> None:
        self._user_header = _header_name(config.user_header)
        self._by_name = {name: self._caller(name, tenant) for name, tenant in config.tenants.items()}
        self._by_digest = {
            key_digest(key): self._by_name[name]
            for name, tenant in config.tenants.items()
            for key in tenant.keys
        }
        self._shared_digest = key_digest(config.api_key) if config.api_key else None
        self._admin_digest = key_digest(config.admin_key) if config.admin_key else None
        # Beside tenants with keys, the shared key is one more tenant and can claim to be no other.
        default = self._by_name.get("default") or self._caller("default", TenantConfig())
        self._default = default._replace(key_digests=(*default.key_digests, self._shared_digest or b""))
        self.guards_clients = bool(self._by_digest or self._shared_digest)

    def identify(self, headers: Headers, address: str) -> Caller:
        if self.guards_clients:
            # Only digests are compared, so the time taken says nothing about a key.
            digest = _presented_digest(headers)
            if (caller := self._by_digest.get(digest)) is not None:
                return caller
            if not _matches(digest, self._shared_digest):
                raise _unauthorized("a valid API key")
            if self._by_digest:
                return self._default
        claimed = headers.get(b"x-tenant-id")
        name = header_text(claimed) if claimed else address
        return self._by_name.get(name) or _stranger(name, self._user_header)

    def check_upload(self, headers: Headers) -> None:
        """Check the key before a large body is read, so that strangers cannot fill our memory."""
        if self.guards_clients and not _matches(_presented_digest(headers), self._admin_digest):
            self.identify(headers, "")

    def check_admin(self, headers: Headers, changes: bool) -> None:
        """Changing always needs the admin key. Looking needs it once any key is set."""
        if self._admin_digest is None:
            if changes or self.guards_clients:
                raise ApiError(403, "This route is off until an admin key is set with --admin-key.")
        elif not _matches(_presented_digest(headers), self._admin_digest):
            raise _unauthorized("the admin key")

    def _caller(self, name: str, config: TenantConfig) -> Caller:
        user_header = _header_name(config.user_header) or self._user_header
        return Caller(core_tenant(name, config), config, user_header, tuple(map(key_digest, config.keys)))


@lru_cache(maxsize=4096)
def _stranger(name: str, user_header: bytes | None) -> Caller:
    return Caller(Tenant(name=name), None, user_header)


def _header_name(name: str | None) -> bytes | None:
    return name.lower().encode() if name else None


def _presented_digest(headers: Headers) -> bytes:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    key = token if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
    return hashlib.sha256(key.strip()).digest()


def _matches(presented: bytes, stored: bytes | None) -> bool:
    return stored is not None and hmac.compare_digest(presented, stored)


def _unauthorized(what: str) -> ApiError:
    return ApiError(401, f"Send {what}, as a Bearer token or in `x-api-key`.")
