"""A run's files: those that its user sent, and those that its tools make."""

from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from appkit.core.files import MAX_MADE_BYTES, File, FileGone, FileTooLarge, Recipe, at_most
from appkit.core.messages import FileRef, Message
from appkit.errors import AppKitError, ToolError
from appkit.runtime.failures import store_call
from appkit.stores.files import FileStore


class RunFiles:
    """Opens and keeps the files of one run.

    They go to the store, if the run is to `keep` its messages. Otherwise they stay in `own`, and
    an app lets the user download those that tools made from memory, for a while.
    """

    __slots__ = ("_keep", "_limit", "_own", "_store", "user_id")

    def __init__(
        self,
        store: FileStore | None,
        user_id: str,
        keep: bool,
        limit: int,
        own: dict[str, File],
    ) -> None:
        self.user_id = user_id
        self._store, self._keep, self._limit, self._own = store, keep, limit, own

    @property
    def is_served(self) -> bool:
        """Whether an app serves its files. Under `run_agent` nobody could download a recipe."""
        return self._store is not None

    def sent(self, messages: Sequence[Message]) -> list[File]:
        """Those that the user sent with these messages, the oldest first."""
        refs = {ref.id: ref for m in messages if m.role == "user" for ref in m.files}
        return [*map(self.open, refs.values())]

    def open(self, ref: FileRef) -> File:
        """If the file is no longer there, reading it raises `FileGone`."""

        def gone() -> AsyncIterator[bytes]:
            raise FileGone(ref.name)

        if own := self._own.get(ref.id):
            return own
        return self._store.open(self.user_id, ref) if self._store else File(ref, gone)

    async def add(
        self, name: str, data: bytes | AsyncIterable[bytes], media_type: str | None = None
    ) -> FileRef:
        """Keep what a tool has made. It stays with the thread once a stored message names it."""
        file = File.of(name, data if isinstance(data, bytes) else b"", media_type)
        if (file.size or 0) > MAX_MADE_BYTES:
            raise FileTooLarge(file.name, MAX_MADE_BYTES)
        if not isinstance(data, bytes):
            chunks = at_most(MAX_MADE_BYTES, file.name, data)
            if self._store and self._keep:
                return await self._store.put(self.user_id, file.ref, chunks, self._limit)
            file = File.of(name, b"".join([chunk async for chunk in chunks]), media_type)
        return await self._add(file)

    async def add_recipe(self, name: str, media_type: str, recipe: Recipe) -> FileRef:
        """A file with no bytes, whose content is fetched each time that it is downloaded."""
        ref = File.of(name, b"", media_type).ref
        return await self._add(File(replace(ref, size=None), b"", recipe))

    async def discard_uploads(self) -> None:
        """Delete the uploads of a run that stores nothing. What cannot be deleted now expires."""
        for file in [*self._own.values()]:
            if self._store and file.is_stored:
                with suppress(AppKitError):
                    await store_call(self._store.discard(self.user_id, file.id))

    async def _add(self, file: File) -> FileRef:
        if self._store and self._keep:
            put = self._store.put(self.user_id, file.ref, file.chunks(), self._limit, file.recipe)
            return await store_call(put)
        in_memory = sum(f.size or 0 for f in (file, *self._own.values()) if not f.is_stored)
        if in_memory > MAX_MADE_BYTES:
            raise ToolError(
                f"A run that stores nothing can hold {MAX_MADE_BYTES >> 20} MiB of files."
            )
        self._own[file.id] = file
        if self._store:
            self._store.lent.add(self.user_id, file)
        return file.ref
