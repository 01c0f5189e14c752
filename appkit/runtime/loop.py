"""The one loop: ask the model, answer its tool calls, and ask again."""

import asyncio
from dataclasses import replace

from appkit.core import history
from appkit.core.errors import ModelError, ToolError
from appkit.core.events import Origin
from appkit.core.messages import Message, Reason
from appkit.core.model import FinishReason, ModelRequest
from appkit.runtime.asking import ask_model
from appkit.runtime.dispatch import Call, answer_calls
from appkit.runtime.scope import Scope
from appkit.runtime.transcript import Transcript

_CUT_SHORT: dict[FinishReason, Reason] = {
    "length": "max_output_tokens",
    "content_filter": "content_filter",
}


async def run_loop(scope: Scope) -> Reason | None:
    """Run the agent until it has answered. Returns why it stopped short, if it did."""
    request = await _standing_request(scope)
    for _ in range(scope.agent.definition.max_steps):
        text, finish = await ask_model(scope, request)
        requested = () if finish.reason == "content_filter" else finish.calls
        calls = [Call(scope, request.tools, r, finish.reason == "length") for r in requested]
        made = tuple(call.record for call in calls)
        scope.transcript.add(
            Message("assistant", text, tool_calls=made, reasoning=finish.reasoning)
        )
        if not calls:
            return _CUT_SHORT.get(finish.reason)
        await answer_calls(scope, calls, _delegate)
        await scope.transcript.save()
    return "max_steps"


async def _standing_request(scope: Scope) -> ModelRequest:
    """The parts of a model request that are the same in each step."""
    agent, turn = scope.agent, scope.run.turn
    prompt, tools = agent.equipment()
    sections = [prompt, *(m.content for m in scope.transcript.messages if m.role == "system")]
    max_tokens, params = agent.definition.max_tokens, dict(agent.definition.generation_params)
    if scope.origin is None:  # the caller's wishes are for the agent that it called
        max_tokens, params = turn.max_tokens or max_tokens, {**params, **turn.params}
        sections.append(turn.instructions)
        if turn.skill:
            sections.append(await agent.catalog.forced_prompt(turn.skill, turn.caller))
    system = "\n\n".join(filter(None, sections))
    return ModelRequest(system, (), tools, max_tokens, params, agent.hosted_tools)


async def _delegate(call: Call, key: str, task: str) -> str:
    """Run a sub-agent on a fresh conversation. Its text is the result of `call`."""
    parent = call.scope
    limit = parent.run.services.limits.max_sub_agent_depth
    if len(parent.callers) >= limit:
        raise ToolError(
            f"Sub-agent depth exceeded (limit {limit}). Raise "
            "Agents(limits=Limits(max_sub_agent_depth=...)) or break the delegation cycle."
        )
    child = parent.agent.children[key]
    scope = replace(
        parent,
        agent=child,
        transcript=Transcript([Message("user", task if task.strip() else "(no input)")]),
        span=call.span.child("AGENT", child.id, {"input": task}),
        origin=Origin(child.id, call.record.id),
        callers=(*parent.callers, call.allowance),
    )
    try:
        reason = await run_loop(scope)
    except (Exception, asyncio.CancelledError) as error:
        scope.span.fail(error)
        if isinstance(error, ModelError):
            raise ToolError(f"Sub-agent '{child.id}' failed: {error}") from None
        raise
    text = history.answer_text(scope.transcript.messages)
    scope.span.end(text)
    if reason:
        raise ToolError(f"Sub-agent '{child.id}' stopped short ({reason}). It had said: {text}")
    return text
