"""The versions of the schema, for Alembic. A released one never changes: a change gets a new one."""
