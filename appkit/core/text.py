"""Values as text: in strict JSON, in a tool's result, or on a terminal."""

import codecs
import json
import re
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from functools import partial
from typing import Any

import msgspec

from appkit.core.values import Fields, Names, TooDeep, finite, simpler
from appkit.errors import ToolError

MAX_RESULT_CHARS = 50_000
MAX_JSON_CHARS = 100_000_000  # beyond any request or thread; it only stops an endless iterator
MAX_QUICK_VALUES = 1000  # which take about a millisecond
DECODED_BYTES = 1 << 20  # of a file at a time, since a codec holds the GIL
TOO_DEEP_TO_SHOW = (
    "[The tool ran, but its result contains itself or is nested too deep to be shown.]"
)

# What can move the cursor or reorder a line, and what UTF-8 or XML cannot hold.
_CONTROLS = "[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"


def well_formed(text: str) -> str:
    """`text` with each lone surrogate, which UTF-8 cannot hold, replaced by U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def to_json(value: object) -> str:
    try:
        return _encoder.encode(value).decode()
    except (TypeError, UnicodeEncodeError, RecursionError):
        # The slow way, for lone surrogates and for keys that JSON does not have.
        return _encoder.encode(plain(value)).decode()


def from_json(data: bytes | bytearray | str | msgspec.Raw, kind: Any = Any) -> Any:
    """Decode JSON that another program has sent. Any fault in it raises `ValueError`."""
    try:
        return msgspec.json.decode(data, type=kind)
    except RecursionError:
        raise TooDeep from None


def from_model_json(data: bytes) -> Any:
    """Decode JSON that may hold lone surrogates or broken UTF-8, both of which become U+FFFD."""
    return plain(json.loads(data.decode(errors="replace")))


def result_text(value: object, mask: Callable[[str], str] = str) -> str:
    """What the model is shown of a tool's return value. No more than that is read of it.

    `mask` is applied to each text before it is cut, so no part of a secret is left behind.
    """
    if value is None:
        return ""
    if isinstance(value, str):
        return _cut(_shown(mask, str.__str__(value)), len(value))
    try:
        text = to_json(shown_part(value, mask))
    except TooDeep:
        return TOO_DEEP_TO_SHOW
    return _cut(text, f"at least {MAX_RESULT_CHARS + 1}")


def shown_part(value: object, mask: Callable[[str], str]) -> Any:
    """`value` in JSON's own types, up to a little more than a result can show."""
    return _Copier(partial(_shown, mask), MAX_RESULT_CHARS).copy(value)


def is_quick(value: object) -> bool:
    """Whether it is a little plain data, which may be read on the event loop."""
    pending: list[Any] = [value]
    for item in pending:
        if type(item) in (list, tuple, dict) and len(pending) + len(item) <= MAX_QUICK_VALUES:
            pending += item.values() if isinstance(item, dict) else item
        elif not isinstance(item, str | int | float | None):
            return False
    return True


def fitting(items: Iterable[Any], room: int) -> list[Any]:
    """The first of `items`, as many as a JSON list of `room` characters holds."""
    kept = []
    for item in items:
        room -= len(to_json(item)) + 1
        if room < 0:
            break
        kept.append(item)
    return kept


def shorten(value: Any, chars: int) -> Any:
    text = value if isinstance(value, str) else to_json(value)
    return value if len(text) <= chars else f"{text[:chars]}…"


async def collect(items: AsyncIterable[object]) -> list[object]:
    """Read as many of `items` as `result_text` will show."""
    copier, collected = _Copier(str, MAX_RESULT_CHARS), []
    async for item in items:
        collected.append(copier.copy(item))
        if copier.is_full_after(1):
            return [*collected, "…"]  # the mark is cut off too, unless masking shortens the text
    return collected


def check_encoding(encoding: str) -> None:
    """Refuse a tool's `encoding` if text cannot be read in it. It blocks, to import the codec."""
    try:
        "".encode(encoding)  # fails for the codecs that are not for text, such as zlib
        if codecs.lookup(encoding).name in ("idna", "punycode"):  # which take quadratic time
            raise LookupError
    except (LookupError, ValueError):
        raise ToolError(f"There is no encoding '{encoding}'. Try utf-8 or windows-1252.") from None


def file_text(name: str, data: bytes, encoding: str, *, whole: bool = True) -> str:
    """The text of a file, or of its start, for a tool that takes `encoding`. It blocks."""
    check_encoding(encoding)
    try:
        decode = codecs.getincrementaldecoder(encoding)().decode
        pieces = (data[at : at + DECODED_BYTES] for at in range(0, len(data), DECODED_BYTES))
        text = "".join([*(decode(piece) for piece in pieces), decode(b"", whole)])
        if "\0" in text[:4]:  # as UTF-16 has, and most binary formats
            raise UnicodeError("it starts with NUL")
    except UnicodeError as error:
        raise ToolError(
            f"'{name}' is a binary file, or text that is not {encoding} ({error}). For such text, "
            "set encoding: Windows programs often save windows-1252 or utf-16."
        ) from None
    return text.removeprefix("\ufeff")


def _shown(mask: Callable[[str], str], text: str) -> str:
    # Masking only the start is quicker. A secret that is split there lies far beyond what is
    # shown, unless masking has shortened the text a lot. Then all of it is masked.
    head = mask(text[: 4 * MAX_RESULT_CHARS])
    if len(text) > 4 * MAX_RESULT_CHARS and len(head) < 2 * MAX_RESULT_CHARS:
        head = mask(text)
    return well_formed(head[: MAX_RESULT_CHARS + 1])


def _cut(text: str, length: int | str) -> str:
    if len(text) <= MAX_RESULT_CHARS:
        return text
    notice = f"[Result truncated: {length} chars exceeds {MAX_RESULT_CHARS} limit]"
    return f"{text[:MAX_RESULT_CHARS]}\n\n{notice}"


class _Copier:
    """Copies a value into JSON's own types, and stops once its JSON is sure to overflow `room`."""

    def __init__(self, clean: Callable[[str], str], room: int) -> None:
        self._clean = clean
        self._room = room

    def is_full_after(self, chars: int) -> bool:
        self._room -= chars
        return self._room < 0

    def copy(self, value: Any) -> Any:
        try:
            return self._copy(value)
        except RecursionError:
            raise TooDeep from None

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            text = self._clean(value)
            self._room -= len(text) + 2
            return text
        if value is None or kind is int or kind is bool or kind is float:
            scalar = finite(value) if kind is float else value
            self._room -= len(_encoder.encode(scalar))
            return scalar
        if kind is Fields:
            return self._object(value)
        if isinstance(value, Iterator):
            return self._array(value)
        if isinstance(value, bytes | bytearray | memoryview):
            shown = value[: max(self._room, 0)]
            return self._copy(msgspec.to_builtins(bytes(shown)))  # as base64
        return self._copy(simpler(value))

    def _array(self, items: Iterator[object]) -> list[object]:
        copied = []
        for item in items:
            copied.append(self._copy(item))
            if self.is_full_after(1):
                break
        self._room -= 1 if copied else 2
        return copied

    def _object(self, fields: Fields) -> dict[str, object]:
        copied, names = {}, Names()
        for key, item in fields.pairs:
            name = self._copy(key if type(key) is str else _name(key))
            copied[names.claim(name)] = self._copy(item)
            if self.is_full_after(2):
                break
        self._room -= 1 if copied else 2
        return copied


def _name(key: object) -> str:
    simple = key if isinstance(key, int | float | None) else simpler(key)
    return str(simple if isinstance(simple, str | int) else key)


def plain(value: object) -> Any:
    """`value` in JSON's own types."""
    return _Copier(well_formed, MAX_JSON_CHARS).copy(value)


_encoder = msgspec.json.Encoder(enc_hook=plain)


def printable(text: str) -> str:
    """`text` with each control character spelled out, for a terminal or a report."""
    return re.sub(_CONTROLS, lambda found: spelled(found[0]), text.replace("\r\n", "\n"))


def spelled(character: str) -> str:
    return character.encode("unicode_escape").decode()
