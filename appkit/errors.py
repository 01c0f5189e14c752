"""Exceptions, sorted by who must act on them."""

import time
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice
from pathlib import PurePath

from msgspec import Struct

MAX_LISTED_CHOICES = 100


class AppKitError(Exception):
    """The base of all our errors. Its text is written for people and is safe to show."""


class ConfigError(AppKitError):
    """The developer must change a setting or a definition."""


class Fault(Struct, frozen=True):
    """One thing that is wrong with a definition, and where."""

    message: str
    source: PurePath | str
    line: int | None = None

    def __str__(self) -> str:
        line = f":{self.line}" if self.line else ""
        return f"{self.source}{line}: {self.message}"


class DefinitionError(ConfigError):
    """All the faults that one load found."""

    def __init__(self, *faults: Fault) -> None:
        self.faults = tuple(dict.fromkeys(faults))
        super().__init__("\n".join(map(str, self.faults)))


class RequestError(AppKitError):
    """The caller must change the request, or send it later."""


class InvalidField(RequestError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class Unauthorized(RequestError): ...


class Forbidden(RequestError): ...


class Refused(Forbidden):
    """Raise it in a hook to refuse a message, an answer or a call. Its text says why."""

    def __init__(self, why: str = "This was refused.") -> None:
        super().__init__(why)


class NotFound(RequestError): ...


class TooLarge(RequestError): ...


class Conflict(RequestError): ...


class StartedMeanwhile(Conflict):
    """The id that was chosen for a new thread has just been taken."""

    def __init__(self) -> None:
        super().__init__("Another request has just started this conversation. Send yours again.")


class ThreadNotFound(NotFound):
    def __init__(self, thread_id: str) -> None:
        super().__init__(f"Thread {thread_id} not found")


class ThreadMoved(RequestError):
    """The turn follows a response that is no longer the last one of its thread."""


class TooMany(RequestError):
    retry_after = 5  # seconds


class DaySpent(TooMany):
    def __init__(self, limit: int) -> None:
        super().__init__(
            f"You have used your {limit:,} tokens for today (max_daily_tokens_per_user). "
            "The next day starts at 00:00 UTC."
        )
        self.retry_after = 86_400 - int(time.time()) % 86_400


class TooManyWaiting(TooMany):
    def __init__(self, limit: int) -> None:
        super().__init__(
            f"You have {limit} runs that are waiting for you, which is the limit. "
            "Answer or cancel one before starting another."
        )


class TooManyRuns(TooMany):
    def __init__(self, limit: int) -> None:
        super().__init__(
            f"Too many concurrent streams for this user (limit {limit}). "
            "Wait for an existing stream to complete before starting another."
        )


class Unavailable(AppKitError):
    """The server cannot take the request now: it is full, stopping or without its database."""


class StoreError(AppKitError):
    def __init__(self) -> None:
        super().__init__("Thread operation failed")


class HookFailed(AppKitError):
    """The developer must mend a hook."""


class ModelError(AppKitError):
    """The model's service refused a call, or broke off."""


class ContextTooLong(ModelError):
    """The conversation does not fit the model's window. The loop trims it and calls again."""


class BudgetExhausted(AppKitError):
    def __init__(self, limit: int) -> None:
        super().__init__(
            f"Tool-call budget exhausted (limit {limit}). Raise "
            "Agents(limits=Limits(max_tool_calls=...)) or review the agent's tool-selection logic."
        )


class InvalidArguments(ValueError):
    """The model must call the tool again. Its text is `<path>: <problem>`."""


class ToolError(AppKitError):
    """Raise it in a tool to tell the model, and the user, what went wrong. The run goes on."""

    in_doubt = False  # whether the call may have taken effect all the same


class WorkspaceError(ToolError):
    """Databricks refused a call. `status` is 0 when no answer came."""

    def __init__(self, message: str, status: int = 0, code: str = "", in_doubt: bool = False):
        super().__init__(message)
        self.status = status
        self.code = code
        self.in_doubt = in_doubt


def available(names: Iterable[str]) -> str:
    """The sentence that lists the valid choices."""
    ordered = sorted(names)
    listed = ", ".join(islice(ordered, MAX_LISTED_CHOICES)) or "<none>"
    more = len(ordered) - MAX_LISTED_CHOICES
    return f"Available: {listed}{f' and {more} more' if more > 0 else ''}."


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the nearest of `names`, or else lists them all."""
    choices = list(names)
    nearest = get_close_matches(name, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else available(choices)
