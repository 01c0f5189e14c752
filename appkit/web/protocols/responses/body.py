"""A Responses request. What we cannot honour is refused by name; what is harmless is ignored."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from appkit.core.text import to_json
from appkit.errors import InvalidField
from appkit.web.bodies import MAX_MESSAGE_CHARS, Id, check_text
from appkit.web.protocols.client_messages import (
    BOUNDED,
    ClientCall,
    ClientFile,
    ClientMessage,
    Name,
    role_of,
    unsupported,
)
from appkit.web.protocols.large_bodies import Pausing
from appkit.web.protocols.openai_common import (
    Format,
    OpenAiBody,
    TokenLimit,
    refuse_unsupported,
    schema_of,
)
from appkit.web.protocols.submission import Submission

MAX_ITEMS = 100  # messages, and parts of one

_OF_TOOLS = "function_call", "function_call_output"
_TEXT = "input_text", "output_text", "text", "refusal"


class _Part(Struct, Pausing):
    type: str = "input_text"
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    file_url: str | None = None
    file_data: str | None = None
    file_id: Id | None = None
    filename: str | None = None


class _Item(Struct, Pausing):
    type: str | None = None
    id: str | int | None = None
    role: str | None = None
    content: str | list[_Part] | None = None
    call_id: str = ""
    name: Name | None = None
    arguments: Any = ""  # other kinds of item use these two names for other things
    output: str | list[_Part] | dict[str, Any] | None = None

    @property
    def item_id(self) -> str:
        return str(self.id or "")

    @property
    def is_reference(self) -> bool:
        is_bare = self.id and not (self.type or self.role or self.content)
        return bool(is_bare) or self.type == "item_reference"


class _Text(Struct):
    format: Format | None = None


class _Conversation(Struct):
    id: Id


class ResponsesBody(OpenAiBody, kw_only=True):
    input: str | Annotated[list[_Item], BOUNDED]
    instructions: Annotated[str, Meta(max_length=MAX_MESSAGE_CHARS)] | None = None
    previous_response_id: Id | None = None
    conversation: Id | _Conversation | None = None
    max_output_tokens: TokenLimit | None = None
    text: _Text | None = None
    background: bool | None = None
    prompt: Any = None

    def __post_init__(self) -> None:
        refuse_unsupported(
            prompt=self.prompt and "use instructions",
            background=self.background and self.store is False and "it needs store",
        )
        if isinstance(self.input, str):
            check_text("input", self.input)
        elif sum(item.type not in (*_OF_TOOLS, "reasoning") for item in self.input) > MAX_ITEMS:
            raise InvalidField("input", f"input array exceeds the {MAX_ITEMS}-item limit")

    @property
    def references(self) -> list[str]:
        items = [] if isinstance(self.input, str) else self.input
        return [item.item_id for item in items if item.is_reference]

    def submission(self, agent: str | None, referred: Mapping[str, ClientMessage]) -> Submission:
        items = [_Item(content=self.input)] if isinstance(self.input, str) else self.input
        sent: list[ClientMessage] = []
        for item in items:
            if item.type == "reasoning":
                continue
            new = referred[item.item_id] if item.is_reference else _decode(item)
            last = sent[-1] if sent else None
            if new.calls and last and last.role == "assistant" and len(last.calls) < MAX_ITEMS:
                # A reply's text and its calls are separate items there, and one message here.
                sent[-1] = ClientMessage(
                    "assistant", last.text, (), [*last.calls, *new.calls], id=last.id
                )
            else:
                sent.append(new)
        submission = self.submission_of(sent, agent)
        submission.previous = self.previous_response_id
        submission.attended = submission.background = bool(self.background)
        submission.instructions, submission.max_tokens = (
            self.instructions or "",
            self.max_output_tokens,
        )
        submission.output = schema_of(self.text.format if self.text else None)
        if named := self.conversation:
            submission.conversation = named if isinstance(named, str) else named.id
        is_resent = submission.conversation and not submission.previous
        return submission.system_as_instructions() if is_resent else submission


def _decode(item: _Item) -> ClientMessage:
    if item.type == "function_call":
        arguments = item.arguments if isinstance(item.arguments, str) else to_json(item.arguments)
        return ClientMessage(
            "assistant", calls=[ClientCall(item.call_id, item.name or "", arguments)]
        )
    if item.type == "function_call_output":
        if isinstance(item.output, dict):
            raise InvalidField("input", "a function_call_output's output is a string or a list")
        return ClientMessage("tool", *_content(item.output), call_id=item.call_id)
    if item.type not in (None, "message"):
        raise InvalidField("input", f"input items of type '{item.type}' are not supported")
    return ClientMessage(role_of(item.role or "user"), *_content(item.content), id=item.item_id)


def _content(content: str | list[_Part] | None) -> tuple[str, list[ClientFile]]:
    if not isinstance(content, list):
        return content or "", []
    if len(content) > MAX_ITEMS:
        raise InvalidField("input", f"content array exceeds the {MAX_ITEMS}-item limit")
    texts, files = [], []
    for part in content:
        if part.type in _TEXT:
            texts.append(part.text or part.refusal)
        elif part.type in ("input_image", "input_file"):
            data = part.image_url or part.file_data or part.file_url or ""
            files.append(ClientFile(data, part.file_id, part.filename))
        else:
            raise unsupported("content", part.type)
    return "\n".join(texts), files
