"""`t`, the argument of an eval."""

import inspect
from collections.abc import Coroutine, Mapping
from typing import Any, NoReturn, TypeVar

from appkit.core.errors import ConfigError
from appkit.evals.assertions import Handle, Match, Matcher, apply, contains, quote
from appkit.evals.conversation import Approve, Conversation
from appkit.evals.datasets import Row
from appkit.evals.judges import Judge, JudgeModel, Question
from appkit.evals.results import Assertion, Call, Turn

T = TypeVar("T")
Pending = Coroutine[Any, Any, T]

JUDGE_THRESHOLD = 0.5


class Skipped(BaseException):
    """Not an `Exception`, so that an eval's own `except` lets it through."""


class EvalContext:
    """Assertions record their result and let the eval go on."""

    def __init__(self, conversation: Conversation, judge: JudgeModel, row: Row) -> None:
        self.input, self.expected = row
        self.assertions: list[Assertion] = []
        self.judge = Judge(lambda question: self._watch(self._judge(judge, question)))
        self._conversation = conversation
        self._pending: list[Pending[object]] = []

    def send(self, message: str, *, approve: Approve = False) -> Pending[None]:
        """One turn. If it fails, nothing is raised, and `succeeded()` misses.

        Calls that need approval are denied, unless `approve` is true or is a function of the
        tool's name and arguments that says so.
        """
        if not (isinstance(message, str) and message):
            raise ConfigError(f"t.send needs some text, and got {quote(message)}.")
        if not (isinstance(approve, bool) or callable(approve)):
            raise ConfigError("approve is True, False or a function of (name, args).")
        return self._watch(self._conversation.send(message, approve))

    def reset(self) -> None:
        """Make the next `send` open a new thread."""
        self._conversation.thread_id = None

    def skip(self, reason: str | None = None) -> NoReturn:
        raise Skipped(reason or "")

    @property
    def turns(self) -> list[Turn]:
        return self._conversation.turns

    @property
    def reply(self) -> str:
        """The agent's last message in the last turn."""
        return self.turns[-1].reply if self.turns else ""

    @property
    def tool_calls(self) -> list[str]:
        """The names of the tools that the last turn called."""
        return [call.name for call in self.turns[-1].calls] if self.turns else []

    @property
    def session_id(self) -> str | None:
        return self._conversation.thread_id

    def succeeded(self) -> Handle:
        """The last turn ran to a complete answer."""
        problem = self.turns[-1].problem if self.turns else "no message was sent"
        return self._record("succeeded", Match(problem is None, detail=problem))

    def called_tool(self, name: str) -> Handle:
        """Some turn of this eval called the tool."""
        found = bool(self._calls(name))
        return self._expect(f"calledTool({name})", found, self._tools_called())

    def not_called_tool(self, name: str) -> Handle:
        calls = self._calls(name)
        return self._expect(f"notCalledTool({name})", not calls, _called_with(calls))

    def called_tool_with(self, name: str, args: Mapping[str, Any]) -> Handle:
        """Some call of the tool had these arguments, and perhaps others."""
        calls = self._calls(name)
        found = any(contains(call.args, args) for call in calls)
        seen = _called_with(calls) if calls else self._tools_called()
        return self._expect(f"calledToolWith({name})", found, f"expected {quote(args)}; {seen}")

    def check(self, value: object, matcher: Matcher) -> Handle:
        return self._record("check", apply(matcher, value))

    def require_awaited(self) -> None:
        """A judge that was never awaited would otherwise count as no objection."""
        states = [inspect.getcoroutinestate(pending) for pending in self._pending]
        for pending, state in zip(self._pending, states, strict=True):
            if state == inspect.CORO_CREATED:
                pending.close()  # or Python would say the same again, at exit
        if set(states) - {inspect.CORO_CLOSED}:
            raise ConfigError("a call of t.send or t.judge has no `await` before it.")

    async def _judge(self, model: JudgeModel, question: Question) -> Handle:
        if not self.turns:
            raise ConfigError("A judge scores the last reply. Call `await t.send(...)` first.")
        score, rationale = await model.score(question, self.turns[-1].message, self.reply)
        match = Match(score >= JUDGE_THRESHOLD, score, rationale)
        return self._record(f"judge.{question.name}", match, is_judge=True)

    def _watch(self, pending: Pending[T]) -> Pending[T]:
        self._pending.append(pending)
        return pending

    def _calls(self, name: str) -> list[Call]:
        return [call for turn in self.turns for call in turn.calls if call.name == name]

    def _tools_called(self) -> str:
        names = dict.fromkeys(call.name for turn in self.turns for call in turn.calls)
        return f"the tools called were {', '.join(names)}" if names else "no tool was called"

    def _expect(self, label: str, passed: bool, otherwise: str) -> Handle:
        return self._record(label, Match(passed, detail=None if passed else otherwise))

    def _record(self, label: str, match: Match, is_judge: bool = False) -> Handle:
        self.assertions.append(assertion := Assertion(label, "gate", *match, is_judge))
        return Handle(assertion)


def _called_with(calls: list[Call]) -> str:
    return f"it was called with {quote([call.args for call in calls])}"
