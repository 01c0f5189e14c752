"""A client's messages, whatever their protocol, and how they become ours.

They are only ever history. They carry no notes, so nothing in them can run or approve a call.
"""

import asyncio
import hashlib
import re
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, NamedTuple
from urllib.parse import unquote_to_bytes

from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from appkit.core.files import MAX_FILES, File, FileGone
from appkit.core.messages import Message, Role, ToolCall
from appkit.core.text import result_text
from appkit.errors import InvalidField
from appkit.runtime.admission import MAX_THREAD_MESSAGES, past_arguments
from appkit.runtime.uploads import received
from appkit.web.bodies import MAX_MESSAGE_CHARS
from appkit.web.files import attachment
from appkit.web.identity import get_caller
from appkit.web.protocols.ids import handed_back_id, response_in
from appkit.web.protocols.large_bodies import Spool

MAX_FILES_IN_REQUEST = 100
MAX_ARGUMENT_CHARS = 200_000
FILE_GONE = "\n\n[A file that was attached here is no longer there.]"  # ends its message's text
FILE_LEFT_OUT = "The model was not shown a file of an earlier message, which is no longer there."

BOUNDED = Meta(max_length=MAX_THREAD_MESSAGES)  # for the lists in a request
Name = Annotated[str, Meta(max_length=200)]

ROLES: dict[str, Role] = {
    "user": "user",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
    "tool": "tool",
}

_DATA_URL = re.compile(r"data:([^,;]{0,200})[^,]{0,200}?(;base64)?,", re.IGNORECASE)
_OUR_URL = re.compile(r"(?:https?://[^/]{1,300})?/api/agents/files/([\w-]{1,64})")
_OTHER_URL = re.compile(r"[a-z][a-z0-9+.-]{0,30}:", re.IGNORECASE)
_WHOLE_ESCAPES = re.compile(r".{1,8000}[^%]*", re.DOTALL)  # a piece that ends just before a `%`


class ClientFile(NamedTuple):
    """A file, given either by its id or as `data`: a data URL, bare base64 or a URL of ours."""

    data: str = ""
    file_id: str | None = None
    name: str | None = None
    media_type: str | None = None

    @property
    def our_id(self) -> str | None:
        return ours[1] if (ours := _OUR_URL.fullmatch(self.data)) else self.file_id

    @property
    def is_elsewhere(self) -> bool:
        """Whether `data` is anything but the file's own bytes."""
        return not _DATA_URL.match(self.data) and bool(_OTHER_URL.match(self.data) or not self.data)


class ClientCall(NamedTuple):
    id: str
    name: str
    arguments: str  # as JSON, which is read only if the thread does not have the call already


class _Function(Struct):
    name: Name
    arguments: str = ""


class FunctionCall(Struct):
    """A call as chat completions and AG-UI write it."""

    id: str
    function: _Function

    def decode(self) -> ClientCall:
        return ClientCall(self.id, self.function.name, self.function.arguments)


class ClientMessage(Struct):
    role: Role
    text: str = ""
    files: Sequence[ClientFile] = ()
    calls: Sequence[ClientCall] = ()
    call_id: str = ""  # of a tool's result
    is_error: bool = False
    id: str = ""  # the client's; on an answer, it may be one that we gave out

    @property
    def is_empty(self) -> bool:
        """An answer with an id of ours is never empty, because it says which response came last."""
        counts = self.role == "tool" or (self.role == "assistant" and response_in(self.id))
        return not (counts or self.text.strip() or self.files or self.calls)


def role_of(name: str) -> Role:
    if name not in ROLES:
        raise InvalidField("messages", f"the role '{name}' is not one of {', '.join(ROLES)}")
    return ROLES[name]


def unsupported(what: str, kind: str) -> InvalidField:
    return InvalidField("messages", f"{what} of type '{kind}' is not supported")


def check_length(message: ClientMessage) -> None:
    if message.role != "assistant" and len(message.text) > MAX_MESSAGE_CHARS:
        raise InvalidField("messages", f"content exceeds the {MAX_MESSAGE_CHARS}-character limit")


def text_of(stored: Message) -> str:
    """A stored question's text, to compare with a client's."""
    return stored.content.removesuffix(FILE_GONE).strip()


def with_files(message: Message, sent: ClientMessage, files: Sequence[File]) -> Message:
    """Attach files to a message. Those of a tool's result are marked for the model to see."""
    refs = (replace(file.ref, for_model=message.role == "tool") for file in files)
    content = message.content + FILE_GONE * (len(files) < len(sent.files))
    return replace(message, content=content, files=tuple(refs))


def messages_of(sent: Sequence[ClientMessage], earlier: Sequence[Message]) -> list[Message]:
    """Convert a client's messages, but not their files.

    Each call gets an id that is unique, and that every model takes.
    """
    if sum(len(item.calls) for item in sent) > MAX_THREAD_MESSAGES:
        raise InvalidField("messages", f"the history has over {MAX_THREAD_MESSAGES} tool calls")
    # By the client's id, our ids of the calls that have no result yet.
    unanswered: defaultdict[str, deque[str]] = defaultdict(deque)
    if outcome := earlier[-1].outcome if earlier else None:
        for handed in outcome.handed_back:
            unanswered[handed.id] = unanswered[handed_back_id(outcome.id, handed)] = deque(
                [handed.id]
            )
    messages: list[Message] = []
    for item in sent:
        if item.role == "tool":
            if not unanswered[item.call_id]:
                problem = f"no tool call is waiting for a result with the id '{item.call_id}'"
                raise InvalidField("messages", problem)
            answers = unanswered[item.call_id].popleft()
            text = result_text(item.text)
            messages.append(Message("tool", text, tool_call_id=answers, is_error=item.is_error))
            continue
        check_length(item)
        for call in item.calls:  # a result is for the latest step that used its id
            unanswered[call.id].clear()
        place = len(earlier) + len(messages)
        calls = [_call(call, place, number) for number, call in enumerate(item.calls)]
        for theirs, ours in zip(item.calls, calls, strict=True):
            unanswered[theirs.id].append(ours.id)
        messages.append(Message(item.role, item.text, tool_calls=tuple(calls)))
    return messages


async def files_of(
    request: web.Request, sent: Sequence[ClientMessage], spool: Spool, are_earlier: bool = False
) -> list[list[File]]:
    """The files of each message, checked and ready to be stored.

    One that is gone is left out, unless the newest message has it. A client sends its history
    again and again, so a refusal would end the conversation.
    """
    counts = [len(item.files) for item in sent]
    if max(counts) > MAX_FILES or sum(counts) > MAX_FILES_IN_REQUEST:
        limits = f"{MAX_FILES} files, and a request {MAX_FILES_IN_REQUEST}"
        raise InvalidField("messages", f"a message may have {limits}")
    newest = next(item for item in reversed(sent) if item.role != "system")
    found: list[list[File]] = [[] for _ in sent]
    for item, files in zip(sent, found, strict=True):
        for file in item.files:
            try:
                files.append(await _file(request, file, spool))
            except FileGone:
                if item is newest and not are_earlier:
                    raise
    return found


def content_of(attached: ClientFile, spool: Spool) -> tuple[str, str | None, AsyncIterator[bytes]]:
    """The name, the declared type and the bytes of a file that came inside the request."""
    data, _, name, media_type = attached
    if head := _DATA_URL.match(data):
        data, media_type = data[head.end() :], head[1] or media_type
    name = name or ("image" if (media_type or "").startswith("image/") else "file")
    if head and not head[2]:
        spool.require_whole("messages", data)
        return name, media_type, _unescaped(data)
    return name, media_type, spool.decoded(data, name)


def _call(call: ClientCall, place: int, number: int) -> ToolCall:
    if not call.name or len(call.arguments) > MAX_ARGUMENT_CHARS:
        problem = f"a call needs a name, and arguments of at most {MAX_ARGUMENT_CHARS} characters"
        raise InvalidField("messages", problem)
    # The same history gives the same ids, so that the model's prompt cache still hits.
    digest = hashlib.sha256(f"{place} {number} {call.id}".encode()).hexdigest()
    return ToolCall(f"call_{digest[:32]}", call.name, past_arguments(call.arguments))


async def _file(request: web.Request, attached: ClientFile, spool: Spool) -> File:
    if file_id := attached.our_id:
        return await attachment(request, file_id)
    if attached.is_elsewhere:
        problem = "a file must come as a data URL or by its id, because no URL is ever fetched"
        raise InvalidField("messages", problem)
    name, media_type, content = content_of(attached, spool)
    return await received(get_caller(request).user_id, name, content, media_type)


async def _unescaped(text: str) -> AsyncIterator[bytes]:
    """The bytes of a data URL that is not base64. Other requests get a turn between its pieces."""
    for piece in _WHOLE_ESCAPES.finditer(text):
        yield unquote_to_bytes(piece[0])
        await asyncio.sleep(0)
