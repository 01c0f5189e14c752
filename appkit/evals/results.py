"""What an eval run found. Fields encode to the names that the JSON report has."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

Severity = Literal["gate", "soft"]


class Assertion(msgspec.Struct, omit_defaults=True, rename="camel"):
    label: str
    severity: Severity
    passed: bool = msgspec.field(name="pass")
    score: float | None = None
    detail: str | None = None
    is_judge: bool = False


class Skip(msgspec.Struct, omit_defaults=True):
    reason: str | None = None


class EvalCall(msgspec.Struct):
    name: str
    args: dict[str, Any]
    output: str | None
    is_error: bool
    disposition: str | None  # what became of it; None if the turn broke off first


class EvalTurn(msgspec.Struct):
    message: str
    reply: str
    calls: list[EvalCall]
    failure: str | None  # why the turn is not a success
    spoilt: bool  # the app failed in this turn, so another attempt may do better
    examined: bool = False

    @property
    def problem(self) -> str | None:
        """Return the failure. An eval that has looked at it decides for itself what it means."""
        self.examined = True
        return self.failure


class EvalResult(msgspec.Struct, kw_only=True, omit_defaults=True, rename="camel"):
    id: str
    description: str | None = None
    assertions: list[Assertion]
    passed: bool  # true for a skipped eval too
    skipped: Skip | None = None
    error: str | None = None  # the eval raised, timed out or could not be loaded
    infra_failure: bool = False  # a turn failed
    attempts: int = 1
    unloaded: bool = False  # its file or its dataset is faulty, so its cases never ran
    trace_id: str | None = None  # of the last turn that had one
    trace_ids: list[str] = []  # of every turn
    turns: list[EvalTurn] = []  # kept for a failed eval only


class Summary(msgspec.Struct, rename="camel"):
    total: int
    passed: int
    failed: int
    skipped: int
    all_passed: bool
    pass_rate: float

    @classmethod
    def of(cls, results: Sequence[EvalResult]) -> "Summary":
        scored = [result for result in results if result.skipped is None]
        passed = sum(result.passed for result in scored)
        return cls(
            total=len(results),
            passed=passed,
            failed=len(scored) - passed,
            skipped=len(results) - len(scored),
            all_passed=0 < passed == len(scored),
            pass_rate=passed / len(scored) if scored else 0.0,
        )
