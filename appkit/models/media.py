"""Which of a request's images and PDFs a model is sent as they are, and which as text. No I/O."""

from base64 import b64encode
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

import msgspec
from msgspec.structs import replace

from appkit.core.events import Notice
from appkit.core.files import PDF, Attachment
from appkit.core.messages import FileRef, Message
from appkit.core.model import Adapter, ModelEvent, ModelRequest, events_of
from appkit.core.text import to_json
from appkit.models.families import Quirks

# For a request's files, before base64 adds a third. Databricks allows 4 MiB, text included.
MAX_BYTES, MAX_BYTES_IF_SMALL = 8 << 20, 2_600_000
MAX_SHOWN = 20

TEXT_ONLY: Quirks = frozenset({"no_images", "no_pdfs"})
NO_PDFS = "this model takes no PDFs"
FROM_TOOLS = "[Not from the user: the files that your tool calls gave, in their order.]"
PDF_NAME = "document.pdf"  # a refusal that quoted the real name could be misread as a quirk
_PAUSE = Message("assistant", "One moment.")


def run(adapter: Adapter, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
    """Call an adapter. One that does not set `takes_files` gets the files as text."""
    if request.files and not getattr(adapter, "takes_files", False):
        return _run_with_text(adapter, request)
    return events_of(adapter, request)


async def _run_with_text(
    adapter: Adapter, request: ModelRequest
) -> AsyncGenerator[ModelEvent, None]:
    request, notices = settled(request, TEXT_ONLY)
    for notice in notices:
        yield notice
    async with aclosing(events_of(adapter, request)) as events:
        async for event in events:
            yield event


def settled(request: ModelRequest, quirks: Quirks) -> tuple[ModelRequest, list[Notice]]:
    """Decide which files the model gets as they are, and which as text.

    Returns the request, with files only on user messages, and notices for the user about those that
    the model is not shown. The newest files get room first. One whose `for_model` has been cleared
    goes as text.
    """
    quirks = quirks | TEXT_ONLY if "agent" in quirks else quirks
    room = MAX_BYTES_IF_SMALL if "small_requests" in quirks else MAX_BYTES
    shown: dict[str, Attachment] = {}
    messages: list[Message] = []
    notices: list[Notice] = []
    is_this_turn = True
    for message in reversed(request.messages):
        texts, kept = [message.content], []
        for ref in message.files:
            if (file := request.files.get(ref.id)) is None or ref.id in shown:
                continue
            why = _why_not(ref, file, quirks, room if len(shown) < MAX_SHOWN else 0)
            if why is None:
                kept.append(ref)
                shown[ref.id], room = file, room - len(file.data)
                continue
            texts.append(_as_text(file, why))
            if is_this_turn and not (file.text and why is NO_PDFS):
                notices.append(_notice(file, why))
        if message.files:
            message = replace(message, content="\n\n".join(filter(None, texts)), files=(*kept,))
        messages.append(message)
        is_this_turn = is_this_turn and message.role != "user"
    lifted = _lifted(messages[::-1], "alternating_roles" in quirks)
    return replace(request, messages=[*lifted], files=shown), notices


def _why_not(ref: FileRef, file: Attachment, quirks: Quirks, room: int) -> str | None:
    if file.media_type == PDF:
        if "no_pdfs" in quirks or not quirks & {"pdf_files", "pdf_documents"}:
            return NO_PDFS
    elif "no_images" in quirks:
        return "this model sees no images"
    if not ref.for_model:
        return "the model's service refused it"
    return None if 0 < len(file.data) <= room else "the request has no room for it"


def _as_text(file: Attachment, why: str) -> str:
    start = f"You are not shown {to_json(file.name)}, because {why}."
    if file.text:
        return f"[{start} Its text follows.]\n\n{file.text}"
    return f"[{start} Do not guess at what it shows.]"


def _notice(file: Attachment, why: str) -> Notice:
    if file.text:
        return Notice(f"The model got only the text of '{file.name}': {why}.")
    scan = " It has no text to give instead." if file.media_type == PDF else ""
    return Notice(f"The model was not shown '{file.name}': {why}.{scan}")


def _lifted(messages: list[Message], alternates: bool) -> Iterator[Message]:
    """Move tools' files to a user message after their results, which can hold only text."""
    files: list[FileRef] = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message.role == "tool" and message.files:
            files += message.files
            message = replace(message, files=())
        yield message
        if files and not (following and following.role == "tool"):
            yield from [_PAUSE] if alternates else []
            yield Message("user", FROM_TOOLS, files=(*files,))
            files = []


def files_of(message: Message, request: ModelRequest) -> Sequence[Attachment]:
    return (
        [request.files[r.id] for r in message.files if r.id in request.files]
        if request.files
        else ()
    )


def in_base64(file: Attachment, as_url: bool = True) -> msgspec.Raw:
    """Encode a file as a JSON string. Base64 needs no escaping, so the encoder can skip it."""
    start = f"data:{file.media_type};base64," if as_url else ""
    return msgspec.Raw(b'"%b%b"' % (start.encode(), b64encode(file.data)))
