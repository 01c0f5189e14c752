"""Folds a run's events into one answer, for callers that do not stream."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple, replace

from appkit.core.events import (
    Ended,
    Event,
    Resumed,
    Text,
    ToolCalled,
    ToolReturned,
    Traced,
)
from appkit.core.history import STEP_BREAK
from appkit.core.messages import Disposition, FileRef, Outcome, ToolCall


class MadeCall(ToolCall, frozen=True):
    """A call, and what became of it."""

    output: str = ""
    is_error: bool = False
    disposition: Disposition | None = None


class ToolProblem(Struct, frozen=True, omit_defaults=True):
    """A call that did not succeed, or an MCP server that was down. This is its wire form too."""

    tool: str
    error: str
    disposition: Disposition = "error"


def went_wrong(result: MadeCall | ToolReturned) -> bool:
    """`is_error` is false for a call that was not approved, and for an error that a hook caught."""
    return result.is_error or result.disposition not in (None, "ok")


def tool_problems(outcome: Outcome, calls: Iterable[MadeCall]) -> list[ToolProblem]:
    """What a caller who sees only the answer must be told, since the model may not say it."""
    down = [
        ToolProblem(f"mcp.{e.server}", f"It is unavailable: {e.reason}.")
        for e in outcome.unavailable
    ]
    failed = filter(went_wrong, calls)
    return down + [ToolProblem(c.name, c.output, c.disposition or "error") for c in failed]


class Answer:
    outcome: Outcome

    def __init__(self) -> None:
        self.calls: dict[str, MadeCall] = {}  # by id; those of sub-agents too
        self.files: list[FileRef] = []  # those that its tools gave the user
        self.trace_id: str | None = None
        self._parts: list[str] = []
        self._settled = 0  # how many of the parts belong to finished replies

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def add(self, event: Event) -> str:
        """Take in an event, and return the text that it adds."""
        match event:
            case Text(text, None):
                new_step = 0 < self._settled == len(self._parts)
                self._parts.append(STEP_BREAK + text if new_step else text)
                return self._parts[-1]
            case ToolCalled(call):
                self.calls[call.id] = MadeCall(*astuple(call))
                self._settled = len(self._parts)
            case Resumed():
                del self._parts[self._settled :]
            case ToolReturned(call_id, output, is_error, _, disposition, files):
                self.files += files
                fate = {"output": output, "is_error": is_error, "disposition": disposition}
                self.calls[call_id] = replace(self.calls[call_id], **fate)
            case Traced(trace_id):
                self.trace_id = trace_id
            case Ended(outcome):
                self.outcome = outcome
        return ""
