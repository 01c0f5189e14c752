"""The parts that the chat wire and OpenAI's Responses wire have in common."""

from appkit.core.messages import Outcome, Usage
from appkit.web.sse import Payload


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
