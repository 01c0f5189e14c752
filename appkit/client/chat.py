"""One turn of a conversation, read as it happens. A cut connection is resumed unnoticed."""

from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import aiohttp
import msgspec

from appkit.client.connection import ApiError, Connection, with_retries
from appkit.core.files import File
from appkit.core.history import STEP_BREAK
from appkit.core.messages import FileRef, Source
from appkit.core.text import from_json
from appkit.errors import ConfigError
from appkit.net import http
from appkit.net.sse import EventTooLarge, SseParser

Payload = dict[str, Any]
Approve = bool | Callable[[Payload], bool | Awaitable[bool]]

MAX_EVENT_BYTES = 32 << 20  # the closing event of a message repeats all its text
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


@dataclass
class ToolUse:
    name: str
    args: dict[str, Any]
    agent: str | None = None  # the sub-agent that made the call
    output: str | None = None
    is_error: bool = False
    disposition: str | None = None  # what became of it, once it has its output
    files: list[File] = field(default_factory=list)


async def decide(
    connection: Connection,
    pending: Payload,
    approve: bool,
    *,
    args: Payload | None = None,
    reason: str | None = None,
) -> bool:
    """Answer an `appkit.approval_pending` event, or an item of the inbox. False if too late."""
    if isinstance(approve, str | Mapping | Awaitable):  # these are truthy, even "deny"
        raise ConfigError(f"approve must be True or False, and is {approve!r:.60}.")
    body = {"streamId": pending["stream_id"], "approvalId": pending["approval_id"]}
    body |= {"decision": "approve" if approve else "deny", "args": args, "reason": reason}
    try:
        await with_retries(partial(connection.request, "POST", "approve", json=body))
    except ApiError as error:
        if error.status != 404:
            raise
        return False
    return True


class Chat:
    """Iterate over it for the events. Its attributes sum up those read so far."""

    def __init__(
        self,
        connection: Connection,
        response: aiohttp.ClientResponse,
        send_again: Callable[[], Awaitable[aiohttp.ClientResponse]] | None = None,
    ) -> None:
        """`send_again` safely repeats the request, for a stream that is cut before it has an id."""
        self._send_again = send_again
        self.events: list[Payload] = []
        self.metadata: Payload = {}
        self.status: str | None = None  # completed, incomplete or failed, once it has ended
        self.reason: str | None = None
        self.error: str | None = None
        self.usage: Payload = {}
        self.output: Any = None  # the typed answer, as JSON's own types
        self.sources: list[Source] = []
        self.notices: list[str] = []
        self._connection = connection
        self._response: aiohttp.ClientResponse | None = response
        self._parser = SseParser(MAX_EVENT_BYTES)
        self._unread: deque[bytes] = deque()
        self._messages: dict[str, list[str]] = {}
        self._calls: dict[str, ToolUse] = {}

    @property
    def messages(self) -> list[str]:
        return ["".join(parts) for parts in self._messages.values()]

    @property
    def text(self) -> str:
        return STEP_BREAK.join(self.messages)

    @property
    def tool_calls(self) -> list[ToolUse]:
        return list(self._calls.values())

    @property
    def files(self) -> list[File]:
        """The files that tools gave. Each is downloaded when it is read."""
        return [file for call in self._calls.values() for file in call.files]

    @property
    def thread_id(self) -> str | None:
        return self.metadata.get("threadId")

    @property
    def stream_id(self) -> str | None:
        return self.metadata.get("streamId")

    @property
    def response_id(self) -> str | None:
        return self.events[-1]["response"]["id"] if self.status else None

    @property
    def trace_id(self) -> str | None:
        return self.metadata.get("mlflowTraceId")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Payload:
        """Raises `ApiError` if the stream stops with no ending and cannot be resumed."""
        if self.status:
            raise StopAsyncIteration
        while not self._unread:
            await self._receive()
        try:
            event: Payload = from_json(self._unread.popleft(), Payload)
        except ValueError as error:
            raise ApiError(f"The app sent an event that is not JSON: {error}") from None
        self._note(event)
        if self.status and self._response:
            self._response.release()
        return event

    async def until(self, kind: str) -> Payload:
        """Read on to the next event of this type."""
        async for event in self:
            if event.get("type") == kind:
                return event
        raise ApiError(f"The run ended as {self.status} before {kind}. {self.error or ''}".strip())

    async def finish(self, approve: Approve = False) -> Self:
        """Read to the end, and answer each further request for approval as `approve` says.

        One that others must decide is left to them, and waited for.
        """
        async for event in self:
            if event.get("type") == "appkit.approval_pending" and not event.get("by"):
                answer = approve(event) if callable(approve) else approve
                await self.decide(event, await answer if isinstance(answer, Awaitable) else answer)
        return self

    async def decide(self, pending: Payload, approve: bool, **more: Any) -> bool:
        return await decide(self._connection, pending, approve, **more)

    async def cancel(self) -> None:
        """Stop the run. Its ending is still to be read."""
        if not self.events:
            await anext(self)
        body = {"streamId": self.stream_id}
        await with_retries(partial(self._connection.request, "POST", "cancel", json=body))

    def disconnect(self) -> None:
        """Hang up. The run goes on, and reading further resumes it."""
        if self._response:
            self._response.close()
        self._response = None
        self._unread.clear()

    async def _receive(self) -> None:
        response = self._response = self._response or await self._resume()
        try:
            chunk = await response.content.readany()
            self._unread.extend(data for _, data in self._parser.feed(chunk))
        except http.NETWORK_ERRORS:
            chunk = b""
        except EventTooLarge:
            raise ApiError(f"The app sent an event of over {MAX_EVENT_BYTES >> 20} MiB.") from None
        if not chunk:
            self.disconnect()

    async def _resume(self) -> aiohttp.ClientResponse:
        problem = "The stream stopped with no ending"
        self._parser, reopen = SseParser(MAX_EVENT_BYTES), self._send_again
        if self.stream_id:
            path, after = f"streams/{self.stream_id}", {"after": self.events[-1]["sequence_number"]}
            reopen = partial(self._connection.open, "GET", path, params=after)
        if reopen is None:
            raise ApiError(f"{problem}.")
        self._send_again = None
        try:
            return await with_retries(reopen)
        except ApiError as error:
            raise ApiError(f"{problem}, and cannot be resumed. {error}") from None

    def _note(self, event: Payload) -> None:
        self.events.append(event)
        kind, item = event.get("type"), event.get("item", {})
        if kind == "response.output_text.delta":
            self._messages.setdefault(event["item_id"], []).append(event["delta"])
        elif kind == "appkit.metadata":
            self.metadata |= event["data"]
        elif kind == "appkit.resumed":
            for item_id in event["discarded_item_ids"]:
                self._messages.pop(item_id, None)
        elif kind == "appkit.notice":
            self.notices.append(event["text"])
        elif kind == "appkit.output":
            self.output = event["output"]
        elif kind == "appkit.sources":
            self.sources = msgspec.convert(event["sources"], list[Source])
        elif kind == "error":
            self.error = event["error"]
        elif kind in _ENDINGS:
            response = event.get("response", {})
            self.status = kind.removeprefix("response.")
            self.reason = response.get("incomplete_details", {}).get("reason")
            self.usage = response.get("usage", {})
        elif item.get("type") == "function_call":
            args = from_json(item["arguments"])
            self._calls[item["call_id"]] = ToolUse(item["name"], args, item.get("agent"))
        elif item.get("type") == "function_call_output":
            call = self._calls[item["call_id"]]
            call.output, call.is_error = item["output"], item.get("is_error", False)
            call.disposition = item.get("disposition")
            refs = msgspec.convert(item.get("files", ()), list[FileRef])
            call.files = [File(ref, partial(self._connection.download, ref.id)) for ref in refs]
