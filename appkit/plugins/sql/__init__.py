"""The check that a model's SQL only reads."""

import threading
from collections.abc import Iterator

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.shares import UserSemaphores
from appkit.errors import ToolError
from appkit.plugins.sql.classifier import check_read_only
from appkit.plugins.sql.lexer import Dialect, Violation, outline

__all__ = ["MAX_SQL_CHARS", "Dialect", "require_read_only"]

MAX_SQL_CHARS = 100_000
QUICK_CHARS = 300  # which take half a millisecond at most, and need no thread
TOKENS_BETWEEN_PAUSES = 500  # about half a millisecond
PAUSE_SECONDS = 0.001

_threads = UserSemaphores(1)  # more would only take turns, and slow the event loop while they did


async def require_read_only(sql: str, dialect: Dialect, user_id: str) -> None:
    """Raise a `ToolError` that says what to change, unless `sql` is one statement that reads."""
    given_up = threading.Event()
    tokens = _giving_way(outline(sql, dialect), given_up)
    try:
        if len(sql) > MAX_SQL_CHARS:
            raise Violation(
                f"the query has {len(sql):,} characters. Shorten it to {MAX_SQL_CHARS:,} or fewer."
            )
        if len(sql) <= QUICK_CHARS:
            return check_read_only(tokens, dialect)
        async with _threads.of(user_id):
            await in_thread(check_read_only, tokens, dialect)
    except Violation as violation:
        raise ToolError(f"SQL read-only policy violation: {violation}") from None
    finally:
        given_up.set()


def _giving_way(tokens: Iterator[str], given_up: threading.Event) -> Iterator[str]:
    """Pause between tokens. A thread that never pauses halves the speed of the event loop."""
    for count, token in enumerate(tokens, 1):
        if count % TOKENS_BETWEEN_PAUSES == 0:
            given_up.wait(PAUSE_SECONDS)
        if given_up.is_set():
            return
        yield token
