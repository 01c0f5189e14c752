"""The Responses routes. Unless it is in the background, a run here ends when its client leaves."""

import re

from aiohttp import web

from appkit.core.events import ApprovalPending, ApprovalResolved, Ended
from appkit.errors import InvalidField, NotFound
from appkit.runtime.runs import RunReader
from appkit.stores.lease import LedgerEntry
from appkit.stores.orders import Order
from appkit.web.bodies import in_thread_if_large
from appkit.web.chat_wire import approval_fields
from appkit.web.context import path_id, runs_of
from appkit.web.identity import get_caller
from appkit.web.protocols import openai_common as openai
from appkit.web.protocols.large_bodies import large_body
from appkit.web.protocols.responses.body import ResponsesBody
from appkit.web.protocols.responses.encoder import ResponsesEncoder
from appkit.web.protocols.responses.stored import referred_to, response_of
from appkit.web.protocols.submission import submit
from appkit.web.replies import Problem, json_reply, off_loop_if_cited, our_error
from appkit.web.sse import NO_BLANK_LINE, Payload, send_events
from appkit.web.threads import sending

routes = web.RouteTableDef()

_FIELDS = {"messages": "input", "output": "text", "inputs": "custom_inputs"}
_NUMBER = re.compile(r"-1|[0-9]{1,12}")


@routes.post("/invocations")
@routes.post("/responses")
@routes.post("/v1/responses")
@routes.post("/api/agents/invocations")
@routes.post("/api/agents/responses")
@routes.post("/api/agents/v1/responses")
async def create(request: web.Request) -> web.StreamResponse:
    async with large_body(request, ResponsesBody) as (body, spool):
        agent = await openai.named_agent(request, body.model)
        referred = await referred_to(request, body.references)
        submission = await in_thread_if_large(request, body.submission, agent, referred)
        submitted = await submit(request, body, spool, submission)
    with submitted:
        run, entry = submitted.run, submitted.entry
        echoed = {
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "previous_response_id": body.previous_response_id,
            **body.params,
            **(_in_background(run) if body.background else {}),
        }
        encoder = ResponsesEncoder(request, submitted.is_stored, echoed)
        if body.stream:
            return await send_events(request, run, encoder, sep=NO_BLANK_LINE)
        opened = encoder.start(run.id, entry.response_id, entry.agent)
        if body.background:
            return json_reply(opened)
        await openai.read_to_end(request, run, encoder.answer)
    return json_reply(await off_loop_if_cited(encoder.answer.outcome, encoder.response))


@routes.get("/responses/{id}")
@routes.get("/v1/responses/{id}")
@routes.get("/api/agents/responses/{id}")
@routes.get("/api/agents/v1/responses/{id}")
async def retrieve(request: web.Request) -> web.StreamResponse:
    if request.query.get("stream", "").lower() == "true" and request.method == "GET":
        return await _stream_again(request)
    async with sending(request):
        entry = await runs_of(request).going(path_id(request), get_caller(request).user_id)
        body = await _so_far(request, entry) if entry else None
        response = json_reply(body or await response_of(request, path_id(request)))
        await response.prepare(request)
        await response.write_eof()
        return response


@routes.post("/responses/{id}/cancel")
@routes.post("/v1/responses/{id}/cancel")
@routes.post("/api/agents/responses/{id}/cancel")
@routes.post("/api/agents/v1/responses/{id}/cancel")
async def cancel(request: web.Request) -> web.StreamResponse:
    runs, caller = runs_of(request), get_caller(request)
    if entry := await runs.going(path_id(request), caller.user_id):
        await runs.tell(entry.id, caller, Order("cancelled"))
    return await retrieve(request)


def error_reply(request: web.Request, problem: Problem) -> web.Response:
    return our_error(request, problem.renamed(_FIELDS))


async def _stream_again(request: web.Request) -> web.StreamResponse:
    if not _NUMBER.fullmatch(after := request.query.get("starting_after", "-1")):
        raise InvalidField("starting_after", "starting_after must be an event's sequence number")
    response_id, is_resuming = path_id(request), int(after) >= 0
    if not (run := await runs_of(request).recall(response_id, get_caller(request), is_resuming)):
        advice = "If it ended over five minutes ago, leave starting_after out."
        raise NotFound(f"Response {response_id} has no stream. {advice}")
    encoder = ResponsesEncoder(request, True, _in_background(run))
    return await send_events(request, run, encoder, int(after), NO_BLANK_LINE)


async def _so_far(request: web.Request, entry: LedgerEntry) -> Payload | None:
    """A response that is under way, with the approvals that it waits for."""
    run = RunReader(runs_of(request), entry.id, get_caller(request))
    events = await run.so_far()
    if events and isinstance(events[-1], Ended):
        return None
    settled = {event.approval_id for event in events if isinstance(event, ApprovalResolved)}
    asked = [e for e in events if isinstance(e, ApprovalPending) and e.approval_id not in settled]
    encoder = ResponsesEncoder(request, True, _in_background(run))
    response = encoder.start(run.id, entry.response_id, entry.agent)
    return response | {"pending_approvals": [approval_fields(event, run.id) for event in asked]}


def _in_background(run: RunReader) -> Payload:
    return {"background": True, "stream_id": run.id}
