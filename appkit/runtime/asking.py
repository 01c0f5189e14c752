"""One step's call to the model: what it is sent, and what it may answer."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing

from msgspec.structs import replace

from appkit.core import history
from appkit.core.errors import ContextTooLong, ModelError
from appkit.core.events import Retrying, Text, Thinking
from appkit.core.messages import Message, Usage
from appkit.core.model import Adapter, Finish, ModelEvent, ModelRequest, model_name
from appkit.core.text import well_formed
from appkit.runtime.scope import Scope

MAX_REPLY_CHARS = 4 << 20
SHRINK = 0.7  # of what the model has just refused as too long

_SPOKEN = Text, Thinking


async def ask_model(scope: Scope, request: ModelRequest) -> tuple[str, Finish]:
    """Send the transcript, trimmed and sent again for as long as the model finds it too long."""
    windows = scope.run.services.windows
    key = model_name(scope.agent.adapter), scope.run.thread_id
    whole = history.for_model(scope.transcript.messages)
    budget = known = windows.budget(key)
    messages = history.fit(whole, budget)
    while True:
        try:
            reply = await _ask(scope, replace(request, messages=messages))
        except ContextTooLong:
            refused = history.size(messages)
            budget = int(refused * SHRINK)
            messages = history.fit(whole, budget)
            if history.size(messages) >= refused:
                raise
            continue
        if budget != known:
            windows.remember(key, max(budget, history.size(messages)))
        return reply


async def _ask(scope: Scope, request: ModelRequest) -> tuple[str, Finish]:
    """One model call. If it fails or is cancelled, the text so far goes into the transcript."""
    run, adapter = scope.run, scope.agent.adapter
    span = scope.span.child("CHAT_MODEL", model_name(adapter), request)
    said: list[str] = []
    chars = 0
    finish = None
    try:
        async with aclosing(_events(adapter, request)) as events:
            async for event in events:
                if not isinstance(event, _SPOKEN):
                    if isinstance(event, Retrying):
                        run.emit(event)
                    else:
                        finish = _checked_finish(adapter, event)
                elif text := well_formed(event.text):
                    if (chars := chars + len(text)) > MAX_REPLY_CHARS:
                        raise ModelError(f"The model's reply is over {MAX_REPLY_CHARS} characters.")
                    if isinstance(event, Text):
                        said.append(text)
                    run.emit(type(event)(text, scope.origin))
        if run.stopped:  # and the adapter, or a library under it, swallowed the cancellation
            raise asyncio.CancelledError
        if finish is None:
            raise ModelError(f"The adapter {model_name(adapter)} ended without Finish.")
    except BaseException as error:
        span.fail(error, "".join(said))
        if said:
            scope.transcript.add(Message("assistant", "".join(said)))
        raise
    run.usage += finish.usage
    text = "".join(said)
    span.end({"content": text, "tool_calls": finish.calls}, usage=finish.usage)
    return text, finish


def _events(adapter: Adapter, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
    events = adapter.run(request)
    if hasattr(events, "aclose"):
        return events
    if isinstance(events, Coroutine):
        events.close()
    raise _misbehaves(adapter, "its run() is not an async generator")


def _checked_finish(adapter: Adapter, event: object) -> Finish:
    if not isinstance(event, Finish):
        raise _misbehaves(adapter, f"it yielded a {type(event).__name__}")
    if not isinstance(event.usage, Usage):
        raise _misbehaves(adapter, "Finish.usage is not a Usage")
    if not all(isinstance(getattr(call, "arguments", None), str) for call in event.calls):
        raise _misbehaves(adapter, "each of Finish.calls needs its arguments as JSON text")
    return event


def _misbehaves(adapter: Adapter, problem: str) -> ModelError:
    rule = "must yield Text, Thinking or Retrying, and Finish last"
    return ModelError(f"The adapter {model_name(adapter)} {rule}, but {problem}.")
