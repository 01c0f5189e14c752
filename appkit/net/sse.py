"""Reads server-sent events from bytes that may be split anywhere."""

from itertools import repeat

MAX_EVENT_BYTES = 8 << 20

Frame = tuple[bytes, bytes]  # an event's name and its data


class EventTooLarge(Exception): ...


class SseParser:
    def __init__(self, max_event_bytes: int = MAX_EVENT_BYTES) -> None:
        self._limit = max_event_bytes
        self._partial = bytearray()  # the event that is still arriving
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[Frame]:
        """The events that `chunk` completes."""
        if self._after_cr or b"\r" in chunk:
            chunk = self._with_plain_newlines(chunk)
        if self._partial:
            searched = len(self._partial) - 1
            self._partial += chunk
            if self._partial.find(b"\n\n", searched) < 0 and len(self._partial) <= self._limit:
                return []
            chunk = bytes(self._partial)
        if len(chunk) > self._limit and max(map(len, chunk.split(b"\n\n"))) > self._limit:
            raise EventTooLarge
        whole, _, self._partial[:] = chunk.rpartition(b"\n\n")
        # Nearly every event is one `data:` line, and those are split without a loop in Python.
        lines = whole.removeprefix(b"data: ").split(b"\n\ndata: ")
        if whole.startswith(b"data: ") and b"\n" not in b"".join(lines):
            return [*zip(repeat(b""), lines)]
        return [*filter(None, map(_parse, whole.split(b"\n\n")))]

    def close(self) -> list[Frame]:
        """The last event, if the stream ended without its blank line."""
        return self.feed(b"\n\n\n")

    def _with_plain_newlines(self, chunk: bytes) -> bytes:
        after_cr = self._after_cr
        if chunk:
            self._after_cr = chunk.endswith(b"\r")
        if after_cr:
            chunk = chunk.removeprefix(b"\n")
        return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _parse(block: bytes) -> Frame | None:
    name, data = b"", []
    for line in block.removeprefix(b"\xef\xbb\xbf").split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
    return (name, b"\n".join(data)) if data else None
