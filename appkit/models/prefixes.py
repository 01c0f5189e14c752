"""Caches the JSON of a thread's earlier turns, which every request repeats."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from appkit.core.messages import Message
from appkit.core.model import ModelRequest
from appkit.core.recent import RecentPerThread

MIN_MESSAGES = 20  # fewer are encoded in about the time that it takes to look them up
MAX_BYTES = 16 << 20
KEEP_SECONDS = 900

Encode = Callable[[Sequence[Message]], Iterable[Any]]


class _Prefix(NamedTuple):
    form: object
    messages: list[Message]
    items: bytes  # their JSON, with commas between


_prefixes = RecentPerThread[_Prefix](MAX_BYTES, KEEP_SECONDS)


def encoded(request: ModelRequest, form: object, encode: Encode) -> list[Any]:
    """Encode a request's messages as items of a JSON list.

    `form` must hold everything else that `encode` depends on, since it is part of the cache's key.
    """
    if len(request.messages) < MIN_MESSAGES or request.files:
        return [*encode(request.messages)]
    messages = [*request.messages]
    end = next((at for at in reversed(range(len(messages))) if messages[at].role == "user"), 0)
    known = _prefixes.get(messages[0].id)
    if not (known and known.form == form and known.messages == messages[: len(known.messages)]):
        known = _Prefix(form, [], b"")
    if len(known.messages) < end:
        more = msgspec.json.encode([*encode(messages[len(known.messages) : end])])[1:-1]
        known = _Prefix(form, messages[:end], b",".join(filter(None, (known.items, more))))
        _prefixes.keep(messages[0].id, known, 2 * len(known.items))  # the messages count too
    earlier = [msgspec.Raw(known.items)] if known.items else []
    return [*earlier, *encode(messages[len(known.messages) :])]
