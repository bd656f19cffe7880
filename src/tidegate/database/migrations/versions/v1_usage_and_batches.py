"""Usage, files and batches."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    counts = "requests completed cancelled invalid failed refused prompt_tokens cached_tokens output_tokens"
    op.create_table(
        "usage",
        Column("span", Text, primary_key=True),
        Column("start_hour", Integer, primary_key=True),
        *(Column(name, Text, primary_key=True) for name in ("tenant", "user", "key", "model")),
        Column("last_hour", Integer, nullable=False),
        *(Column(name, BigInteger, nullable=False) for name in counts.split()),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "spending",
        Column("day_hour", Integer, primary_key=True),
        Column("is_provider", Boolean, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("tokens", BigInteger, nullable=False),
    )
    op.create_table(
        "usage_writers",
        Column("id", Text, primary_key=True),
        Column("serial", BigInteger, nullable=False),
        Column("written_s", Double, nullable=False),
    )
    op.create_table(
        "files",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False, index=True),
        Column("by_key", Boolean, nullable=False),
        Column("name", Text, nullable=False),
        Column("purpose", Text, nullable=False),
        Column("bytes", BigInteger, nullable=False),
        Column("is_whole", Boolean, nullable=False),
        Column("created_s", Double, nullable=False),
        Column("expires_s", Double, nullable=False, index=True),
    )
    op.create_table(
        "file_chunks",
        Column("file_id", Text, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("data", LargeBinary, nullable=False),
    )
    op.create_table(
        "batches",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False, index=True),
        Column("by_key", Boolean, nullable=False),
        *(Column(name, Text, nullable=False) for name in ("key", "user", "endpoint", "completion_window")),
        Column("input_file_id", Text, nullable=False),
        Column("bytes", BigInteger, nullable=False),
        Column("labels", JSON),
        Column("output_life_s", Double, nullable=False),
        Column("status", Text, nullable=False),
        Column("errors", JSON),
        *(Column(name, Integer, nullable=False) for name in ("total", "completed", "failed")),
        Column("output_file_id", Text),
        Column("error_file_id", Text),
        Column("created_s", Double, nullable=False),
        Column("expires_s", Double, nullable=False),
        *(Column(name, Double) for name in ("in_progress_s", "finalizing_s", "cancelling_s", "expired_s")),
        Column("ended_s", Double, index=True),
        Column("needs_work", Boolean, nullable=False, index=True),
        Column("owner", Text),
        Column("leased_until_s", Double, nullable=False),
    )
    op.create_table(
        "batch_lines",
        Column("batch_id", Text, primary_key=True),
        Column("place", LargeBinary, primary_key=True),
        Column("number", Integer, nullable=False),
        Column("custom_id", LargeBinary, nullable=False),
        Column("model", LargeBinary, nullable=False),
        Column("data", LargeBinary, nullable=False),
    )
    op.create_table(
        "batch_results",
        Column("batch_id", Text, primary_key=True),
        Column("is_success", Boolean, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("data", LargeBinary, nullable=False),
    )
