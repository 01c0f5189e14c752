"""What a model is told of a thread's files. The stored messages only name them.

A text goes into its message, or its start does and a tool reads the rest. Images and PDFs go beside
the messages, for the adapter to put into the model's own form. Older files take less room.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.pacing import give_way
from appkit.core.events import Notice
from appkit.core.files import IMAGES, MAX_FILE_BYTES, PDF, Attachment, File, FileGone, is_text
from appkit.core.messages import FileRef, Message
from appkit.core.model import ModelRequest
from appkit.core.text import check_encoding, to_json
from appkit.core.tools import Screen, ToolContext, tool
from appkit.errors import HookFailed, Refused, ToolError, available
from appkit.models import media
from appkit.readers.readers import Excerpt, Picture, Read, Scale, Unreadable
from appkit.readers.sandbox import opened
from appkit.runtime.files import RunFiles
from appkit.runtime.uploads import EXCERPT_CHARS, IMAGE_BYTES, task_for

RECENT_TURNS = 5
OLD_CHARS = 2000  # of a text that was sent before the recent turns
MAX_PDF_PAGES = 40  # a page costs a model about 2,500 tokens as it is, and a fifth of that as text
FILES_IN_A_ROW = 200  # which take about 3 ms to describe, once they have been read
MIN_IMAGE_BYTES = media.MAX_BYTES_IF_SMALL // media.MAX_SHOWN


class _Share(NamedTuple):
    """How much room a file gets. Later files do not change it, which keeps prompt caches valid."""

    is_recent: bool
    chars: int
    image_bytes: int


async def with_files(
    request: ModelRequest, files: RunFiles, tell: Callable[[Notice], None], screen: Screen | None
) -> ModelRequest:
    describer = _Describer(files, screen, can_read_on=request.tools.get(READ_TOOL.name) is not None)
    messages = [*request.messages]
    question_at = max((at for at, m in enumerate(messages) if m.role == "user"), default=0)
    in_a_row = 0
    for at, share in _shares(messages):
        if (in_a_row := in_a_row + len(messages[at].files)) > FILES_IN_A_ROW:
            in_a_row = 0
            await give_way()
        messages[at], warnings = await describer.described(messages[at], share)
        for warning in warnings if at >= question_at else ():
            tell(Notice(warning))
    return replace(request, messages=messages, files=describer.attachments)


def needs_read_tool(messages: Sequence[Message]) -> bool:
    said = [message for message in messages if message.role == "user"]
    old, recent = said[:-RECENT_TURNS], said[-RECENT_TURNS:]
    rooms = [(recent[at].files, share.chars) for at, share in _shares(recent)]
    rooms += [(message.files, OLD_CHARS) for message in old if message.files]
    return any(
        ref.media_type == PDF
        or ref.needs_encoding
        or ((ref.size or 0) > chars and is_text(ref.media_type))
        for refs, chars in rooms
        for ref in refs
    )


def _shares(messages: Sequence[Message]) -> Iterator[tuple[int, _Share]]:
    """The place of each message that has files, the newest first."""
    turns = 0
    for at in reversed(range(len(messages))):
        message, is_recent = messages[at], turns < RECENT_TURNS
        turns += message.role == "user"
        if message.files:
            kinds = [ref.media_type for ref in _beside(messages, at)]
            texts, images = (
                sum(k == PDF or is_text(k) for k in kinds),
                sum(k in IMAGES for k in kinds),
            )
            chars = EXCERPT_CHARS // (texts or 1) if is_recent else OLD_CHARS
            image_bytes = min(media.MAX_BYTES_IF_SMALL // (images or 1), IMAGE_BYTES)
            yield at, _Share(is_recent, chars, max(image_bytes, MIN_IMAGE_BYTES))


def _beside(messages: Sequence[Message], at: int) -> Sequence[FileRef]:
    """The files that come to the model together: those of a message, or of a step's results."""
    if messages[at].role != "tool":
        return messages[at].files
    start = end = at
    while start and messages[start - 1].role == "tool":
        start -= 1
    while end < len(messages) and messages[end].role == "tool":
        end += 1
    return [ref for message in messages[start:end] for ref in message.files if ref.for_model]


class _Describer:
    """Puts the files of one request's messages into words, and collects its images and PDFs."""

    def __init__(self, files: RunFiles, screen: Screen | None, can_read_on: bool) -> None:
        self.attachments: dict[str, Attachment] = {}
        self._files, self._screen, self._can_read_on = files, screen, can_read_on
        self._room = media.MAX_BYTES

    async def described(self, message: Message, share: _Share) -> tuple[Message, list[str]]:
        """The message as a model gets it, and what its user should know about that."""
        self._warnings: list[str] = []
        texts = [message.content]
        for ref in message.files:
            if message.role != "user" and not ref.for_model:
                texts.append(f"[The user was given {_named(ref)}, to see or download.]")
                continue
            try:
                texts.append(
                    await self._about(self._files.open(ref), share, message.role == "user")
                )
            except FileGone:
                texts.append(self._failed(ref, "is no longer there"))
            except HookFailed as failure:
                texts.append(self._failed(ref, f"could not be checked ({failure})"))
            except Refused as refusal:
                texts.append(self._failed(ref, f"was refused ({str(refusal).rstrip('.')})"))
        beside = (replace(r, for_model=True) for r in message.files if r.id in self.attachments)
        content = "\n\n".join(filter(None, texts))
        return replace(message, content=content, files=(*beside,)), self._warnings

    async def _about(self, file: File, share: _Share, is_users: bool) -> str:
        if (file.size or 0) > MAX_FILE_BYTES:
            return self._failed(file.ref, f"is over {MAX_FILE_BYTES >> 20} MiB")
        if file.media_type in IMAGES:
            return await self._image(file, share)
        if (task := task_for(file.media_type)) is None:
            if file.media_type.startswith("image/"):
                return self._failed(file.ref, "is not a PNG, JPEG, GIF or WebP image")
            return f"[Attached: {_named(file.ref)}. You cannot see into it, but your tools may.]"
        excerpt = await opened(self._files.user_id, file, task)
        if isinstance(excerpt, Unreadable):
            return self._failed(file.ref, excerpt.problem)
        assert isinstance(excerpt, Excerpt)
        if excerpt.is_garbled:
            self._warnings.append(
                f"'{file.name}' is not saved as UTF-8, so the model may misread some of its "
                "letters. In Excel, save it as CSV UTF-8."
            )
        excerpt, screen = _shortened(excerpt, share.chars), self._screen if is_users else None
        written = _text_of(file, excerpt)
        shown = await screen(written) if screen else written
        text = _quoted(file, excerpt, shown, self._can_read_on and is_users)
        if file.media_type != PDF or not share.is_recent or file.id in self.attachments:
            return text
        fits = excerpt.length <= MAX_PDF_PAGES and (file.size or 0) <= self._room
        if screen and (excerpt.rest or shown != written):
            fits = False  # the PDF itself would show what the hooks have not passed
        has_text = any(passage.text.strip() for passage in excerpt.passages)
        return self._attach(file, PDF, await file.read() if fits else b"", text * has_text)

    async def _image(self, file: File, share: _Share) -> str:
        if file.id in self.attachments:
            return f"[Attached: {_named(file.ref)}, which is shown further on.]"
        if not share.is_recent or len(self.attachments) >= media.MAX_SHOWN:
            return (
                f"[Attached: {_named(file.ref)}. It is no longer shown, unless it is sent again.]"
            )
        picture = await opened(self._files.user_id, file, Scale(share.image_bytes))
        if isinstance(picture, Unreadable):
            return self._failed(file.ref, picture.problem)
        assert isinstance(picture, Picture)
        return self._attach(file, picture.media_type, picture.data, "")

    def _attach(self, file: File, media_type: str, data: bytes, text: str) -> str:
        self.attachments[file.id] = Attachment(file.name, media_type, data, text)
        self._room -= len(data)
        return f"[Attached: {_named(file.ref)}.]"

    def _failed(self, ref: FileRef, problem: str) -> str:
        self._warnings.append(f"The model was not shown '{ref.name}', which {problem}.")
        return f"[Attached: {_named(ref)}. You cannot see it, because it {problem}.]"


def _named(ref: FileRef) -> str:
    size = "" if ref.size is None else f", {ref.size:,} bytes"
    return f"{to_json(ref.name)} ({ref.media_type}{size})"


def _shortened(excerpt: Excerpt, chars: int) -> Excerpt:
    """At most so long. What is cut ends with a whole line, so that no row is half there."""
    for at, passage in enumerate(excerpt.passages):
        is_cut = excerpt.rest == (passage.page, passage.offset + len(passage.text))
        if is_cut or len(passage.text) > chars:
            end = passage.text.rfind("\n", chars // 2, chars) + 1 or min(chars, len(passage.text))
            kept = [*excerpt.passages[:at], replace(passage, text=passage.text[:end])]
            return replace(excerpt, passages=kept, rest=(passage.page, passage.offset + end))
        chars -= len(passage.text)
    return excerpt


def _text_of(file: File, excerpt: Excerpt) -> str:
    is_pdf = file.media_type == PDF
    return "\n".join(f"[Page {p.page}]\n" * is_pdf + p.text for p in excerpt.passages)


def _quoted(file: File, excerpt: Excerpt, text: str, can_read_on: bool, encoding: str = "") -> str:
    is_pdf = file.media_type == PDF
    # Otherwise a file could close its own quotation, and what follows would pass for the user's.
    text = text.replace("</attachment", "<\\/attachment").removesuffix("\n")
    length = f'{"pages" if is_pdf else "characters"}="{excerpt.length}"'
    lines = [f"<attachment name={to_json(file.name)} {length}>", text, "</attachment>"]
    if excerpt.is_garbled:
        tried = encoding or "UTF-8"
        lines.append(f"[It is not {tried}, so each \ufffd stands for a letter that is unknown.]")
    if excerpt.is_garbled and can_read_on:
        lines.append(
            f"[To read those letters, call {READ_TOOL.name} with file={to_json(file.id)} and the "
            "file's encoding. Windows programs often save windows-1252.]"
        )
    if excerpt.rest:
        lines.append("[This is only a part of it. Say so, if an answer depends on the rest.]")
    if excerpt.rest and can_read_on:
        place = f"page={excerpt.rest[0]}, " * is_pdf + f"offset={excerpt.rest[1]}"
        place += f", encoding={to_json(encoding)}" if encoding else ""
        lines.append(f"[For more, call {READ_TOOL.name} with file={to_json(file.id)}, {place}.]")
    return "\n".join(lines)


@tool(name="read_attachment", effect="read")
async def READ_TOOL(
    ctx: ToolContext, file: str, offset: int = 0, page: int = 1, find: str = "", encoding: str = ""
) -> str:
    """Read more of a text file or a PDF that the user has attached.

    Args:
        file: Its id or its name.
        offset: How many characters to skip, of the file or of the PDF's page.
        page: The page of a PDF to start on.
        find: Start where this text next occurs, in upper or lower case.
        encoding: For a text file that is not UTF-8, such as windows-1252 or shift_jis.
    """
    texts = [f for f in ctx.files if f.media_type == PDF or is_text(f.media_type)]
    if (chosen := next((f for f in reversed(texts) if file in (f.id, f.name)), None)) is None:
        raise ToolError(f"No text file or PDF '{file}'. {available({f.name for f in texts})}")
    is_pdf = chosen.media_type == PDF
    if not (0 <= offset < 1 << 31 and 0 < page < 1 << 31):
        raise ToolError("offset starts at 0, and page at 1.")
    if encoding := "" if is_pdf else encoding:
        await in_thread(check_encoding, encoding)
    task = Read(is_pdf, EXCERPT_CHARS, page if is_pdf else 1, offset, find.strip()[:1000], encoding)
    try:
        excerpt = await opened(ctx.user_id, chosen, task)
    except FileGone as error:
        raise ToolError(str(error)) from None
    if isinstance(excerpt, Unreadable):
        raise ToolError(f"'{chosen.name}' {excerpt.problem}.")
    assert isinstance(excerpt, Excerpt)
    if task.find and not excerpt.passages:
        until = (
            f"before page {excerpt.rest[0]}. Search on from there" if excerpt.rest else "to the end"
        )
        return f"That text does not occur from there {until}."
    text = _text_of(chosen, excerpt := _shortened(excerpt, EXCERPT_CHARS))
    return _quoted(chosen, excerpt, await ctx.screen(text) if ctx.screen else text, True, encoding)
