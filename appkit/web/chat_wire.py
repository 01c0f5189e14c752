"""A run's events as AppKit's chat clients read them.

That wire borrows its items from OpenAI's Responses API, whose encoder uses the same parts.
"""

from collections.abc import Iterator
from typing import assert_never

from appkit.core import events
from appkit.core.events import Event, Origin
from appkit.core.messages import Outcome, Usage
from appkit.core.text import to_json
from appkit.web.sse import Payload


class ChatEncoder:
    def __init__(self, stream_id: str) -> None:
        self._stream_id = stream_id
        self._index = -1
        self._message_id = ""  # of the open message
        self._said: list[str] = []

    def payloads(self, event: Event) -> Iterator[Payload]:
        match event:
            case events.Text(text, None):
                if not self._said:
                    self._message_id = self._next_id("msg")
                    item = message_item(self._message_id, "in_progress")
                    yield item_event("added", self._index, item)
                self._said.append(text)
                yield text_delta(self._message_id, self._index, text)
            case events.Started():
                thread = {"threadId": event.thread_id} if event.thread_id else {}
                data = {**thread, "streamId": event.stream_id, "agent": event.agent}
                yield {"type": "appkit.metadata", "data": data}
            case events.Ended(outcome):
                yield from self._close(
                    "completed" if outcome.status == "completed" else "incomplete"
                )
                if outcome.sources:
                    yield {"type": "appkit.sources", "sources": outcome.sources}
                if outcome.has_output:
                    yield {"type": "appkit.output", "output": outcome.output}
                if outcome.error:
                    yield {"type": "error", "error": outcome.error}
                response = ending(outcome) | ({"model": outcome.model} if outcome.model else {})
                yield {"type": f"response.{outcome.status}", "response": response}
            case events.Text(text, origin):
                yield {"type": "appkit.subagent.delta", "delta": text, **_from(origin)}
            case events.Thinking(text, origin):
                yield {"type": "appkit.thinking", "content": text, **_from(origin)}
            case events.ToolCalled(call, origin):
                fields = {"call_id": call.id, "name": call.name, "arguments": to_json(call.args)}
                yield from self._tool_item("function_call", "fc", fields | _from(origin))
            case events.ToolReturned(call_id, output, is_error, origin, disposition, files):
                result: Payload = {"call_id": call_id, "output": output, "is_error": is_error}
                result["disposition"] = disposition or ("error" if is_error else "ok")
                result |= {"files": files} if files else {}
                yield from self._tool_item(
                    "function_call_output", "fc_output", result | _from(origin)
                )
            case events.ApprovalPending():
                yield {"type": "appkit.approval_pending", **approval_fields(event, self._stream_id)}
            case events.ApprovalResolved(approval_id, decision, verdict):
                settled = {"approval_id": approval_id, "decision": decision, "approval": verdict}
                yield {"type": "appkit.approval_resolved", **settled}
            case events.Retrying(attempt, wait_ms):
                yield {"type": "appkit.retrying", "attempt": attempt, "wait_ms": wait_ms}
            case events.FellBack(model, down, origin):
                yield {"type": "appkit.fallback", "model": model, "down": down, **_from(origin)}
            case events.Notice(text):
                yield {"type": "appkit.notice", "text": text}
            case events.Trimmed(left_out, shortened, origin, summarised):
                counts = {"messages_left_out": left_out, "results_shortened": shortened}
                yield {
                    "type": "appkit.trimmed",
                    **counts,
                    "summarised": summarised,
                    **_from(origin),
                }
            case events.ToolsUnavailable(server, reason):
                yield {"type": "appkit.tools_unavailable", "server": server, "reason": reason}
            case events.Waiting(reason):
                yield {"type": "appkit.waiting", "reason": reason}
            case events.Resumed() | events.Unknown():
                pass
            case events.Traced(trace_id):
                yield {"type": "appkit.metadata", "data": {"mlflowTraceId": trace_id}}
            case _:
                assert_never(event)

    def resumed(self, event: events.Resumed, is_ahead: bool) -> Iterator[Payload]:
        """Only a message can have been cut. Its id is skipped even if it never began."""
        was_sent = bool(self._said) or is_ahead
        cut = self._message_id if self._said else self._next_id("msg")
        item = message_item(cut, "incomplete", "".join(self._said))
        self._said.clear()
        yield item_event("done", self._index, item) if was_sent else {}
        discarded = [cut] if was_sent else []
        yield {"type": "appkit.resumed", "attempt": event.attempt, "discarded_item_ids": discarded}

    def _next_id(self, kind: str) -> str:
        self._index += 1
        return f"{kind}_{self._stream_id[:-6]}{self._index:06x}"

    def _close(self, status: str) -> Iterator[Payload]:
        if self._said:
            item = message_item(self._message_id, status, "".join(self._said))
            self._said.clear()
            yield item_event("done", self._index, item)

    def _tool_item(self, kind: str, prefix: str, fields: Payload) -> Iterator[Payload]:
        yield from self._close("completed")
        item = {"type": kind, "id": self._next_id(prefix), **fields}
        yield item_event("added", self._index, item)
        yield item_event("done", self._index, item)


def _from(origin: Origin | None) -> Payload:
    return {"agent": origin.agent, "parent_call_id": origin.parent_call_id} if origin else {}


# The parts that the Responses encoder uses too.


def approval_fields(event: events.ApprovalPending, stream_id: str) -> Payload:
    return {
        "approval_id": event.approval_id,
        "stream_id": stream_id,
        "call_id": event.call.id,
        "tool_name": event.call.name,
        "args": event.call.args,
        "annotations": event.annotations,
        "expires_at": event.expires_at,
        "by": event.by or None,
        "editable": event.editable,
    }


def text_part(text: str) -> Payload:
    return {"type": "output_text", "text": text, "annotations": []}


def message_item(item_id: str, status: str, text: str | None = None) -> Payload:
    content = [] if text is None else [text_part(text)]
    return {
        "type": "message",
        "id": item_id,
        "role": "assistant",
        "status": status,
        "content": content,
    }


def item_event(stage: str, index: int, item: Payload) -> Payload:
    return {"type": f"response.output_item.{stage}", "output_index": index, "item": item}


def text_delta(item_id: str, index: int, text: str) -> Payload:
    return {
        "type": "response.output_text.delta",
        "item_id": item_id,
        "output_index": index,
        "content_index": 0,
        "delta": text,
    }


def ending(outcome: Outcome) -> Payload:
    """The fields of a response that say how it ended."""
    fields: Payload = {"id": outcome.id, "status": outcome.status, "usage": _usage(outcome.usage)}
    if outcome.reason:
        fields["incomplete_details"] = {"reason": outcome.reason}
    if outcome.error:
        fields["error"] = {"code": "server_error", "message": outcome.error}
    return fields


def _usage(usage: Usage) -> Payload:
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens},
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
