"""The shared copy of a run's events."""

from collections.abc import Sequence

import msgspec

from appkit.core.events import Event

_batch = msgspec.json.Decoder(list[Event])


def encode(events: Sequence[Event]) -> str | None:
    return msgspec.json.encode(events).decode() if events else None


def unread(upto: int, text: str, read: int) -> list[Event]:
    """The events of a stored batch that come after the run's first `read`."""
    return _batch.decode(text)[read - upto :]
