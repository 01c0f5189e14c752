"""What a trace shows of a recorded turn: its spans, with the attributes that MLflow reads.

Each value is JSON, in OpenAI's chat form, with no secret and within a size.
"""

import os
import re
from typing import Any

import msgspec
from msgspec import Struct

from appkit.core.messages import Message, ToolCall, Usage
from appkit.core.model import RequestedCall
from appkit.core.text import to_json, well_formed
from appkit.tracing.recording import Prompt, RecordedSpan, RecordedTurn

MAX_TEXT_CHARS = 20_000
MAX_VALUE_CHARS = 250_000
MIN_SECRET_CHARS = 8  # a shorter one would match ordinary words
REDACTED = "[redacted]"

_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|_KEY)$")
# Databricks' tokens and secrets, JWTs, and the password in a URL. They catch what is not known by
# value, such as the user's previous token in the thread's history.
_SECRET_SHAPE = re.compile(
    r"d(?:api|ose)[0-9a-f]{32}(?:-\d)?"
    r"|eyJ(?<![\w-]eyJ)[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
    r"|(?P<keep>://[^\s:/@]{1,200}:)[^\s/@]{1,200}(?=@)"
)
_INLINE_FILE = re.compile(r"(?<=;base64,)[A-Za-z0-9+/]{64,}=*")


class ShownSpan(Struct, eq=False):
    name: str
    parent: "ShownSpan | None"
    started_ns: int
    ended_ns: int
    error: str
    usage: Usage
    attributes: dict[str, Any]  # in JSON's own types


def shown_spans(turn: RecordedTurn, content: "Content") -> list[ShownSpan]:
    """Flatten a turn's spans, each parent before its children."""
    shown: list[ShownSpan] = []

    def add(span: RecordedSpan, parent: ShownSpan | None) -> None:
        # A sub-agent that is abandoned at shutdown can outlive its turn.
        error = span.error if span.ended_ns else "interrupted"
        own = ShownSpan(
            content.text(span.name),
            parent,
            span.started_ns,
            span.ended_ns or turn.ended_ns or span.started_ns,
            content.text(error or ""),
            span.usage or Usage(),
            _attributes(span, content),
        )
        shown.append(own)
        for child in span.children:
            add(child, own)

    add(turn, None)
    return shown


def _attributes(span: RecordedSpan, content: "Content") -> dict[str, Any]:
    values: dict[str, Any] = {"mlflow.spanType": span.kind}
    outputs = span.outputs
    if isinstance(span.inputs, Prompt):
        reply = outputs if isinstance(outputs, dict) else {"content": outputs}
        outputs = {"choices": [{"message": {"role": "assistant", **reply}}]}
        values["mlflow.message.format"] = "openai"
        values["mlflow.llm.model"] = content.text(span.name)
        values["appkit.tools"] = list(span.inputs.tools)
    if span.usage:  # on model calls alone, so that no sum counts a token twice
        values["mlflow.chat.tokenUsage"] = tokens(span.usage)
    values["mlflow.spanInputs"] = content.value(span.inputs)
    values["mlflow.spanOutputs"] = content.value(outputs)
    return values


def tokens(usage: Usage) -> dict[str, int]:
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        **({"cache_read_input_tokens": usage.cached_tokens} if usage.cached_tokens else {}),
    }


def environment_secrets() -> list[str]:
    return [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]


class Content:
    """Turns one trace's values into JSON. It caches messages, which each model call repeats."""

    def __init__(self, secrets: list[str]) -> None:
        self._secrets = [secret for secret in secrets if len(secret) >= MIN_SECRET_CHARS]
        self._messages: dict[int, object] = {}  # by identity; the turn keeps them alive

    def value(self, value: object) -> object:
        """Convert a value to JSON's own types, without secrets and within the size limit."""
        plain = self._plain(value)
        encoded = to_json(plain)
        return plain if len(encoded) <= MAX_VALUE_CHARS else _cut(encoded)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        # The patterns take thirty times as long as these searches.
        if "://" in text or "eyJ" in text or "dapi" in text or "dose" in text:
            text = _SECRET_SHAPE.sub(rf"\g<keep>{REDACTED}", text)
        if ";base64," in text:
            text = _INLINE_FILE.sub("[a file's bytes]", text)
        return well_formed(_cut(text))  # cut last, or half a secret could stay

    def _plain(self, value: Any) -> object:
        match value:
            case str():
                return self.text(value)
            case Message():
                if id(value) not in self._messages:
                    self._messages[id(value)] = self._message(value)
                return self._messages[id(value)]
            case dict():
                return {self.text(str(key)): self._plain(item) for key, item in value.items()}
            case list() | tuple():
                return [self._plain(item) for item in value]
            case None | int() | float():
                return value
            case Prompt():
                system = {"role": "system", "content": self.text(value.system)}
                messages = [system, *map(self._plain, value.messages)]
                return {"messages": messages, "max_tokens": value.max_tokens}
            case ToolCall():
                return {"id": value.id, **self._call(value.name, to_json(self.value(value.args)))}
            case RequestedCall():
                return self._call(value.name, self.text(value.arguments))
            case bytes() | bytearray() | memoryview():
                return f"[{len(value)} bytes]"
        binary = bytes, bytearray, memoryview
        return self._plain(msgspec.to_builtins(value, builtin_types=binary, enc_hook=_type_name))

    def _message(self, message: Message) -> object:
        shown: dict[str, object] = {"role": message.role, "content": self.text(message.content)}
        for name in "tool_calls", "tool_call_id", "files":
            if extra := getattr(message, name):
                shown[name] = self._plain(extra)
        return shown

    def _call(self, name: str, arguments: str) -> dict[str, object]:
        return {"type": "function", "function": {"name": self.text(name), "arguments": arguments}}


def _type_name(value: object) -> str:
    return f"[{type(value).__name__}]"


def _cut(text: str) -> str:
    over = len(text) - MAX_TEXT_CHARS
    return f"{text[:MAX_TEXT_CHARS]}… [{over} more characters]" if over > 0 else text
