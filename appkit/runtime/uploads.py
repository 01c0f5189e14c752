"""Checks the files that users send, as they arrive, however they are sent."""

import re
import threading
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import suppress
from tempfile import TemporaryFile

from msgspec.structs import replace

from appkit.concurrency.blocking import in_thread
from appkit.core.files import (
    CHUNK_BYTES,
    HEAD_BYTES,
    IMAGES,
    MAX_FILE_BYTES,
    PDF,
    File,
    FileGone,
    FileTooLarge,
    WrongType,
    at_most,
    is_text,
    looks_like_text,
    signed_type,
)
from appkit.core.messages import FileRef, Message
from appkit.errors import AppKitError, TooLarge
from appkit.readers.readers import Check, Excerpt, Read, Scale, Task, Unreadable
from appkit.readers.sandbox import opened
from appkit.stores.files import FileStore

EXCERPT_CHARS = 30_000  # of a message's texts that a model gets, and of each further reading
IMAGE_BYTES = 1 << 20  # of an image as a model gets it

QUICK_IMAGE_BYTES = 8 << 20  # a larger one is not decoded until a model needs it

_ARCHIVE_TYPE = re.compile(r"zip|openxmlformats|opendocument|macroenabled")
_ARCHIVE_STARTS = b"PK\x03\x04", b"\x1f\x8b"  # of zip and gzip


def task_for(media_type: str) -> Task | None:
    """What a model first needs of such a file. Uploads are checked by it, so it is done once."""
    if media_type in IMAGES:
        return Scale(IMAGE_BYTES)
    if media_type == PDF or is_text(media_type):
        return Read(media_type == PDF, EXCERPT_CHARS)
    return None


async def uploaded(
    store: FileStore,
    user_id: str,
    limit: int,
    name: str,
    data: AsyncIterable[bytes],
    media_type: str | None,
) -> FileRef:
    """Store a file that has a request of its own. One that fails its check is deleted again."""
    head, chunks = await _peeked(name, data)
    ref = await store.put(user_id, _identify(name, head, media_type), chunks, limit)
    try:
        await _check(user_id, store.open(user_id, ref), head)
    except BaseException:
        with suppress(AppKitError):  # then it expires
            await store.discard(user_id, ref.id)
        raise
    return ref


async def received(
    user_id: str, name: str, data: bytes | AsyncIterable[bytes], media_type: str | None = None
) -> File:
    """A file that came inside a request. The run stores it, if it stores anything."""
    if isinstance(data, bytes):
        if len(data) > MAX_FILE_BYTES:
            raise FileTooLarge(name, MAX_FILE_BYTES)
        head = data[:HEAD_BYTES]
        file = File(replace(_identify(name, head, media_type), size=len(data)), data)
    else:
        head, chunks = await _peeked(name, data)
        ref, spool = _identify(name, head, media_type), await in_thread(_Spool)
        async for chunk in chunks:
            await in_thread(spool.append, chunk)
        file = File(replace(ref, size=spool.size), spool.chunks)
    await _check(user_id, file, head)
    return file


async def with_encodings_checked(
    user_id: str, messages: Sequence[Message], files: Mapping[str, File]
) -> list[Message]:
    """Mark the texts that can be read whole only if their encoding is named.

    A run's tools must follow from its stored messages, and such a text needs `read_attachment`.
    """

    async def checked(ref: FileRef) -> FileRef:
        if is_text(ref.media_type) and ref.id in files and (task := task_for(ref.media_type)):
            with suppress(FileGone):  # the model is told of that
                excerpt = await opened(user_id, files[ref.id], task)  # cached for the model's call
                if isinstance(excerpt, Excerpt) and excerpt.is_garbled:
                    return replace(ref, needs_encoding=True)
        return ref

    return [
        replace(m, files=tuple([await checked(ref) for ref in m.files])) if m.files else m
        for m in messages
    ]


async def _peeked(name: str, data: AsyncIterable[bytes]) -> tuple[bytes, AsyncIterator[bytes]]:
    """The first bytes, and all of them from the start."""
    head, rest = b"", at_most(MAX_FILE_BYTES, name, data)
    while len(head) < HEAD_BYTES and (chunk := await anext(rest, None)) is not None:
        head += chunk

    async def whole(chunk: bytes | None) -> AsyncIterator[bytes]:
        while chunk is not None:
            yield chunk
            chunk = await anext(rest, None)

    return head[:HEAD_BYTES], whole(head)


def _identify(name: str, head: bytes, media_type: str | None) -> FileRef:
    ref = File.of(name, head, media_type).ref
    if not head:
        raise WrongType(f"'{ref.name}' is empty.")
    if ref.media_type in (*IMAGES, PDF) and not (signed_type(head) or b"%PDF-" in head):
        what = "a PDF" if ref.media_type == PDF else "a PNG, JPEG, GIF or WebP image"
        raise WrongType(f"'{ref.name}' is not {what}, though its name or its type says so.")
    if is_text(ref.media_type) and not looks_like_text(head):
        raise WrongType(
            f"'{ref.name}' is not text, though its name or its type says so. "
            "If it is a spreadsheet or an archive, give it the suffix of one."
        )
    return ref


async def _check(user_id: str, file: File, head: bytes) -> None:
    """Refuse a file that is damaged, or a decompression bomb. Text can be neither."""
    task: Task | None = None
    if file.media_type in IMAGES and (file.size or 0) > QUICK_IMAGE_BYTES:
        task = Check(is_image=True)
    elif file.media_type in (*IMAGES, PDF):
        task = task_for(file.media_type)
    elif head.startswith(_ARCHIVE_STARTS) or _ARCHIVE_TYPE.search(file.media_type):
        task = Check(is_image=False)  # the model never sees into it, but a tool may unpack it
    if task and isinstance(result := await opened(user_id, file, task), Unreadable):
        raise (TooLarge if result.is_bomb else WrongType)(f"'{file.name}' {result.problem}.")


class _Spool:
    """A file with no name on the local disk, which goes when this object does."""

    def __init__(self) -> None:
        self.size = 0
        self._file, self._lock = TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> None:
        self.size += self._file.write(data)

    async def chunks(self) -> AsyncIterator[bytes]:
        for start in range(0, self.size, CHUNK_BYTES):
            yield await in_thread(self._read, start)

    def _read(self, start: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(CHUNK_BYTES)
