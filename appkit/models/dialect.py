"""What a wire protocol must supply, and the parts that the protocols share."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import msgspec

from appkit.core.messages import Message
from appkit.core.model import Finish, ModelEvent, ModelRequest
from appkit.core.sse import Frame
from appkit.core.text import to_json, well_formed
from appkit.core.tools import Toolset
from appkit.models.names import WireNames
from appkit.models.schema import simplify

Json = dict[str, Any]
Quirks = frozenset[str]  # the ways in which one model wants to be asked differently

EMPTY_RESULT = "(no output)"
NO_STREAMING = (
    r"\bstream(ing)?\b.*\b(not|un) ?supported|not support.*\bstream(ing)?\b"
    r"|'stream' does not support|verified to stream"
)


class Reply(Protocol):
    """Assembles one reply, without I/O."""

    over: bool  # the stream has said its last word, good or bad

    def feed(self, frames: list[Frame]) -> list[ModelEvent]: ...

    def feed_whole(self, body: bytes) -> list[ModelEvent]:
        """For a reply that was not streamed."""

    def finish(self) -> Finish:
        """Raises `ModelError` if the reply failed or stopped short."""


class Dialect(Protocol):
    # Each quirk that it can honour, and the words of the 400 by which a model asks for it.
    QUIRKS: ClassVar[Mapping[str, str]]

    def encode(self, request: ModelRequest, quirks: Quirks) -> bytes: ...

    def reply(self, request: ModelRequest) -> Reply: ...


class Functions(NamedTuple):
    """Tools as a model is shown them."""

    names: WireNames
    specs: list[Json]


_functions: WeakKeyDictionary[Toolset, Functions] = WeakKeyDictionary()


def functions_of(tools: Toolset) -> Functions:
    if tools not in _functions:
        names = WireNames(tools.names)
        specs = [
            {
                "name": names.wire(tool.name),
                "description": well_formed(tool.description or tool.name),
                "parameters": msgspec.Raw(to_json(simplify(tool.arguments.schema))),
            }
            for tool in tools
        ]
        _functions[tools] = Functions(names, specs)
    return _functions[tools]


def result_content(message: Message) -> str:
    if message.is_error:
        return to_json({"error": message.content})
    return message.content if message.content.strip() else EMPTY_RESULT
