"""OpenAI's chat completions. The agent's own calls are left out, or clients would run them."""

import time
from collections.abc import Iterator
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct

from appkit.core.events import Ended, Event, Started
from appkit.core.messages import Outcome, thread_of
from appkit.core.results.sources import citations
from appkit.core.text import to_json
from appkit.runtime.answer import Answer
from appkit.web.bodies import in_thread_if_large
from appkit.web.protocols import openai_common as openai
from appkit.web.protocols.client_messages import (
    BOUNDED,
    ClientFile,
    ClientMessage,
    FunctionCall,
    Name,
    role_of,
    unsupported,
)
from appkit.web.protocols.ids import handed_back_id
from appkit.web.protocols.large_bodies import Pausing, large_body
from appkit.web.protocols.openai_common import Format, OpenAiBody, TokenLimit
from appkit.web.protocols.submission import Submission, Submitted, submit
from appkit.web.replies import Problem, json_reply, off_loop_if_cited, openai_error
from appkit.web.sse import CUT_OFF, DONE, Payload, send_data

routes = web.RouteTableDef()

Penalty = Annotated[float, Meta(ge=-2, le=2)]

_FIELDS = {"output": "response_format", "inputs": "custom_inputs"}


class _File(Struct):
    url: str = ""
    file_data: str = ""
    file_id: Name | None = None
    filename: str | None = None


class _Part(Struct, Pausing):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: _File | str | None = None
    file: _File | None = None


class _Message(Struct, Pausing):
    role: str
    content: str | Annotated[list[_Part], BOUNDED] | None = None
    tool_calls: Annotated[list[FunctionCall], BOUNDED] | None = None
    tool_call_id: str | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class CompletionsBody(OpenAiBody, kw_only=True):
    messages: Annotated[list[_Message], BOUNDED]
    stream_options: _StreamOptions | None = None
    response_format: Format | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    stop: Name | Annotated[list[Name], Meta(max_length=16)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    reasoning_effort: Name | None = None
    n: int | None = None
    logprobs: Any = None
    logit_bias: Any = None
    audio: Any = None
    functions: Any = None
    web_search_options: Any = None

    def submission(self, agent: str | None) -> Submission:
        openai.refuse_unsupported(
            n=self.n not in (None, 1) and "an agent gives one answer",
            logprobs=self.logprobs and "an answer may take several model calls",
            logit_bias=self.logit_bias and "the agent chooses its model, and so its tokens",
            audio=self.audio and "the answer is text",
            functions=self.functions and "use tools",
            web_search_options=self.web_search_options is not None and "agents bring their tools",
        )
        submission = self.submission_of([*map(_decode, self.messages)], agent)
        submission.max_tokens = self.max_completion_tokens or self.max_tokens
        submission.output = openai.schema_of(self.response_format)
        submission.params |= openai.without_none(
            stop=self.stop or None,
            frequency_penalty=self.frequency_penalty or None,
            presence_penalty=self.presence_penalty or None,
            reasoning_effort=self.reasoning_effort,
        )
        # As at OpenAI, nothing is stored by default, unless a later request will need the steps.
        if self.store is None:
            submission.store = bool(submission.conversation or submission.tools)
        return submission.system_as_instructions()


def _decode(message: _Message) -> ClientMessage:
    content = message.content or ""
    parts = [_Part("text", content)] if isinstance(content, str) else content
    texts, files = [], []
    for part in parts:
        if part.type in ("text", "refusal"):
            texts.append(part.text or part.refusal)
        elif part.type in ("image_url", "file") and (file := part.image_url or part.file):
            file = _File(file) if isinstance(file, str) else file
            files.append(ClientFile(file.url or file.file_data, file.file_id, file.filename))
        else:
            raise unsupported("content", part.type)
    calls = [call.decode() for call in message.tool_calls or ()]
    role, call_id = role_of(message.role), message.tool_call_id or ""
    return ClientMessage(role, "\n".join(texts), files, calls, call_id)


@routes.post("/chat/completions")
@routes.post("/v1/chat/completions")
@routes.post("/api/agents/chat/completions")
@routes.post("/api/agents/v1/chat/completions")
async def create(request: web.Request) -> web.StreamResponse:
    async with large_body(request, CompletionsBody) as (body, spool):
        agent = await openai.named_agent(request, body.model)
        submission = await in_thread_if_large(request, body.submission, agent)
        submitted = await submit(request, body, spool, submission)
    with submitted:
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        encoder = _Encoder(request, submitted, with_usage)
        if body.stream:
            return await send_data(request, submitted.run, encoder)
        await openai.read_to_end(request, submitted.run, encoder.answer)
    return json_reply(await off_loop_if_cited(encoder.answer.outcome, encoder.completion))


def error_reply(request: web.Request, problem: Problem) -> web.Response:
    return openai_error(request, problem.renamed(_FIELDS))


class _Encoder:
    def __init__(self, request: web.Request, submitted: Submitted, with_usage: bool) -> None:
        self.answer, self.is_over = Answer(), False
        self._request, self._with_usage, self._is_stored = request, with_usage, submitted.is_stored
        self._head = {
            "id": submitted.entry.response_id,
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": submitted.entry.agent,
        }

    def completion(self) -> Payload:
        outcome, text = self.answer.outcome, self.answer.text
        content = text or (None if outcome.handed_back else "")
        message = {"role": "assistant", "content": content, **self._calls_and_citations()}
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(outcome)}
        whole = {"object": "chat.completion", "choices": [choice], "usage": _usage(outcome)}
        return self._head | whole | self._our_fields()

    def payloads(self, event: Event) -> Iterator[object]:
        if text := self.answer.add(event):
            yield self._chunk({"content": text})
        elif isinstance(event, Started):
            yield self._chunk({"role": "assistant", "content": ""})
        elif isinstance(event, Ended):
            self.is_over, outcome = True, event.outcome
            if outcome.error:
                yield _error(outcome.error, openai.failure_code(self._request))
                return
            if more := self._calls_and_citations():
                for index, call in enumerate(more.get("tool_calls", ())):
                    call["index"] = index
                yield self._chunk(more)
            yield self._chunk({}, _finish_reason(outcome)) | self._our_fields()
            if self._with_usage:
                yield self._head | {"choices": [], "usage": _usage(outcome)}
            yield DONE

    def cut_off(self) -> Iterator[object]:
        yield _error(CUT_OFF, None)

    def _chunk(self, delta: Payload, finish_reason: str | None = None) -> Payload:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return {**self._head, "choices": [choice]}

    def _calls_and_citations(self) -> Payload:
        outcome = self.answer.outcome
        calls = [
            {
                "id": handed_back_id(outcome.id, call),
                "type": "function",
                "function": {"name": call.name, "arguments": to_json(call.args)},
            }
            for call in outcome.handed_back
        ]
        annotations = [
            {"type": "url_citation", "url_citation": openai.url_citation(citation)}
            for citation in citations(self.answer.text, outcome.sources)
            if citation.source.url
        ]
        return openai.without_none(tool_calls=calls or None, annotations=annotations or None)

    def _our_fields(self) -> Payload:
        answer, outcome = self.answer, self.answer.outcome
        return {
            **openai.our_fields(self._request, outcome, answer.files),
            **openai.tool_errors(outcome, answer.calls.values()),
            **({"incomplete_details": {"reason": outcome.reason}} if outcome.reason else {}),
            **({"thread_id": thread_of(outcome.id)} if self._is_stored else {}),
        }


def _finish_reason(outcome: Outcome) -> str:
    """`length` is the only word that clients have for an answer that is not whole."""
    if outcome.reason:
        return "content_filter" if outcome.reason == "content_filter" else "length"
    return "tool_calls" if outcome.handed_back else "stop"


def _usage(outcome: Outcome) -> Payload:
    usage = outcome.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _error(text: str, code: str | None) -> Payload:
    return {"error": {"message": text, "type": "server_error", "param": None, "code": code}}
