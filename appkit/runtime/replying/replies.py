"""Reads a model's reply as text, tool calls or a typed answer."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.pacing import LARGE_BYTES, give_way
from appkit.core.arguments.parsing import read_arguments
from appkit.core.events import Text, Thinking
from appkit.core.messages import Reasoning, ToolCall, new_id
from appkit.core.model import Finish, ModelEvent, RequestedCall
from appkit.core.output import FINAL_ANSWER, Output
from appkit.core.text import well_formed
from appkit.core.tools import Toolset
from appkit.runtime.failures import text_of

T = TypeVar("T")

MAX_REPLY_CHARS = 4 << 20
QUICK_CHARS = 20_000  # longer arguments and typed answers are parsed in a thread
CUT_OFF = "the reply reached its token limit in mid-call. Try again, more briefly."


class Reply(NamedTuple):
    text: str
    calls: list[tuple[ToolCall, str | None]]  # each with its fault, if it has one
    value: Any = None  # a typed answer, in the user's type
    problem: str | None = None  # why `text` is not a valid typed answer


def output_in(tools: Toolset) -> Output | None:
    return tool if isinstance(tool := tools.get(FINAL_ANSWER), Output) else None


async def with_answer_as_text(
    events: AsyncGenerator[ModelEvent, None], output: Output
) -> AsyncGenerator[ModelEvent, None]:
    """Rewrite a typed agent's reply: its answer becomes the text, and prose thinking.

    Hooks get the reply in this form, so a hook that checks the text checks the answer.
    """
    said, chars = [], 0
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Text) and (chars := chars + len(event.text)) <= MAX_REPLY_CHARS:
                said.append(event.text)
            elif isinstance(event, Text):
                yield Text("".join([*said, event.text]))  # `ModelCall` will refuse this as too long
            elif isinstance(event, Finish):
                for part in await _answer_and_rest("".join(said), event, output):
                    yield part
            else:
                yield event


async def _answer_and_rest(said: str, finish: Finish, output: Output) -> list[ModelEvent]:
    if not finish.calls and finish.reason == "stop":
        return [Text(said), finish]
    parts: list[ModelEvent] = [Thinking(said)] if said.strip() else []
    if parts and finish.reasoning:
        finish = replace(finish, reasoning=(*finish.reasoning, Reasoning(well_formed(said))))
    # An answer that comes with other calls was given without their results, so it is left out.
    others = tuple(call for call in finish.calls if call.name != FINAL_ANSWER)
    if others or finish.reason != "stop":
        return [*parts, replace(finish, calls=others)]
    if len(finish.calls) > 1:
        return [*parts, finish]
    arguments = finish.calls[0].arguments
    answer = await _off_loop_if_long(len(arguments), output.said_in, arguments)
    return [*parts, Text(answer), replace(finish, calls=())]


async def read_reply(text: str, finish: Finish, tools: Toolset) -> Reply:
    if not (finish.calls or output_in(tools)):
        return Reply(text, [])
    chars = len(text) + sum(len(call.arguments) for call in finish.calls)
    return await _off_loop_if_long(chars, _read_reply, text, finish, tools)


def _read_reply(text: str, finish: Finish, tools: Toolset) -> Reply:
    wanted = () if finish.reason == "content_filter" else finish.calls
    output = output_in(tools)
    if output and (answers := [call.arguments for call in wanted if call.name == FINAL_ANSWER]):
        said = well_formed("\n".join(answers))
        return Reply(said, [], problem=f"{FINAL_ANSWER} was called more than once")
    calls = [_read_call(call, tools, finish.reason == "length") for call in wanted]
    if not output or calls or finish.reason != "stop":
        return Reply("" if output else text, calls)
    try:
        answer, value = output.read(text)
    except Exception as error:  # a validator of the user's may raise anything
        return Reply(text, [], problem=text_of(error))
    return Reply(answer, [], value)


def _read_call(wanted: RequestedCall, tools: Toolset, cut_off: bool) -> tuple[ToolCall, str | None]:
    tool = tools.get(wanted.name)
    shape = tool.shape if tool else None
    args, problem = ({}, CUT_OFF) if cut_off else read_arguments(wanted.arguments, shape)
    # Our own id, because providers repeat theirs or leave them out.
    call_id = f"call_{new_id().replace('-', '')}"
    call = ToolCall(call_id, well_formed(wanted.name), args, wanted.signature, wanted.issuer)
    return call, problem if tool else None


async def _off_loop_if_long(chars: int, function: Callable[..., T], *arguments: object) -> T:
    if chars < QUICK_CHARS:
        return function(*arguments)
    if chars <= LARGE_BYTES:
        return await in_thread(function, *arguments)
    await give_way()
    result = await in_thread(function, *arguments)
    await give_way()  # for the caller, who goes on to encode it several times
    return result
