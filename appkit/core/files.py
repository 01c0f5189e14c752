"""A file as tools, adapters and callers hold it, and what its name and its first bytes say."""

import asyncio
import codecs
import os
import re
import unicodedata
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from appkit.concurrency.blocking import in_thread
from appkit.core.messages import FileRef, new_id
from appkit.core.text import well_formed
from appkit.errors import ConfigError, NotFound, RequestError, TooLarge

T = TypeVar("T")

MAX_FILE_BYTES = 25 << 20  # for a file that a user sends
MAX_MADE_BYTES = 256 << 20  # for a file that a tool makes
MAX_FILES = 10  # in one message
MAX_NAME_CHARS = 200
CHUNK_BYTES = 256 << 10  # never change it: stored files are split at this size
HEAD_BYTES = 1024  # the start of a file, which tells its type

PDF, BINARY = "application/pdf", "application/octet-stream"
IMAGES = "image/png", "image/jpeg", "image/gif", "image/webp"  # those that models take

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    PDF: re.compile(rb"(\xef\xbb\xbf)?\s*%PDF-"),
}
_MEDIA_TYPE = re.compile(r"[a-z0-9][\w.+-]{0,60}/[a-z0-9][\w.+-]{0,100}", re.ASCII)
_TEXT = re.compile(r"text/.*|.*[/+](json|jsonl|x-ndjson|xml|yaml|toml|sql|javascript|x-sh)")
_OFFICE = "application/vnd.openxmlformats-officedocument"
# `mimetypes` would read the machine's tables, which differ. Any other text is `text/plain`.
_BY_SUFFIX = {
    **{kind: f"image/{kind}" for kind in ("bmp", "gif", "heic", "jpeg", "png", "tiff", "webp")},
    **{kind: f"application/{kind}" for kind in ("json", "jsonl", "pdf", "xml", "yaml", "zip")},
    "csv": "text/csv",
    "docx": f"{_OFFICE}.wordprocessingml.document",
    "gz": "application/gzip",
    "html": "text/html",
    "jpg": "image/jpeg",
    "md": "text/markdown",
    "parquet": "application/vnd.apache.parquet",
    "pptx": f"{_OFFICE}.presentationml.presentation",
    "svg": "image/svg+xml",
    "tsv": "text/tab-separated-values",
    "txt": "text/plain",
    "xls": "application/vnd.ms-excel",
    "xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    "yml": "application/yaml",
}

Chunks = Callable[[], AsyncIterator[bytes]]
Recipe = dict[str, Any]  # how to fetch a table that is not stored


class WrongType(RequestError):
    """A file is not what it claims to be, or cannot be opened."""


class FileTooLarge(TooLarge):
    def __init__(self, name: str, limit: int) -> None:
        super().__init__(f"'{file_name(name)}' is over the limit of {limit >> 20} MiB for a file.")


class FileGone(NotFound):
    def __init__(self, name: str) -> None:
        super().__init__(f"The file '{name}' was not found. It may have expired or been deleted.")


class File:
    """A file that a user sent or a tool made. Its bytes are fetched when they are read."""

    __slots__ = ("_content", "_loop", "is_stored", "recipe", "ref")

    def __init__(
        self,
        ref: FileRef,
        content: bytes | Chunks,
        recipe: Recipe | None = None,
        is_stored: bool = False,
    ) -> None:
        self.ref, self.recipe, self.is_stored, self._content = ref, recipe, is_stored, content
        self._loop = None if isinstance(content, bytes) else asyncio.get_running_loop()

    @classmethod
    def of(cls, name: str, data: bytes, media_type: str | None = None) -> "File":
        """A new file, in memory."""
        name = file_name(name)
        return cls(FileRef(new_id(), name, media_type_of(name, data, media_type), len(data)), data)

    @property
    def id(self) -> str:
        return self.ref.id

    @property
    def name(self) -> str:
        return self.ref.name

    @property
    def media_type(self) -> str:
        return self.ref.media_type

    @property
    def size(self) -> int | None:
        return self.ref.size

    async def chunks(self) -> AsyncIterator[bytes]:
        """Its bytes, a piece at a time."""
        if isinstance(content := self._content, bytes):
            for start in range(0, len(content) or 1, CHUNK_BYTES):
                yield content[start : start + CHUNK_BYTES]
        else:
            async for chunk in content():
                yield chunk

    async def read(self) -> bytes:
        if isinstance(self._content, bytes):
            return self._content
        return b"".join([chunk async for chunk in self._content()])

    def read_sync(self) -> bytes:
        """`read`, for a tool that is a plain function."""
        if isinstance(self._content, bytes):
            return self._content
        assert self._loop
        with suppress(RuntimeError):  # this thread has no loop, as is usual
            if asyncio.get_running_loop() is self._loop:  # it would wait for itself
                raise ConfigError("Inside an `async def` tool, write `await file.read()`.")
        return asyncio.run_coroutine_threadsafe(self.read(), self._loop).result()

    def __repr__(self) -> str:
        return f"File(name={self.name!r}, media_type={self.media_type!r}, size={self.size})"


Given = str | os.PathLike[str] | tuple[str, bytes] | File  # a path, or a name and its content


class Attachment(Struct, frozen=True):
    """An image or a PDF that is ready for a model."""

    name: str
    media_type: str
    data: bytes  # empty if it is too large to go as it is
    text: str  # of a PDF, for a model that does not get `data`

    def __repr__(self) -> str:
        return f"Attachment(name={self.name!r}, media_type={self.media_type!r})"


def listed(files: Sequence[T]) -> Sequence[T]:
    if not isinstance(files, list | tuple):
        raise ConfigError("files must be a list of paths, or of (name, bytes) pairs.")
    return files


async def load(given: Given) -> File:
    """Read a file that a program wants to send."""
    match given:
        case File():
            return given
        case str() | os.PathLike():
            return await in_thread(_from_disk, Path(given))
        case (str(name), bytes(data)):
            return File.of(name, data)
    raise ConfigError("A file must be a path, or a (name, bytes) pair.")


def _from_disk(path: Path) -> File:
    try:
        with path.expanduser().open("rb") as opened:
            data = opened.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the file {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise FileTooLarge(path.name, MAX_FILE_BYTES)
    return File.of(path.name, data)


async def at_most(limit: int, name: str, data: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in data:
        if (size := size + len(chunk)) > limit:
            raise FileTooLarge(name, limit)
        yield chunk


def file_name(given: str) -> str:
    """Make a name safe: one line, with no folders and no invisible characters.

    Invisible characters could disguise a suffix.
    """
    last = re.split(r"[/\\]", well_formed(given[-10 * MAX_NAME_CHARS :]))[-1]
    seen = "".join(c for c in " ".join(last.split()) if unicodedata.category(c)[0] != "C")
    name = unicodedata.normalize("NFC", seen)
    if len(name) > MAX_NAME_CHARS:
        name = f"{name[: MAX_NAME_CHARS - 21]}…{name[-20:]}"
    return name if name.strip(". ") else "file"


def with_suffix(name: str, suffix: str) -> str:
    """Add a suffix to a name. It replaces an old one only if that names a type of file."""
    stem, _, old = name.rpartition(".")
    if old.lower() == suffix and stem:
        return name
    return f"{stem if stem and old.lower() in _BY_SUFFIX else name}.{suffix}"


def media_type_of(name: str, head: bytes, declared: str | None = None) -> str:
    """Tell a file's type by its first bytes, or else by what was declared, or else by its name."""
    if signed := signed_type(head):
        return signed
    named = _BY_SUFFIX.get(Path(name).suffix[1:].lower(), BINARY)
    declared = (declared or "").partition(";")[0].strip().lower()
    # Windows declares that each CSV is an Excel file.
    is_wrong = is_text(named) and not is_text(declared)
    if declared != BINARY and _MEDIA_TYPE.fullmatch(declared) and not is_wrong:
        return declared
    return "text/plain" if named == BINARY and head and looks_like_text(head) else named


def signed_type(head: bytes) -> str | None:
    """Tell an image or a PDF by its first bytes. Returns None for any other file."""
    return next((kind for kind, mark in _SIGNATURES.items() if mark.match(head[:HEAD_BYTES])), None)


def is_text(media_type: str) -> bool:
    return bool(_TEXT.fullmatch(media_type))


def looks_like_text(head: bytes) -> bool:
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A log may have one or two such codes. 1, 2 and 3 do not count: Hive separates fields by them.
    strays = len(re.findall(rb"[\x00\x04-\x06\x0e-\x14]", head[:HEAD_BYTES]))
    return is_utf16 or strays <= min(3, len(head) // 10)
