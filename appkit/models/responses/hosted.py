"""Services that run tools themselves, and take none of ours. Both speak the Responses protocol.

- A serving endpoint that is itself an agent, such as a Knowledge Assistant.
- The Supervisor API, which runs Databricks' hosted tools.
"""

from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import msgspec

from appkit.core.hosted import HostedTool
from appkit.core.messages import Message
from appkit.core.model import Finish, ModelEvent, ModelRequest, ServiceError, for_log
from appkit.errors import ContextTooLong, ModelError
from appkit.logs import log
from appkit.models.decoding import Broken
from appkit.models.dialect import Json, WireNames
from appkit.models.endpoint import Endpoint
from appkit.models.families import Quirks
from appkit.models.media import TEXT_ONLY
from appkit.models.negotiation import Route
from appkit.models.responses.reply import Event, Item, ResponsesReply, reason_in
from appkit.models.transport import HttpAdapter
from appkit.net.http import Refusal

MAX_EVENT_KINDS = 100
RETIRED = (
    "Databricks retired the Supervisor API on 2026-09-30. Give the agent an ordinary model, such "
    'as model="{model}": genie_space, uc_function and uc_connection then run as managed MCP '
    "servers."
)
_PREFIX = "Supervisor API error"


class AgentDialect:
    runs_tools = True

    def __init__(self, model: str) -> None:
        self._model = model

    def encode(self, request: ModelRequest, quirks: Quirks) -> bytes:
        system = [{"role": "system", "content": request.system}] if request.system else []
        body = {"input": system + _spoken(request.messages), **request.params}
        return msgspec.json.encode(body | {"stream": "no_streaming" not in quirks})

    def reply(self, request: ModelRequest, quirks: Quirks) -> ResponsesReply:
        return _AgentReply(self._model, WireNames(()))


class _AgentReply(ResponsesReply):
    def _take_item(self, item: Item) -> None:
        if item.type == "mcp_approval_request":
            raise ModelError("it asks to have a tool call of its own approved, which appkit cannot")
        if item.type in ("message", "reasoning"):
            super()._take_item(item)


def _spoken(messages: Sequence[Message]) -> list[Json]:
    """What the user and the assistant said, without tool calls and their results."""
    said = [m for m in messages if m.role != "tool" and m.content.strip()]
    return [{"role": message.role, "content": message.content} for message in said]


class HostedToolsAdapter(HttpAdapter):
    OVERDUE = "no full answer within {} ms (timeout_ms)."
    hosts_tools = True

    def __init__(self, model: str, endpoint: Endpoint, timeout_ms: int) -> None:
        super().__init__(model, [Route(endpoint, _SupervisorDialect(model))], TEXT_ONLY, timeout_ms)

    async def run(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        try:
            async with aclosing(super().run(request)) as events:
                async for event in events:
                    yield event
        except ModelError as error:
            if isinstance(error, ContextTooLong) or str(error).startswith(_PREFIX):
                raise
            raise _as(error, _error("transport", str(error), for_log(error))) from None

    def failure(self, refusal: Refusal, route: Route, begun: bool = False) -> ServiceError:
        error = super().failure(refusal, route, begun)
        if isinstance(error, ContextTooLong) or refusal.status in (0, 401, 429):
            return error
        start, way_out = f"it answered {refusal.status}", RETIRED.format(model=self.name)
        text = f"{start}: {refusal.message} {way_out}"
        return _as(error, ServiceError(text, f"{start}. {way_out}"))


class _SupervisorDialect:
    runs_tools = True

    def __init__(self, model: str) -> None:
        self._model = model

    def encode(self, request: ModelRequest, quirks: Quirks) -> bytes:
        turns = _spoken(request.messages)
        alone = [turn["role"] for turn in turns] == ["user"]
        body: dict[str, object] = {"model": self._model, "stream": True}
        body["input"] = turns[0]["content"] if alone else turns
        if request.system:
            body["instructions"] = request.system
        if request.hosted_tools:
            body["tools"] = [_spec(tool) for tool in request.hosted_tools]
        return msgspec.json.encode(body)

    def reply(self, request: ModelRequest, quirks: Quirks) -> ResponsesReply:
        return _SupervisorReply(self._model)


class _SupervisorReply(ResponsesReply):
    def __init__(self, model: str) -> None:
        super().__init__(model, WireNames(()))
        self._kinds: Counter[str] = Counter()

    def finish(self) -> Finish:
        """Log how many events of each kind came, the only trace of what the hosted tools did."""
        log.info("a Supervisor API stream ended", events=dict(self._kinds))
        try:
            return super().finish()
        except Broken as broken:
            raise _error(broken.kind, broken.refusal.message, "the reply failed.") from None

    def _decode(self, data: bytes) -> Event | None:
        """Decode an event, and skip those that the service relays from its tools."""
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
            raise Broken(reason_in(item.error or "a hosted tool failed"), "upstream_tool")


def _spec(tool: HostedTool) -> dict[str, object]:
    fields = {"genie_space": "id", "knowledge_assistant": "knowledge_assistant_id"}
    payload = {fields.get(tool.kind, "name"): tool.id, "description": tool.description}
    return {"type": tool.kind, tool.kind: payload}


def _as(original: ModelError, reworded: ServiceError) -> ServiceError:
    """Copy to a reworded error the fields that decide whether another model may be asked."""
    if isinstance(original, ServiceError):
        reworded.is_outage, reworded.status = original.is_outage, original.status
        reworded.retry_after = original.retry_after
    return reworded


def _error(code: str, detail: str, summary: str) -> ServiceError:
    return ServiceError(f"{_PREFIX} ({code}): {detail}", f"{_PREFIX} ({code}): {summary}")
