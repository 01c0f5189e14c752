"""What a trace shows of a value: JSON, in OpenAI's chat form, with no secret, and within a size."""

import os
import re
from typing import Any

from appkit.core.messages import Message, ToolCall
from appkit.core.model import ModelRequest, RequestedCall
from appkit.core.text import to_json, well_formed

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


def environment_secrets() -> list[str]:
    return [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]


class Content:
    def __init__(self, secrets: list[str]) -> None:
        self._secrets = [secret for secret in secrets if len(secret) >= MIN_SECRET_CHARS]

    def json(self, value: object) -> str:
        encoded = to_json(self._plain(value))
        return encoded if len(encoded) <= MAX_VALUE_CHARS else to_json(_cut(encoded))

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        text = _SECRET_SHAPE.sub(rf"\g<keep>{REDACTED}", text)
        return well_formed(_cut(text))  # cut last, or half a secret could stay

    def _plain(self, value: Any) -> object:
        match value:
            case str():
                return self.text(value)
            case dict():
                return {self.text(str(key)): self._plain(item) for key, item in value.items()}
            case list() | tuple():
                return [self._plain(item) for item in value]
            case ModelRequest():
                messages = [Message("system", value.system), *value.messages]
                return self._plain({"messages": messages, "max_tokens": value.max_tokens})
            case Message():
                extras = {"tool_calls": value.tool_calls, "tool_call_id": value.tool_call_id}
                present = {key: item for key, item in extras.items() if item}
                return self._plain({"role": value.role, "content": value.content, **present})
            case ToolCall():
                return {"id": value.id, **self._call(value.name, self.json(value.args))}
            case RequestedCall():
                return self._call(value.name, self.text(value.arguments))
        return value

    def _call(self, name: str, arguments: str) -> dict[str, object]:
        return {"type": "function", "function": {"name": self.text(name), "arguments": arguments}}


def _cut(text: str) -> str:
    over = len(text) - MAX_TEXT_CHARS
    return f"{text[:MAX_TEXT_CHARS]}… [{over} more characters]" if over > 0 else text
