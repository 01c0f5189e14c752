"""What a call gives beside its text: files, downloads of its tables, and sources.

Invariants:
- Nothing that a hook has taken out of the text comes back this way. Tables and sources are read
  from the text as the hooks left it, and all else is given only if that text is intact.
- Nothing here fails the call. A file that cannot be stored becomes a note in its result.
"""

import re
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.pacing import off_loop
from appkit.concurrency.shares import UserSemaphores
from appkit.core.files import File, Recipe
from appkit.core.hooks import overriding, screen_rows
from appkit.core.messages import FileRef, Message
from appkit.core.results.conversion import MAX_FILES_PER_CALL, Result
from appkit.core.results.sources import documents_in, for_trace, numbered, source_of, sources_in
from appkit.core.results.spreadsheet import CSV
from appkit.core.results.tables import Rows, ShownTable, json_in, tables_in
from appkit.core.spans import Span
from appkit.core.text import to_json
from appkit.core.tools import Tool
from appkit.errors import AppKitError, TooLarge
from appkit.runtime.failures import report, text_of
from appkit.runtime.jobs import JobContext
from appkit.runtime.log import Call

MAX_TABLE_BYTES = 100 << 20  # of a tool's own table, as CSV
WITHHELD = "The files of this result were withheld from the user."
UNFINISHED = "The call was stopped before all of its files were saved."

_WORD = re.compile(r"\w\w")
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw])
_writers = UserSemaphores(1)  # of whole tables, which `off_loop`'s rests would make far slower


def stem_of(tool: Tool) -> str:
    """How the names of a tool's files begin."""
    return re.sub(r"[^\w-]+", "-", tool.name)[-60:].strip("-") or "result"


class Delivery:
    def __init__(self, context: JobContext, call: Call, tool: Tool, agent_id: str) -> None:
        self._context, self._call, self._tool, self._agent_id = context, call, tool, agent_id
        self._user_id = context.caller.user_id
        self._made: list[Result] = []  # several, if a hook repeats the call
        self._numbers: list[int] = []
        self._files: list[FileRef] = []
        self._notes = [UNFINISHED]

    def take(self, made: Result) -> str:
        """Returns its text. Documents are numbered now, so that parallel calls share no number."""
        if made.documents:
            log = self._context.recorder.log.outer or self._context.recorder.log
            last = log.last_source or max((s.number for s in sources_in(log.results)), default=0)
            log.last_source = last + len(made.documents[0])
            self._numbers += range(last + 1, log.last_source + 1)
            made = made._replace(text=numbered(*made.documents, last + 1))
        self._made.append(made)
        return made.text

    async def store(self, text: str, from_hooks: Sequence[File]) -> None:
        """Store the files and tables. `text` is the result as the hooks have left it."""
        by_text = {made.text: made for made in self._made}
        intact = [made for own, made in by_text.items() if _is_kept(own, text)]
        files = [file for made in intact for file in made.files]
        if any(made.files for made in self._made) and not files:
            self._notes.append(WITHHELD)
        await self._add_files([*files, *from_hooks])
        if any(made.wholes is not None for made in self._made):
            last = intact[-1] if intact else Result(text)
            wholes = last.wholes or {}
            for position, table in await off_loop(_downloads, last.text):
                stem = stem_of(self._tool) + (f"-{position}" if position > 1 else "")
                await self._add_table(stem, table, wholes.get(table.place))
        self._notes.remove(UNFINISHED)

    def completed(self, message: Message, span: Span) -> Message:
        """The call's result with its sources, and with the files that have been stored so far."""
        documents = documents_in(message.content, self._numbers) if self._numbers else []
        if any(made.documents for made in self._made):
            span.child("RETRIEVER", self._tool.name, self._call.args).end(
                [*map(for_trace, documents)]
            )
        notes = self._context.caller.without_token(" ".join(self._notes))
        return replace(
            message,
            content=_with_note(message.content, notes) if notes else message.content,
            files=tuple(self._files),
            sources=tuple(map(source_of, documents)),
        )

    async def _add_files(self, files: list[File]) -> None:
        if len(files) > MAX_FILES_PER_CALL:
            self._notes.append(
                f"Only the first {MAX_FILES_PER_CALL} of {len(files)} files were kept."
            )
        for file in files[:MAX_FILES_PER_CALL]:
            adding = self._context.files.add(file.name, await file.read(), file.media_type)
            await self._keep(file.name, adding, file.ref.for_model)

    async def _add_table(self, stem: str, shown: ShownTable, whole: Rows | Recipe | None) -> None:
        """A download with fewer rows than the table says so in its name.

        A recipe runs a query again with no hook and no approval, so those rule it out.
        """
        files, name = self._context.files, f"{stem}.csv"
        if whole and not screen_rows(self._context.hooks_of(self._call.conversation_id)):
            if isinstance(whole, Rows):
                if await self._keep(name, files.add(name, self._csv(whole), CSV)):
                    return
            elif files.is_served and self._tool.export and not self._tool.gated:
                origin = {"agent": self._context.recorder.log.opened.agent}
                origin |= {"caller": self._agent_id, "tool": self._tool.name}
                await self._keep(name, files.add_recipe(name, CSV, whole | origin))
                return
        if shown.is_cut or whole:
            name = f"{stem}-first-{len(shown.records)}-rows.csv"
        data = await off_loop(b"".join, shown.rows.csv())
        await self._keep(name, files.add(name, data, CSV))

    async def _csv(self, rows: Rows) -> AsyncIterator[bytes]:
        blocks, size = rows.csv(self._context.caller.without_token), 0
        while block := await self._next_block(blocks):
            if (size := size + len(block)) > MAX_TABLE_BYTES:
                raise TooLarge(f"It is over the limit of {MAX_TABLE_BYTES >> 20} MiB for a table.")
            yield block

    async def _next_block(self, blocks: Iterator[bytes]) -> bytes:
        async with _writers.of(self._user_id):
            return await in_thread(next, blocks, b"")

    async def _keep(self, name: str, adding: Awaitable[FileRef], for_model: bool = False) -> bool:
        try:
            self._files.append(replace(await adding, for_model=for_model))
        except Exception as error:
            context = self._context
            if isinstance(error, AppKitError):
                why = text_of(error)
            else:
                # The hooks have run, so none could screen the exception's text in the note either.
                hooks = overriding(context.hooks_of(self._call.conversation_id), "around_tool")
                is_terse = context.services.production or bool(hooks)
                why = report(error, "a file was lost", is_terse, context.caller, bool(hooks))
            self._notes.append(f"The tool ran, but its file '{name}' could not be saved. {why}")
            return False
        return True


def _downloads(text: str) -> list[tuple[int, ShownTable]]:
    """A result's tables, numbered. If there are too many, those that were cut are kept first."""
    tables = sorted(enumerate(tables_in(json_in(text)), 1), key=lambda each: not each[1].is_cut)
    return sorted(tables[:MAX_FILES_PER_CALL])


def _is_kept(own: str, text: str) -> bool:
    """Whether hooks have at most added to a result. "It looks private" does not keep "ok"."""
    if not own or own not in text:
        return own == text
    before, _, after = text.partition(own)
    return not (_WORD.fullmatch(before[-1:] + own[0]) or _WORD.fullmatch(own[-1] + after[:1]))


def _with_note(text: str, note: str) -> str:
    """In a JSON object the note becomes a field, so that the text is still JSON."""
    with suppress(ValueError, RecursionError):
        fields = _fields.decode(text)
        if isinstance(before := msgspec.json.decode(fields.get("note", b'""')), str):
            return to_json({**fields, "note": f"{before} {note}".strip()})
    return f"{text}\n\n[{note}]".lstrip()
