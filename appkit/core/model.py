"""The contract between the loop and a model."""

from collections.abc import AsyncGenerator, Coroutine, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar, runtime_checkable

from msgspec import Struct

from appkit.core.events import FellBack, Notice, Retrying, Text, Thinking
from appkit.core.files import Attachment
from appkit.core.hosted import HostedTool
from appkit.core.messages import Message, Reasoning, Usage
from appkit.core.tools import Toolset
from appkit.errors import ModelError

E = TypeVar("E")

EVENTS_RULE = "must yield Text, Thinking or Retrying, and Finish last"

FinishReason = Literal["stop", "length", "content_filter"]


class ModelRequest(Struct, frozen=True):
    """One model call. Each tool call in `messages` is followed by exactly one result."""

    system: str
    messages: Sequence[Message]  # user, assistant and tool messages only
    tools: Toolset
    max_tokens: int
    params: Mapping[str, Any] = {}
    hosted_tools: Sequence[HostedTool] = ()
    files: Mapping[str, Attachment] = {}  # by id: the images and PDFs that `messages` name


class RequestedCall(Struct, frozen=True):
    """A tool call as the model wrote it: `arguments` may be any text."""

    name: str
    arguments: str
    signature: str = ""
    issuer: str = ""


class Finish(Struct, frozen=True):
    reason: FinishReason = "stop"
    calls: tuple[RequestedCall, ...] = ()
    reasoning: tuple[Reasoning, ...] = ()
    usage: Usage = Usage()
    model: str = ""  # which of several answered


ModelEvent = Text | Thinking | Retrying | FellBack | Notice | Finish


@runtime_checkable
class Adapter(Protocol):
    """Makes one model call. It never runs a tool.

    Optional attributes: `name`, for logs and traces; `hosts_tools = True` if the service runs
    `hosted_tools` itself and takes no others; and `runs_tools = True` if it runs any tools itself,
    so that a call which may have started must not be made again.
    """

    def run(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        """Yield the reply as it comes, and `Finish` last. Raise `ModelError` on failure."""


class ServiceError(ModelError):
    """A failure in the words of the model's service, which may quote the conversation."""

    def __init__(self, message: str, summary: str = "The model's service failed.") -> None:
        super().__init__(message)
        self.summary = summary  # in our own words
        self.is_outage = False  # whether another model may be asked in its place
        self.status = 0  # of the refusal, if the call may be made again
        self.code = ""  # of the refusal, and safe to log
        self.retry_after: float | None = None  # seconds


def for_log(error: BaseException) -> str:
    """Return the error's text, without anything that a model's service wrote."""
    return error.summary if isinstance(error, ServiceError) else str(error)


def runs_tools(adapter: Adapter) -> bool:
    return getattr(adapter, "runs_tools", False) or getattr(adapter, "hosts_tools", False)


def model_name(adapter: Adapter) -> str:
    return getattr(adapter, "name", type(adapter).__name__)


def members_of(adapter: Adapter) -> Sequence[Adapter]:
    """List the models of a list of fallbacks, or else the one model."""
    return getattr(adapter, "members", (adapter,))


def events_of(adapter: Adapter, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
    events = adapter.run(request)
    if hasattr(events, "aclose"):
        return events
    if isinstance(events, Coroutine):
        events.close()
    raise _misbehaves(adapter, "its run() is not an async generator")


def fault_in(event: object) -> str | None:
    """Say what is wrong with an event that an adapter or a hook has yielded, if anything is."""
    if isinstance(event, Text | Thinking):
        return None if isinstance(event.text, str) else f"{type(event).__name__}.text is not a str"
    if not isinstance(event, ModelEvent):
        return f"it yielded a {type(event).__name__}"
    if isinstance(event, Finish):
        if not isinstance(event.usage, Usage):
            return "Finish.usage is not a Usage"
        if not all(isinstance(getattr(call, "arguments", None), str) for call in event.calls):
            return "each of Finish.calls needs its arguments as JSON text"
    return None


def checked(adapter: Adapter, event: E) -> E:
    if fault := fault_in(event):
        raise _misbehaves(adapter, fault)
    return event


def _misbehaves(adapter: Adapter, problem: str) -> ModelError:
    return ModelError(f"The adapter {model_name(adapter)} {EVENTS_RULE}, but {problem}.")
