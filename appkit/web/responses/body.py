"""A Responses request. What we cannot honour is refused by name; what is harmless is ignored."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from appkit.core.errors import InvalidField
from appkit.core.messages import Message, Role
from appkit.web.bodies import MAX_MESSAGE_CHARS, Id, MlflowRunId, check_text

MAX_ITEMS = 100

_ROLES: dict[str, Role] = {
    "user": "user",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
}


class _Part(Struct):
    type: str = "input_text"
    text: str = ""
    refusal: str = ""


class _Item(Struct):
    type: str | None = None
    role: str = "user"
    content: str | list[_Part] | None = None


class ResponsesBody(Struct):
    input: str | list[_Item]
    model: str | None = None
    stream: bool | None = None
    store: bool | None = None
    instructions: Annotated[str, Meta(max_length=MAX_MESSAGE_CHARS)] | None = None
    previous_response_id: Id | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, le=10_000_000)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    mlflow_run_id: MlflowRunId = field(default="", name="mlflowRunId")
    tools: Any = None
    tool_choice: Any = None
    text: dict[str, Any] | None = None
    background: Any = None
    conversation: Any = None
    prompt: Any = None

    def __post_init__(self) -> None:
        wanted_format = (self.text or {}).get("format") or {"type": "text"}
        refused = {
            "tools": (self.tools, "an agent brings its own"),
            "tool_choice": (self.tool_choice not in (None, "auto"), "the agent chooses its tools"),
            "text": (wanted_format != {"type": "text"}, "the only format is text"),
            "background": (self.background, "a run on /api/agents/chat outlives its connection"),
            "conversation": (self.conversation, "use previous_response_id"),
            "prompt": (self.prompt, "use instructions"),
        }
        for name, (asked_for, reason) in refused.items():
            if asked_for:
                raise InvalidField(name, f"{name} is not supported: {reason}")

    @property
    def params(self) -> dict[str, float]:
        given = {"temperature": self.temperature, "top_p": self.top_p}
        return {name: value for name, value in given.items() if value is not None}

    def messages(self) -> list[Message]:
        if isinstance(self.input, str):
            check_text("input", self.input)
            return [Message("user", self.input)]
        if len(self.input) > MAX_ITEMS:
            raise InvalidField("input", f"input array exceeds the {MAX_ITEMS}-item limit")
        messages = [_message(item) for item in self.input if item.type != "reasoning"]
        messages = [message for message in messages if message.content.strip()]
        if not any(message.role == "user" for message in messages):
            raise InvalidField("input", "input must hold a message of the user's")
        return messages


def _message(item: _Item) -> Message:
    if item.type not in (None, "message"):
        raise InvalidField("input", f"input items of type '{item.type}' are not supported")
    if item.role not in _ROLES:
        raise InvalidField("input", f"the role '{item.role}' is not one of {', '.join(_ROLES)}")
    text = _joined(item.content) if isinstance(item.content, list) else item.content or ""
    if len(text) > MAX_MESSAGE_CHARS:
        raise InvalidField("input", f"content exceeds the {MAX_MESSAGE_CHARS}-character limit")
    return Message(_ROLES[item.role], text)


def _joined(parts: list[_Part]) -> str:
    if len(parts) > MAX_ITEMS:
        raise InvalidField("input", f"content array exceeds the {MAX_ITEMS}-item limit")
    for part in parts:
        if part.type not in ("input_text", "output_text", "text", "refusal"):
            raise InvalidField(
                "input", f"content of type '{part.type}' is not supported, only text"
            )
    return "\n".join(part.text or part.refusal for part in parts)
