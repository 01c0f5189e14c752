"""Shows results: on the console as they come, and as JSON or JUnit at the end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from xml.etree import ElementTree as xml

import msgspec
import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

from appkit.core.text import printable, to_json
from appkit.evals.results import Assertion, EvalResult, Summary

MAX_SHOWN_CHARS = 2000


class Console:
    def __init__(self) -> None:
        self._out = rich.console.Console(soft_wrap=True, markup=False, emoji=False, highlight=False)

    def say(self, text: str, style: str | None = None) -> None:
        self._out.print(printable(text), style=style)

    @contextmanager
    def progress(self, total: int) -> Iterator[Callable[[EvalResult], None]]:
        """Yield the function to call with each result. A terminal also shows a bar."""
        columns = SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        hidden = not self._out.is_terminal
        with Progress(*columns, console=self._out, transient=True, disable=hidden) as bar:
            task, done = bar.add_task("", total=total), count(1)

            def show(result: EvalResult) -> None:
                self._result(f"[{next(done)}/{total}]", result)
                bar.advance(task)

            yield show

    def verdict(self, results: Sequence[EvalResult], min_pass_rate: float | None) -> bool:
        """Print whether the run passed, and return that."""
        summary = Summary.of(results)
        counts = f"{summary.passed} passed, {summary.failed} failed, {summary.skipped} skipped"
        passed = summary.all_passed
        if summary.skipped == summary.total:
            self.say("Every eval was skipped, so nothing was checked.")
        elif min_pass_rate is not None:
            passed = summary.pass_rate >= min_pass_rate
            self.say(f"Pass rate {summary.pass_rate:.1%}; the minimum is {min_pass_rate:.1%}.")
            if unloaded := [result.id for result in results if result.unloaded]:
                passed = False
                self.say(f"The rate leaves out what could not be loaded: {', '.join(unloaded)}.")
        word, style = ("PASS", "bold green") if passed else ("FAIL", "bold red")
        self.say(f"{word} — {counts} ({summary.total} total)", style)
        return passed

    def _result(self, position: str, result: EvalResult) -> None:
        name = f"{result.id} ({result.attempts} attempts)" if result.attempts > 1 else result.id
        if result.skipped:
            reason = f": {result.skipped.reason}" if result.skipped.reason else ""
            self.say(f"{position} \N{MINUS SIGN} {name} (skipped{reason})", "yellow")
            return
        mark, style = ("✓", "green") if result.passed else ("✗", "red")
        about = f" — {result.description}" if result.description else ""
        self.say(f"{position} {mark} {name}{about}", style)
        for line in _findings(result):  # indented throughout, so no reply can pose as a result
            self.say("    " + line.replace("\n", "\n      "))


def _findings(result: EvalResult) -> Iterator[str]:
    """What went wrong, then what was said."""
    if result.error:
        yield f"error: {result.error}"
    for assertion in result.assertions:
        if not assertion.passed:
            yield f"✗ [{assertion.severity}] {_miss(assertion)}"
    for turn in result.turns:
        yield f"sent: {_clip(turn.message)}"
        for call in turn.calls:
            output = "" if call.output is None else f" → {_clip(call.output)}"
            yield f"tool: {call.name} {_clip(to_json(call.args))}{output}"
        if turn.reply or not turn.failure:
            yield f"reply: {_clip(turn.reply)}"
        if turn.failure:
            yield f"failed: {turn.failure}"


def json_report(results: Sequence[EvalResult]) -> bytes:
    report = msgspec.to_builtins({"summary": Summary.of(results), "results": list(results)})
    for result in report["results"]:  # these are not part of the format
        for key in ("traceIds", "turns", "unloaded"):
            result.pop(key, None)
        for assertion in result["assertions"]:
            assertion.pop("isJudge", None)
    return msgspec.json.format(to_json(report).encode()) + b"\n"


def junit_report(results: Sequence[EvalResult]) -> bytes:
    summary = Summary.of(results)
    counts = {"tests": summary.total, "failures": summary.failed, "skipped": summary.skipped}
    suite = xml.Element("testsuite", name="appkit-agent-evals")
    suite.attrib |= {name: str(count) for name, count in counts.items()}
    for result in results:
        case = xml.SubElement(suite, "testcase", name=printable(result.id), classname="agent-eval")
        if result.skipped:
            reason = result.skipped.reason
            xml.SubElement(case, "skipped", {"message": printable(reason)} if reason else {})
        elif not result.passed:
            failure = xml.SubElement(case, "failure", message=printable(_cause(result)))
            failure.text = printable("\n".join(_findings(result)))
        if result.attempts > 1:
            xml.SubElement(case, "system-out").text = f"{result.attempts} attempts"
    xml.indent(suite)
    return bytes(xml.tostring(suite, "utf-8", xml_declaration=True)) + b"\n"


def _cause(result: EvalResult) -> str:
    gates = (_miss(a) for a in result.assertions if not a.passed and a.severity == "gate")
    return result.error or "; ".join(gates) or "eval failed"


def _miss(assertion: Assertion) -> str:
    score = "" if assertion.score is None else f" (score {assertion.score:g})"
    detail = f" — {_clip(assertion.detail)}" if assertion.detail else ""
    return f"{assertion.label}{score}{detail}"


def _clip(text: str) -> str:
    more = len(text) - MAX_SHOWN_CHARS
    return f"{text[:MAX_SHOWN_CHARS]}… ({more} more characters)" if more > 0 else text
