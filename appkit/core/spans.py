"""How a run reports itself to a tracer. These base classes are tracing switched off."""

from typing import Literal

from appkit.core.errors import AppKitError
from appkit.core.messages import Usage

SpanKind = Literal["AGENT", "CHAT_MODEL", "TOOL"]


class Span:
    """Its methods run on the event loop. A model call's input is its `ModelRequest`."""

    trace_id: str | None = None

    def child(self, kind: SpanKind, name: str, inputs: object) -> "Span":
        return self

    def end(self, outputs: object, error: str | None = None, usage: Usage | None = None) -> None:
        """Called exactly once, however the work ended."""

    def fail(self, error: BaseException, outputs: object = None) -> None:
        """End it with an exception. Only our own have text that is known to be safe."""
        self.end(outputs, str(error) if isinstance(error, AppKitError) else type(error).__name__)


class Tracer:
    def start(
        self, agent: str, inputs: object, user_id: str, thread_id: str, source_run: str | None
    ) -> Span:
        """The root span of one turn. `source_run` is the MLflow run that asked for it."""
        return Span()
