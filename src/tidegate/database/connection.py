"""One database, SQLite or PostgreSQL, behind the same few calls."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import sqlalchemy
from sqlalchemy import Connection, Table, event, exc, text
from sqlalchemy.dialects import postgresql, sqlite

from tidegate.config.errors import ConfigError
from tidegate.database import schema

MAX_CONNECTIONS = 16
LOCK_WAIT_S = 10
MIGRATION_LOCK = 0x7469646567617465
# A server that has vanished is noticed, where the URL does not say otherwise.
_POSTGRESQL_OPTIONS = {"connect_timeout": "5", "keepalives_idle": "10", "tcp_user_timeout": "30000"}
_SQLITE_PRAGMAS = ("journal_mode = wal", "synchronous = normal", f"journal_size_limit = {64 * 2**20}")


class DatabaseError(Exception):
    """It is gone, full, locked or otherwise of no use just now. The message holds no data and no password."""


class Database:
    """Owns the pool of connections. It connects, and brings the schema up to date, on first use."""

    def __init__(self, url: str) -> None:
        try:
            parts = sqlalchemy.make_url(url)
        except (exc.ArgumentError, ValueError):
            raise ConfigError("database: the URL cannot be read. Percent-encode its password.") from None
        self.path: Path | None = None
        if parts.drivername == "sqlite":
            self.path = Path(parts.database or "").expanduser()
            parts = parts.set(database=str(self.path), query={"timeout": str(LOCK_WAIT_S)})
        else:
            parts = parts.set(drivername="postgresql+psycopg", query=_POSTGRESQL_OPTIONS | dict(parts.query))
        self._engine = sqlalchemy.create_engine(
            parts, pool_size=4, max_overflow=MAX_CONNECTIONS - 4, pool_pre_ping=self.path is None
        )
        # SQLite has one writer, and lets the others poll. A lock serves our own threads sooner.
        self._one_writer: AbstractContextManager[Any] = threading.Lock() if self.path else nullcontext()
        self._migrating, self._is_current = threading.Lock(), False
        if self.path is not None:
            event.listen(self._engine, "connect", _set_pragmas)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        self.migrate()
        with _translated(), self._engine.connect() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction."""
        self.migrate()
        with self._one_writer, _translated(), self._engine.begin() as connection:
            if self.path is not None:
                connection.exec_driver_sql("begin immediate")
            yield connection

    def upsert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        return sqlite.insert(table) if self.path else postgresql.insert(table)

    def migrate(self) -> None:
        """Raises `ConfigError` if the schema is a later release's."""
        if self._is_current:
            return
        with self._migrating, _translated():
            if self.path is not None and not self.path.exists():
                os.close(os.open(self.path, os.O_CREAT, 0o600))  # batches hold prompts
            with self._engine.begin() as connection:
                if _version(connection) != schema.VERSION:
                    self._upgrade(connection)
            self._is_current = True

    def close(self) -> None:
        self._engine.dispose()

    def _upgrade(self, connection: Connection) -> None:
        from alembic import command, config, util  # slow to import, and rarely needed

        # Replicas that start together take turns.
        lock = "begin immediate" if self.path else f"select pg_advisory_xact_lock({MIGRATION_LOCK})"
        connection.exec_driver_sql(lock)
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", "tidegate.database:migrations")
        try:
            command.upgrade(settings, "head")
        except util.CommandError:
            raise ConfigError(
                f"database: its schema has the version {_version(connection)!r}, and this release knows "
                f"only up to {schema.VERSION!r}. Use a later release, or a database of its own."
            ) from None


def storable(name: str, limit: int = 200) -> str:
    """PostgreSQL takes no NUL in text, and no long key in an index."""
    return name[:limit].replace("\0", "\N{REPLACEMENT CHARACTER}")


def _version(connection: Connection) -> str | None:
    if not sqlalchemy.inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(text("select version_num from alembic_version"))  # type: ignore[no-any-return]


def _set_pragmas(connection: Any, _: object) -> None:
    for pragma in _SQLITE_PRAGMAS:
        connection.execute(f"pragma {pragma}")


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (exc.DBAPIError, exc.TimeoutError, OSError) as error:
        cause = error.orig if isinstance(error, exc.DBAPIError) else error
        raise DatabaseError(str(cause).partition("\n")[0]) from None
