"""`t`, the argument of an eval, with its assertions and judges."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

from appkit.concurrency.blocking import in_thread
from appkit.core.files import File, Given, listed
from appkit.core.messages import Source
from appkit.core.settings import env
from appkit.errors import ConfigError, available, did_you_mean
from appkit.evals.awaits import Awaits, Pending
from appkit.evals.conversation import Approve, EvalConversation
from appkit.evals.datasets import Row, is_blank
from appkit.evals.matchers import Match, Matcher, apply, quote
from appkit.evals.results import Assertion, EvalCall, EvalTurn

if TYPE_CHECKING:
    from appkit.evals.scorer import Scorer

JUDGE_THRESHOLD = 0.5
DISPOSITIONS = ("ok", "error", "denied", "expired", "cancelled", "not_run", "unknown")
# A denied call counts as made, since it is the eval that kept it from running.
COUNTS_AS_CALLED = ("ok", "denied")


class AssertionHandle:
    def __init__(self, assertion: Assertion) -> None:
        self._assertion = assertion
        self._score = float(assertion.passed) if assertion.score is None else assertion.score

    def soft(self) -> Self:
        """Record a miss without failing the eval, except under `--strict`."""
        self._assertion.severity = "soft"
        return self

    def gate(self) -> Self:
        self._assertion.severity = "gate"
        return self

    def at_least(self, threshold: float) -> Self:
        """Pass if the score reaches this. An assertion with no score counts as 1 or 0."""
        self._assertion.passed = self._score >= threshold
        return self

    def __bool__(self) -> bool:
        return self._assertion.passed


class Skipped(BaseException):
    """Not an `Exception`, so that an eval's own `except` lets it through."""


class _FailedReply(str):
    """A spoilt turn's reply. The type tells it from equal text that came from a good answer."""


class EvalContext:
    """What an eval talks to the agent through. A failed assertion is recorded, not raised."""

    def __init__(
        self, conversation: EvalConversation, judge: "JudgeModel", row: Row, awaits: Awaits
    ) -> None:
        self.input, self.expected = row
        self.assertions: list[Assertion] = []
        self.judge = Judge(lambda question: awaits.watch(self._judge(judge, question)))
        self.unexcused: list[Assertion] = []  # a miss of one may be a wrong answer, so it is final
        self._conversation = conversation
        self._awaits = awaits
        self._never_called: set[str] = set()
        self._errors: list[Exception] = []

    def send(
        self,
        message: str = "",
        *,
        approve: Approve = False,
        files: Sequence[Given] = (),
        inputs: Mapping[str, Any] | None = None,
    ) -> Pending[None]:
        """One turn. If it fails, nothing is raised, and it counts as a missed gate.

        Calls that need approval are denied, unless `approve` is true or is a function of the
        tool's name and arguments that says so. The paths in `files` start at the eval's folder.
        """
        with self._keeping_errors():
            if not (isinstance(message, str) and (listed(files) or message)):
                raise ConfigError(f"t.send needs some text, and got {quote(message)}.")
            if not isinstance(approve, bool) and (
                not callable(approve)
                or inspect.iscoroutinefunction(approve)  # its result would be truthy
            ):
                raise ConfigError("approve is True, False or a plain function of (name, args).")
        return self._awaits.watch(self._conversation.send(message, approve, files, inputs))

    def reset(self) -> None:
        """Make the next `send` open a new thread."""
        self._conversation.reset()

    def skip(self, reason: str | None = None) -> NoReturn:
        raise Skipped(reason or "")

    @property
    def turns(self) -> list[EvalTurn]:
        return self._conversation.turns

    @property
    def reply(self) -> str:
        """The agent's last message in the last turn."""
        if not self.turns:
            return ""
        turn = self.turns[-1]
        return _FailedReply(turn.reply) if turn.spoilt else turn.reply

    @property
    def tool_calls(self) -> list[str]:
        """The names of the tools that the last turn called."""
        return [call.name for call in self.turns[-1].calls] if self.turns else []

    @property
    def output(self) -> Any:
        """The last turn's typed answer, as JSON's own types."""
        return chat.output if (chat := self._conversation.last) else None

    @property
    def files(self) -> list[File]:
        """The files that the last turn's tools gave."""
        return chat.files if (chat := self._conversation.last) else []

    @property
    def sources(self) -> list[Source]:
        """The sources that the last turn's answer cites."""
        return chat.sources if (chat := self._conversation.last) else []

    @property
    def session_id(self) -> str | None:
        return self._conversation.thread_id

    def succeeded(self) -> AssertionHandle:
        """The last turn ran to a complete answer."""
        problem = self.turns[-1].problem if self.turns else "no message was sent"
        match = Match(problem is None, detail=problem)
        return self._record("succeeded", match, _spoilt(self.turns[-1:]))

    def called_tool(self, name: str, *, disposition: str | None = None) -> AssertionHandle:
        """Some turn called the tool, and the call ended as `disposition`, or else ok or denied."""
        return self._called(f"calledTool({name})", name, {}, disposition)

    def called_tool_with(
        self, name: str, args: Mapping[str, Any], *, disposition: str | None = None
    ) -> AssertionHandle:
        """As `called_tool`, for a call that had these arguments, and perhaps others."""
        return self._called(f"calledToolWith({name})", name, args, disposition)

    def not_called_tool(self, name: str) -> AssertionHandle:
        """No turn so far tried to call the tool, whatever became of the call."""
        self._never_called.add(name)
        calls = self._calls(name)
        seen = _described(calls) if self.turns else "no message was sent"
        match = _match(bool(self.turns) and not calls, seen)
        return self._record(f"notCalledTool({name})", match, False)  # no failure excuses a call

    def check(self, value: object, matcher: Matcher) -> AssertionHandle:
        is_excused = isinstance(value, _FailedReply) or self.has_only_failed_turns()
        return self._record("check", apply(matcher, value), is_excused)

    def record_miss(self, label: str, detail: str) -> None:
        self._record(label, Match(False, detail=detail), self.has_only_failed_turns())

    def has_only_failed_turns(self) -> bool:
        """Whether the app's failure explains any miss, as no value can come from a good answer."""
        return _spoilt(self.turns)

    async def conclude(self) -> None:
        """After the eval's last line, check for anything that would let it pass by accident."""
        await self._awaits.require()
        if self._errors:
            raise self._errors[0]
        for number, turn in enumerate(self.turns, 1):
            if turn.failure and not turn.examined:
                match = Match(False, detail=turn.failure)
                self._record(f"succeeded(turn {number})", match, turn.spoilt)
        if self._never_called:
            known = await self._conversation.tool_names()
            if (name := min(self._never_called.difference(known), default=None)) is not None:
                raise ConfigError(
                    f"not_called_tool: the agent has no tool '{name}'. {did_you_mean(name, known)}"
                )

    async def _judge(self, model: "JudgeModel", question: "_JudgeQuestion") -> AssertionHandle:
        with self._keeping_errors():
            if not self.turns:
                raise ConfigError("A judge scores the last reply. Call `await t.send(...)` first.")
            turn = self.turns[-1]
            score, rationale = await model.score(question, turn.message, turn.reply)
        match = Match(score >= JUDGE_THRESHOLD, score, rationale)
        return self._record(f"judge.{question.name}", match, turn.spoilt, is_judge=True)

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        """Keep an error for `conclude`, as the eval may catch it and go on without the check."""
        try:
            yield
        except asyncio.CancelledError:
            self._errors.append(TimeoutError("a judge was cancelled before it gave a score."))
            raise
        except Exception as error:
            self._errors.append(error)
            raise

    def _called(
        self, label: str, name: str, args: Mapping[str, Any], disposition: str | None
    ) -> AssertionHandle:
        if disposition not in (None, *DISPOSITIONS):
            raise ConfigError(f"There is no disposition {disposition!r}. {available(DISPOSITIONS)}")
        calls, wanted = self._calls(name), (disposition,) if disposition else COUNTS_AS_CALLED
        found = any(call.disposition in wanted and _contains(call.args, args) for call in calls)
        seen = _described(calls) if calls else self._tools_called()
        match = _match(found, f"expected {quote(args)}; {seen}" if args else seen)
        return self._record(label, match, self.has_only_failed_turns())

    def _calls(self, name: str) -> list[EvalCall]:
        return [call for turn in self.turns for call in turn.calls if call.name == name]

    def _tools_called(self) -> str:
        names = dict.fromkeys(call.name for turn in self.turns for call in turn.calls)
        return f"the tools called were {', '.join(names)}" if names else "no tool was called"

    def _record(
        self, label: str, match: Match, is_excused: bool, is_judge: bool = False
    ) -> AssertionHandle:
        assertion = Assertion(label, "gate", match.passed, match.score, match.detail, is_judge)
        self.assertions.append(assertion)
        if not is_excused:
            self.unexcused.append(assertion)
        return AssertionHandle(assertion)


def _spoilt(turns: list[EvalTurn]) -> bool:
    return bool(turns) and all(turn.spoilt for turn in turns)


def _match(passed: bool, otherwise: str) -> Match:
    return Match(passed, detail=None if passed else otherwise)


def _described(calls: list[EvalCall]) -> str:
    return "it was called with " + ", ".join(f"{quote(c.args)} ({c.disposition})" for c in calls)


def _contains(actual: object, expected: object) -> bool:
    """Objects may have more keys than expected, at any depth. Lists match item by item."""
    if isinstance(expected, Mapping):
        return isinstance(actual, Mapping) and all(
            key in actual and _contains(actual[key], value) for key, value in expected.items()
        )
    if isinstance(expected, list | tuple):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return False
        return all(map(_contains, actual, expected))
    return actual == expected and isinstance(actual, bool) == isinstance(expected, bool)


# `t.judge`: a model scores the last reply.


def is_judge_configured() -> bool:
    """Whether the run has a judge model, from `--judge-model` or APPKIT_JUDGE_MODEL."""
    return env("APPKIT_JUDGE_MODEL") is not None


class _JudgeQuestion(NamedTuple):
    name: str
    variables: Mapping[str, object]  # for the prompt, beside `input` and `output`
    prompt: tuple[str, Mapping[str, float]] | None = None  # a custom one, and its choices' scores

    def check(self) -> None:
        if self.prompt:
            scores = self.prompt[1]
            if not scores or not all(isinstance(c, str) and 0 <= scores[c] <= 1 for c in scores):
                raise ConfigError(
                    "choice_scores must map each choice, as text, to a score of 0 to 1."
                )
        elif any(map(is_blank, self.variables.values())):
            raise ConfigError(f"judge.{self.name} was given nothing to judge the reply by.")


class Judge:
    """Each score is from 0 to 1, and passes from 0.5 unless `.at_least` says otherwise."""

    def __init__(self, ask: Callable[[_JudgeQuestion], Awaitable[AssertionHandle]]) -> None:
        self._ask = ask

    def factuality(self, expected: str) -> Awaitable[AssertionHandle]:
        """How well the reply's facts agree with this reference answer."""
        return self._ask(_JudgeQuestion("factuality", {"expected": expected}))

    def closed_qa(self, criteria: str) -> Awaitable[AssertionHandle]:
        """Whether the reply meets the criteria."""
        return self._ask(_JudgeQuestion("closedQA", {"criteria": criteria}))

    def custom(
        self,
        *,
        name: str,
        prompt_template: str,
        choice_scores: Mapping[str, float],
        expected: object = None,
    ) -> Awaitable[AssertionHandle]:
        """The template is Mustache, with `{{input}}`, `{{output}}` and `{{expected}}`."""
        return self._ask(
            _JudgeQuestion(name, {"expected": expected}, (prompt_template, choice_scores))
        )


class JudgeModel:
    """Shared by a run's evals. It imports nothing and calls no one until the first question."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._scorer: Scorer | None = None
        self._loading = asyncio.Lock()

    async def score(
        self, question: _JudgeQuestion, message: str, reply: str
    ) -> tuple[float, str | None]:
        """Ask the judge, and return its score and its rationale."""
        question.check()
        async with self._loading:
            self._scorer = self._scorer or await in_thread(self._load)
        variables = {"input": message, "output": reply, **question.variables}
        return await self._scorer.score(question.name, question.prompt, variables)

    def _load(self) -> "Scorer":
        if not (model := env("APPKIT_JUDGE_MODEL")):
            raise ConfigError(
                "t.judge needs a model. Pass --judge-model or set APPKIT_JUDGE_MODEL, or guard "
                "the call with is_judge_configured()."
            )
        try:
            from appkit.evals.scorer import Scorer
        except ModuleNotFoundError:
            raise ConfigError('Judges need an extra: pip install ".[judges]" in a clone.') from None
        return Scorer(model, self._root)
