"""A run's events as OpenAI's clients read them.

The output is one message, and the calls that are handed back. The agent's own calls stay out of it,
because those clients take a `function_call` item as a call for them to run.
"""

from collections.abc import Iterator, Sequence

from aiohttp import web

from appkit.core import events
from appkit.core.events import Event
from appkit.core.messages import FileRef, Outcome, ToolCall, thread_of
from appkit.core.results.sources import Citation, citations
from appkit.core.text import to_json
from appkit.runtime.answer import Answer
from appkit.web.chat_wire import (
    approval_fields,
    ending,
    item_event,
    message_item,
    text_delta,
    text_part,
)
from appkit.web.protocols import openai_common as openai
from appkit.web.protocols.ids import handed_back_id
from appkit.web.sse import Payload


def new_response(response_id: str, agent: str, created_at: float, stored: bool) -> Payload:
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(created_at),
        "status": "in_progress",
        "model": agent,
        "output": [],
        "error": None,
        "incomplete_details": None,
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        **({"thread_id": thread_of(response_id)} if stored else {}),
    }


def final_fields(
    request: web.Request, outcome: Outcome, text: str, files: Sequence[FileRef]
) -> Payload:
    """The fields that a response has once it is over."""
    output = [_call_item(outcome.id, call) for call in outcome.handed_back]
    if text or not output:
        status = "completed" if outcome.status == "completed" else "incomplete"
        output.insert(0, message_item(_item_id(outcome.id), status, text))
        output[0]["content"][0]["annotations"] = [
            *map(_annotation, citations(text, outcome.sources)),
            *({"type": "file_path", "file_id": f.id, "index": len(text)} for f in files),
        ]
    fields = {**ending(outcome), "output": output, **openai.our_fields(request, outcome, files)}
    if outcome.reason == "cancelled":
        fields["status"] = "cancelled"
    if outcome.trace_id and _wants_trace_id(request):
        fields["metadata"] = {"trace_id": outcome.trace_id}
    return fields


class ResponsesEncoder:
    def __init__(self, request: web.Request, stored: bool, echoed: Payload) -> None:
        self.answer = Answer()
        self._request, self._stored, self._echoed = request, stored, echoed
        self._has_message = False

    def start(self, stream_id: str, response_id: str, agent: str) -> Payload:
        created_at = int(stream_id[:8] + stream_id[9:13], 16) / 1000  # a UUID starts with its time
        self._opening = new_response(response_id, agent, created_at, self._stored) | self._echoed
        self._stream_id, self._item_id = stream_id, _item_id(response_id)
        self._part = {"item_id": self._item_id, "output_index": 0, "content_index": 0}
        return self._opening

    def response(self) -> Payload:
        """The whole response, once the run has ended."""
        answer = self.answer
        rest = final_fields(self._request, answer.outcome, answer.text, answer.files)
        return self._opening | rest | openai.tool_errors(answer.outcome, answer.calls.values())

    def resumed(self, event: events.Resumed, is_ahead: bool) -> Iterator[Payload]:
        """The protocol cannot take text back, so this event of ours gives the text that stands."""
        self.answer.add(event)
        yield {"type": "appkit.resumed", "attempt": event.attempt, "text": self.answer.text}

    def payloads(self, event: Event) -> Iterator[Payload]:
        if text := self.answer.add(event):
            if not self._has_message:
                yield from self._open_message()
            yield text_delta(self._item_id, 0, text) | {"logprobs": []}
        elif isinstance(event, events.Started):
            response = self.start(event.stream_id, event.response_id, event.agent)
            yield {"type": "response.created", "response": response}
            yield {"type": "response.in_progress", "response": response}
        elif isinstance(event, events.ApprovalPending):
            yield {"type": "appkit.approval_pending", **approval_fields(event, self._stream_id)}
        elif isinstance(event, events.Ended):
            yield from self._end(event.outcome)

    def _open_message(self) -> Iterator[Payload]:
        self._has_message = True
        yield item_event("added", 0, message_item(self._item_id, "in_progress"))
        yield {"type": "response.content_part.added", **self._part, "part": text_part("")}

    def _end(self, outcome: Outcome) -> Iterator[Payload]:
        response = self.response()
        if (
            self._has_message and response["output"][0]["type"] != "message"
        ):  # its text was taken back
            response["output"].insert(0, message_item(self._item_id, "completed", ""))
        for index, item in enumerate(response["output"]):
            yield from self._close_message(item) if "content" in item else _call_events(index, item)
            yield item_event("done", index, item)
        if error := response["error"]:
            error["code"] = openai.failure_code(self._request)
            # The flat fields are OpenAI's documented shape. The nested one makes clients raise.
            yield {"type": "error", **error, "param": None, "error": error}
        yield {"type": f"response.{outcome.status}", "response": response}
        if outcome.trace_id and _wants_trace_id(self._request):
            yield {"trace_id": outcome.trace_id}

    def _close_message(self, item: Payload) -> Iterator[Payload]:
        if not self._has_message:
            yield from self._open_message()
        [part], at = item["content"], self._part
        for index, annotation in enumerate(part["annotations"]):
            added = {"annotation_index": index, "annotation": annotation}
            yield {"type": "response.output_text.annotation.added", **at, **added}
        yield {"type": "response.output_text.done", **at, "text": part["text"], "logprobs": []}
        yield {"type": "response.content_part.done", **at, "part": part}


def _item_id(response_id: str) -> str:
    return response_id.replace("resp_", "msg_", 1)


def _call_item(response_id: str, call: ToolCall) -> Payload:
    call_id = handed_back_id(response_id, call)
    fields = {"call_id": call_id, "name": call.name, "arguments": to_json(call.args)}
    return {"type": "function_call", "id": f"fc_{call_id}", "status": "completed", **fields}


def _call_events(index: int, item: Payload) -> Iterator[Payload]:
    at, arguments = {"item_id": item["id"], "output_index": index}, item["arguments"]
    yield item_event("added", index, item | {"status": "in_progress", "arguments": ""})
    yield {"type": "response.function_call_arguments.delta", **at, "delta": arguments}
    whole = {"name": item["name"], "arguments": arguments}
    yield {"type": "response.function_call_arguments.done", **at, **whole}


def _annotation(citation: Citation) -> Payload:
    source = citation.source
    if source.url:
        return {"type": "url_citation", **openai.url_citation(citation)}
    document = {"file_id": f"source_{source.number}", "filename": source.title}
    return {"type": "file_citation", **document, "index": citation.start}


def _wants_trace_id(request: web.Request) -> bool:
    return request.headers.get("x-mlflow-return-trace-id", "").lower() == "true"
