"""Has each model call a tool of ours, and answer from its result."""

from collections.abc import Iterator, Sequence
from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from appkit.cli.doctor.checks import Check, Verdict
from appkit.core.events import Text
from appkit.core.messages import Message, ToolCall, new_id
from appkit.core.model import (
    Adapter,
    Finish,
    ModelRequest,
    RequestedCall,
    members_of,
    model_name,
    runs_tools,
)
from appkit.core.text import from_json
from appkit.core.tools import Toolset, tool
from appkit.errors import ModelError
from appkit.models.adapters import DatabricksAdapter
from appkit.registry.registry import RegisteredAgent

QUESTION = "What is the weather in Paris? Look it up with get_weather, and tell me in one sentence."
FIX = "Check the agent's model, max_tokens and generation_params, or try another with --model."


@tool(effect="read")
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is sunny in {city}."


def model_checks(agents: Sequence[RegisteredAgent]) -> Iterator[Check]:
    """Yield a check for each model. Agents that would send the same request share one."""
    alike: dict[object, tuple[Adapter, list[RegisteredAgent]]] = {}
    for agent in agents:
        settings = agent.definition.max_tokens, repr(agent.definition.generation_params)
        for adapter in members_of(agent.adapter):
            alike.setdefault((id(adapter), settings), (adapter, []))[1].append(agent)
    for adapter, group in alike.values():
        subject = f"{model_name(adapter)} ({', '.join(agent.id for agent in group)})"
        on_databricks = isinstance(adapter, DatabricksAdapter)
        yield Check("model", subject, partial(_probe, adapter, group), FIX, on_databricks)


async def _probe(adapter: Adapter, agents: Sequence[RegisteredAgent]) -> Verdict:
    definition = agents[0].definition
    if model_name(adapter) == "local":
        detail = "the embedded model is not tried, as that may download it"
        return Verdict("warning", detail, "Name the model that you will deploy, in .env.")
    hello = [Message("user", "Say hello.")]
    params = dict(definition.generation_params)
    plain = ModelRequest("Be brief.", hello, Toolset(), definition.max_tokens, params)
    failure = None
    if not runs_tools(adapter):
        try:
            await _round_trip(adapter, plain)
            return Verdict("ok", "it called a tool, and answered from the result")
        except ModelError as error:
            if any(agent.tools for agent in agents):
                raise
            failure = error
    await _answer(adapter, plain)
    if runs_tools(adapter):  # an adapter may have learnt that only now
        return Verdict("ok", "it answered, and takes no tools of ours")
    fix = "Choose another model before you give it tools."
    return Verdict("warning", f"it answers, but fails with tools. {failure}", fix)


async def _round_trip(adapter: Adapter, plain: ModelRequest) -> None:
    request = replace(plain, messages=[Message("user", QUESTION)], tools=Toolset([get_weather]))
    text, finish = await _ask(adapter, request)
    if not finish.calls:
        raise ModelError(f"It called no tool (finish reason: {finish.reason}), and said {text!r}.")
    calls = tuple(map(_recorded, finish.calls))
    step = [
        Message("assistant", text, tool_calls=calls, reasoning=finish.reasoning),
        *(Message("tool", get_weather("Paris"), tool_call_id=call.id) for call in calls),
    ]
    await _answer(adapter, replace(request, messages=[*request.messages, *step]))


def _recorded(call: RequestedCall) -> ToolCall:
    try:
        args = from_json(call.arguments or "{}", dict[str, object])
    except ValueError:
        raise ModelError(f"Its tool call has no JSON object, but {call.arguments!r}.") from None
    call_id = f"call_{new_id().replace('-', '')}"
    return ToolCall(call_id, call.name, args, call.signature, call.issuer)


async def _answer(adapter: Adapter, request: ModelRequest) -> None:
    text, finish = await _ask(adapter, request)
    if not text.strip():
        raise ModelError(f"It gave no answer (finish reason: {finish.reason}).")


async def _ask(adapter: Adapter, request: ModelRequest) -> tuple[str, Finish]:
    async with aclosing(adapter.run(request)) as stream:
        events = [event async for event in stream]
    if not (events and isinstance(events[-1], Finish)):
        raise ModelError("Its adapter ended without Finish.")
    return "".join(event.text for event in events if isinstance(event, Text)), events[-1]
