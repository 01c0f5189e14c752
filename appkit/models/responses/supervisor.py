"""The Supervisor API: a Responses endpoint that runs Databricks' hosted tools itself."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import ClassVar

import msgspec
import structlog

from appkit.core.errors import ContextTooLong, ModelError
from appkit.core.hosted import HostedTool
from appkit.core.model import Finish, ModelEvent, ModelRequest
from appkit.models.dialect import Quirks
from appkit.models.endpoint import Endpoint
from appkit.models.names import WireNames
from appkit.models.responses.reply import Event, Failure, Item, ResponsesReply, reason_in
from appkit.models.transport import HttpAdapter
from appkit.workspace.http import Refusal

log = structlog.get_logger()

MAX_EVENT_KINDS = 100
RETIRED = (
    "Databricks retired the Supervisor API on 2026-09-30. Give the agent an ordinary model, such "
    'as model="{model}": genie_space, uc_function and uc_connection then run as managed MCP '
    "servers."
)
_PREFIX = "Supervisor API error"


class SupervisorAdapter(HttpAdapter):
    hosts_tools = True

    def __init__(self, model: str, endpoint: Endpoint, timeout_ms: int) -> None:
        super().__init__(model, endpoint, _Dialect(model))
        self._timeout_ms = timeout_ms

    async def run(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        deadline = asyncio.get_running_loop().time() + self._timeout_ms / 1000
        async with aclosing(super().run(request)) as events:
            while True:
                try:
                    async with asyncio.timeout_at(deadline):  # which must not span a yield
                        event = await anext(events, None)
                except TimeoutError:
                    late = f"no full answer within {self._timeout_ms} ms (timeout_ms)."
                    raise ModelError(_worded("transport", late)) from None
                except ModelError as error:
                    if str(error).startswith(_PREFIX):  # in mid-stream, so never to be repeated
                        raise ModelError(str(error)) from None
                    if isinstance(error, ContextTooLong):
                        raise
                    raise ModelError(_worded("transport", str(error))) from None
                if event is None:
                    return
                yield event

    def may_repeat(self, refusal: Refusal) -> bool:
        """After any other failure, a hosted tool may already have run."""
        return refusal.status == 429

    def failure(self, refusal: Refusal) -> ModelError:
        error = super().failure(refusal)
        if isinstance(error, ContextTooLong) or refusal.status in (0, 401, 429):
            return error
        way_out = RETIRED.format(model=self.name)
        return ModelError(f"it answered {refusal.status}: {refusal.message} {way_out}")


class _Dialect:
    QUIRKS: ClassVar[Mapping[str, str]] = {}  # the request has nothing optional

    def __init__(self, model: str) -> None:
        self._model = model

    def encode(self, request: ModelRequest, quirks: Quirks) -> bytes:
        said = [m for m in request.messages if m.role != "tool" and m.content.strip()]
        turns = [{"role": message.role, "content": message.content} for message in said]
        alone = [message.role for message in said] == ["user"]
        body: dict[str, object] = {"model": self._model, "stream": True}
        body["input"] = said[0].content if alone else turns
        if request.system:
            body["instructions"] = request.system
        if request.hosted_tools:
            body["tools"] = [_spec(tool) for tool in request.hosted_tools]
        return msgspec.json.encode(body)

    def reply(self, request: ModelRequest) -> ResponsesReply:
        return _Reply(self._model)


class _Reply(ResponsesReply):
    def __init__(self, model: str) -> None:
        super().__init__(model, WireNames(()))
        self._kinds: Counter[str] = Counter()

    def finish(self) -> Finish:
        """The counts are the only trace of what the hosted tools did."""
        log.info("a Supervisor API stream ended", events=dict(self._kinds))
        return super().finish()

    def _decode(self, data: bytes) -> Event | None:
        """The service relays its tools' events, in shapes of their own. They are skipped."""
        try:
            event = super()._decode(data)
        except ModelError:
            event = None
        kind = event.type[:100] if event and event.type else "other"
        if kind in self._kinds or len(self._kinds) < MAX_EVENT_KINDS:
            self._kinds[kind] += 1
        return event

    def _take_item(self, item: Item) -> None:
        if item.type == "message":
            super()._take_item(item)
        elif "error" in (item.type, item.id):
            raise Failure("upstream_tool", reason_in(item.error or "a hosted tool failed"))

    def _describe(self, failure: Failure) -> str:
        return _worded(failure.code, str(failure))


def _spec(tool: HostedTool) -> dict[str, object]:
    fields = {"genie_space": "id", "knowledge_assistant": "knowledge_assistant_id"}
    payload = {fields.get(tool.kind, "name"): tool.id, "description": tool.description}
    return {"type": tool.kind, tool.kind: payload}


def _worded(code: str, detail: str) -> str:
    return f"{_PREFIX} ({code}): {detail}"
