"""The threads of one conversation, whose ids are a common prefix and a running number in hex."""

from collections.abc import Iterator

from appkit.core import history
from appkit.core.messages import Message
from appkit.core.store import ThreadStore
from appkit.stores.sql import database_of

NUMBER_DIGITS = 6
PIECE_CHARS = 250_000

# The `||` keeps the database from choosing the index by user, and reading all that user's threads.
_NEWEST = """SELECT id FROM threads WHERE id BETWEEN $1 AND $2 AND user_id || '' = $3
    ORDER BY id DESC LIMIT 1"""


def next_branch(prefix: str, newest: str | None) -> str:
    """The id that follows `newest`, or that of the conversation's first thread."""
    number = int(newest.removeprefix(prefix), 16) + 1 if newest else 0
    return f"{prefix}{number:0{NUMBER_DIGITS}x}"


async def newest_branch(
    store: ThreadStore, prefix: str, user_id: str, known: str | None = None
) -> str | None:
    """A store of the user's cannot search by prefix, so it is asked for one id after another.

    That starts at `known`, if it is one of the conversation's threads.
    """
    if database := database_of(store):
        first, last = next_branch(prefix, None), prefix + "f" * NUMBER_DIGITS
        rows = await database.read(_NEWEST, first, last, user_id)
        return rows[0][0] if rows else None
    newest = None
    if known and known.startswith(prefix) and await store.get(known, user_id):
        newest = known
    while thread := await store.get(next_branch(prefix, newest), user_id):
        newest = thread.id
    return newest


def in_pieces(messages: list[Message]) -> Iterator[list[Message]]:
    """Split the history that a branch copies into small commits, which delay nobody else."""
    start, room = 0, PIECE_CHARS
    for end, message in enumerate(messages, 1):
        room -= history.chars([message]) + 200
        if room <= 0 or end == len(messages):
            yield messages[start:end]
            start, room = end, PIECE_CHARS
