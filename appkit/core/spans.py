"""How a run reports itself to a tracer. These base classes are tracing switched off."""

from collections.abc import Sequence
from typing import Literal

from appkit.core.caller import Caller
from appkit.core.messages import Message, Usage
from appkit.errors import AppKitError

SpanKind = Literal["AGENT", "CHAT_MODEL", "TOOL", "RETRIEVER"]


class Span:
    """One step in a trace. A model call's input is its `ModelRequest`.

    The methods run on the event loop, and their arguments must not be changed afterwards.
    """

    trace_id: str | None = None

    def child(self, kind: SpanKind, name: str, inputs: object) -> "Span":
        return self

    def end(self, outputs: object, error: str | None = None, usage: Usage | None = None) -> None:
        """Called exactly once, however the work ended."""

    def fail(self, error: BaseException, outputs: object = None) -> None:
        """End the span with an exception. Only our own exceptions' text is safe to record."""
        self.end(outputs, str(error) if isinstance(error, AppKitError) else type(error).__name__)


UNTRACED = Span()


class Tracer:
    def start(
        self,
        agent: str,
        messages: Sequence[Message],
        caller: Caller,
        thread_id: str,
        source_run: str | None,
    ) -> Span:
        """Start the root span of a turn. `source_run` is the MLflow run that asked for it."""
        return UNTRACED

    def finish_within(self, seconds: float) -> None:
        """The app is stopping. Traces that are not yet sent may hold it up for this long."""
