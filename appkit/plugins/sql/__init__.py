"""The check that a model's SQL only reads."""

from appkit.core.errors import ToolError
from appkit.core.threads import in_thread
from appkit.plugins.sql.lexer import Dialect, Violation

__all__ = ["MAX_SQL_CHARS", "Dialect", "require_read_only"]

MAX_SQL_CHARS = 100_000


async def require_read_only(sql: str, dialect: Dialect) -> None:
    """Raise a `ToolError` that says what to change, unless `sql` is one statement that reads."""
    try:
        await in_thread(_check, sql, dialect)
    except Violation as violation:
        raise ToolError(f"SQL read-only policy violation: {violation}") from None


def _check(sql: str, dialect: Dialect) -> None:
    from appkit.plugins.sql.classifier import check_read_only  # Imports sqlglot, which is slow.

    if len(sql) > MAX_SQL_CHARS:
        raise Violation(
            f"the query has {len(sql):,} characters. Shorten it to {MAX_SQL_CHARS:,} or fewer."
        )
    check_read_only(sql, dialect)
