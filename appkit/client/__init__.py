"""Our one client for an app's HTTP API. The terminal chat, evals and tests all use it."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from typing import Any, Self, TypeVar

import aiohttp
import msgspec
from yarl import URL

from appkit.core.files import File, Given, listed, load
from appkit.core.history import STEP_BREAK
from appkit.core.messages import FileRef, Source, new_id
from appkit.core.text import from_json
from appkit.errors import AppKitError, ConfigError
from appkit.net import http
from appkit.net.sse import EventTooLarge, SseParser

__all__ = ["ApiError", "Chat", "Client", "ToolUse"]

T = TypeVar("T")

Headers = Mapping[str, str] | Callable[[], Awaitable[Mapping[str, str]]]
Payload = dict[str, Any]
Approve = bool | Callable[[Payload], bool | Awaitable[bool]]

PATIENCE_SECONDS = 120.0  # enough for an app to restart, or for its database to come back
MAX_EVENT_BYTES = 32 << 20  # the closing event of a message repeats all its text
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


class ApiError(AppKitError):
    """The app refused a request. `status` is 0 if it could not be reached."""

    def __init__(self, message: str, status: int = 0, retry_after: int = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class Client:
    def __init__(self, url: str, headers: Headers | None = None) -> None:
        """`headers` may be a coroutine function, for tokens that expire."""
        self.url = parse_url(url)
        self._headers = headers or {}

    async def chat(
        self,
        message: str = "",
        *,
        files: Sequence[Given | FileRef] = (),
        inputs: Mapping[str, Any] | None = None,
        agent: str | None = None,
        thread_id: str | None = None,
        skill: str | None = None,
        mlflow_run_id: str | None = None,
        idempotency_key: str | None = None,
    ) -> "Chat":
        """Start a turn. A second call with the same `idempotency_key` joins it.

        For that, its `files` must be the same results of `upload`.
        """
        sent = [f if isinstance(f, FileRef) else await self.upload(f) for f in listed(files)]
        fields: Payload = {
            "attachments": [file.id for file in sent],
            "inputs": inputs and {**inputs},
            "agent": agent,
            "threadId": thread_id,
            "skill": skill,
            "mlflowRunId": mlflow_run_id,
        }
        body = {"message": message} | {name: value for name, value in fields.items() if value}
        key = {"Idempotency-Key": idempotency_key or new_id()}
        send = partial(self.open, "POST", "chat", json=body, headers=key)
        return Chat(self, await send(), send)

    async def ask(
        self,
        message: str = "",
        *,
        approve: Approve = False,
        **options: Any,
    ) -> "Chat":
        """Run a `chat` to its end. Calls that need approval are denied unless `approve` says so."""
        return await (await self.chat(message, **options)).finish(approve)

    async def upload(self, file: Given) -> FileRef:
        """Send a path, or a name and its bytes, for a message to attach."""
        file, form = await load(file), aiohttp.FormData(quote_fields=False)
        content = BytesIO(await file.read())
        form.add_field("file", content, filename=file.name, content_type=file.media_type)
        return msgspec.convert(await self.request("POST", "files", data=form), FileRef)

    async def approvals(self) -> list[Payload]:
        """The open requests that this user may decide, the oldest first."""
        found: list[Payload] = []
        cursor = ""
        while cursor is not None:
            page = await self.request("GET", "approvals", params={"cursor": cursor})
            found, cursor = found + page["approvals"], page["nextCursor"]
        return found

    async def decide(
        self,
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
            await with_retries(partial(self.request, "POST", "approve", json=body))
        except ApiError as error:
            if error.status != 404:
                raise
            return False
        return True

    async def thread(self, thread_id: str) -> Payload:
        return dict(await self.request("GET", f"threads/{thread_id}"))

    def as_user(self, user_id: str, token: str | None = None) -> "Client":
        """A client that sends what the Databricks Apps proxy would send for this user."""
        token_header = {"X-Forwarded-Access-Token": token} if token else {}
        return Client(str(self.url), {"X-Forwarded-User": user_id, **token_header})

    async def request(self, method: str, path: str, **options: Any) -> Any:
        """The JSON reply of a route under /api/agents/."""
        try:
            async with await self.open(method, path, **options) as response:
                return await response.json(loads=from_json)
        except (*http.NETWORK_ERRORS, ValueError) as error:
            raise ApiError(f"{self.url} did not answer as an appkit app: {error}") from None

    async def download(self, file_id: str) -> AsyncIterator[bytes]:
        """A file's bytes, a piece at a time."""
        try:
            async with await self.open("GET", f"files/{file_id}") as response:
                async for chunk in response.content.iter_any():
                    yield chunk
        except http.NETWORK_ERRORS:
            raise ApiError("The download broke off, so the file is not whole.") from None

    async def open(self, method: str, path: str, **options: Any) -> aiohttp.ClientResponse:
        headers = await self._headers() if callable(self._headers) else self._headers
        headers = {**headers, **options.pop("headers", {})}
        try:
            url = self.url / "api/agents" / path
            response = await http.send(method, url, headers=headers, **options)
            if response.status == 200:
                return response
            async with response:
                body = await http.read_up_to(response, http.MAX_ERROR_BYTES)
        except http.NETWORK_ERRORS as error:
            raise ApiError(f"Cannot reach {self.url}: {str(error) or 'timed out'}") from None
        status, wait = response.status, response.headers.get("Retry-After", "")
        seconds = int(wait) if wait.isdecimal() else 0
        raise ApiError(f"HTTP {status}: {_reason(response, body)}", status, seconds)


@dataclass
class ToolUse:
    name: str
    args: dict[str, Any]
    agent: str | None = None  # the sub-agent that made the call
    output: str | None = None
    is_error: bool = False
    disposition: str | None = None  # what became of it, once it has its output
    files: list[File] = field(default_factory=list)


class Chat:
    """One turn of a conversation, read as it happens. A cut connection is resumed unnoticed.

    Iterate over it for the events. Its attributes sum up those read so far.
    """

    def __init__(
        self,
        client: Client,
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
        self._client = client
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
        return await self._client.decide(pending, approve, **more)

    async def cancel(self) -> None:
        """Stop the run. Its ending is still to be read."""
        if not self.events:
            await anext(self)
        body = {"streamId": self.stream_id}
        await with_retries(partial(self._client.request, "POST", "cancel", json=body))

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
            reopen = partial(self._client.open, "GET", path, params=after)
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
            call.files = [File(ref, partial(self._client.download, ref.id)) for ref in refs]


async def with_retries(request: Callable[[], Awaitable[T]]) -> T:
    """Repeat a request that is safe to repeat, while the app is down or unreachable."""
    give_up_at, wait = time.monotonic() + PATIENCE_SECONDS, 0.05
    while True:
        try:
            return await request()
        except ApiError as error:
            if error.status not in (0, 502, 503, 504) or time.monotonic() + wait > give_up_at:
                raise
        await asyncio.sleep(wait := min(2 * wait, 1))


def parse_url(text: str) -> URL:
    with suppress(ValueError):
        if (url := URL(text)).scheme in ("http", "https") and url.host:
            return url
    raise ConfigError(f"'{text}' is not a URL. Write it like http://localhost:8000.")


class _Invalid(msgspec.Struct):
    details: dict[str, list[str]]


def _reason(response: aiohttp.ClientResponse, body: bytes) -> str:
    try:
        details = from_json(body, _Invalid).details.items()
        return "; ".join(
            why if field in why else f"{field}: {why}" for field, whys in details for why in whys
        )
    except ValueError:
        return http.Refusal.parse(response.status, body).message or response.reason or ""
