"""A model that says what it is told to."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable

from msgspec.structs import replace

from appkit.core.events import Text, Thinking
from appkit.core.model import Finish, ModelEvent, ModelRequest, RequestedCall
from appkit.core.text import to_json
from appkit.core.tools import Tool
from appkit.errors import ModelError

Part = str | RequestedCall | Thinking | Finish | Exception | asyncio.Event
Reply = Part | list[Part]


def call(tool: str | Tool, /, **arguments: object) -> RequestedCall:
    """A tool call, for a script."""
    return RequestedCall(tool if isinstance(tool, str) else tool.name, to_json(arguments))


class ScriptedModel:
    """Gives one reply for each model call, in order, and fails a call that it did not expect.

    A reply is text, a `call(...)`, an exception to raise, an `asyncio.Event` to wait for, a list
    of those, or a function that makes one from the `ModelRequest`.
    """

    name = "scripted"
    takes_files = True

    def __init__(self, *replies: Reply | Callable[[ModelRequest], Reply]) -> None:
        self.replies = deque(replies)
        self.requests: list[ModelRequest] = []

    def assert_done(self) -> None:
        assert not self.replies, f"the model was never asked for {list(self.replies)}"

    async def run(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        self.requests.append(request)
        if not self.replies:
            raise ModelError(f"The script has no reply for model call {len(self.requests)}.")
        reply = self.replies.popleft()
        reply = reply(request) if callable(reply) else reply
        finish, calls = Finish(), []
        for part in reply if isinstance(reply, list) else [reply]:
            match part:
                case str():
                    yield Text(part)
                case Thinking():
                    yield part
                case RequestedCall():
                    calls.append(part)
                case Finish():
                    finish = part
                case asyncio.Event():
                    await part.wait()
                case BaseException():
                    raise part
                case _:
                    raise ModelError(
                        f"A script's reply is text, a call(...) or an exception, not {part!r:.60}. "
                        'For typed output, write call("final_answer", ...).'
                    )
        yield replace(finish, calls=(*calls, *finish.calls))
