"""A run's events, folded into one answer, for callers who do not show its steps."""

from appkit.core.events import Ended, Event, Text, ToolCalled, ToolReturned, Traced
from appkit.core.history import STEP_BREAK
from appkit.core.messages import Outcome, ToolCall


class Answer:
    outcome: Outcome

    def __init__(self) -> None:
        self.calls: list[ToolCall] = []  # those of sub-agents too
        self.errors: dict[str, str] = {}  # by call id
        self.trace_id: str | None = None
        self._parts: list[str] = []
        self._new_step = False

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def add(self, event: Event) -> str:
        """Returns what the event adds to the text."""
        match event:
            case Text(text, None):
                self._parts.append(STEP_BREAK + text if self._new_step else text)
                self._new_step = False
                return self._parts[-1]
            case ToolCalled(call):
                self.calls.append(call)
                self._new_step = bool(self._parts)
            case ToolReturned(call_id, output, True):
                self.errors[call_id] = output
            case Traced(trace_id):
                self.trace_id = trace_id
            case Ended(outcome):
                self.outcome = outcome
        return ""
