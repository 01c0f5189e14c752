"""Prometheus metrics, read off the events of runs."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Container, Iterator
from itertools import accumulate
from types import SimpleNamespace
from typing import TYPE_CHECKING

from appkit.core.events import ApprovalResolved, Ended, Event, ToolReturned

if TYPE_CHECKING:
    from prometheus_client import Metric

CONTENT_TYPE = "text/plain; version=1.0.0; charset=utf-8"
_COUNTERS = {
    "runs": ("Ended runs", "agent", "status", "reason"),
    "tokens": ("Model tokens", "agent", "kind"),
    "tool_calls": ("Answered tool calls", "agent", "status"),
    "approvals": ("Settled approvals", "decision"),
}


class Histogram:
    def __init__(self, *bounds: float) -> None:
        self.bounds = (*bounds, float("inf"))
        self.counts = [0] * len(self.bounds)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Metrics:
    """Counts in plain numbers with no locks, because only the event loop touches them.

    Prometheus' library only formats them, so it loads when they are first asked for.
    """

    def __init__(self, live_runs: Callable[[], float]) -> None:
        self.time_to_first_token = Histogram(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
        self._counts: Counter[tuple[str, ...]] = Counter()  # by name and labels
        self._live_runs = live_runs

    def count(self, agent: str, event: Event) -> None:
        if isinstance(event, Ended):
            outcome = event.outcome
            self._counts["runs", agent, outcome.status, outcome.reason or ""] += 1
            self._counts["tokens", agent, "input"] += outcome.usage.input_tokens
            self._counts["tokens", agent, "output"] += outcome.usage.output_tokens
        elif isinstance(event, ToolReturned):
            status = "error" if event.is_error else event.disposition or "ok"
            self._counts["tool_calls", agent, status] += 1
        elif isinstance(event, ApprovalResolved):
            self._counts["approvals", event.decision] += 1

    def render(self, hidden: Container[str] = ()) -> bytes:
        """The `hidden` agents are counted together with no name, so that totals stay right."""
        from prometheus_client import generate_latest

        return generate_latest(SimpleNamespace(collect=lambda: self._families(hidden)))

    def _families(self, hidden: Container[str]) -> Iterator["Metric"]:
        from prometheus_client import core

        for name, (about, *labels) in _COUNTERS.items():
            family = core.CounterMetricFamily(f"appkit_{name}", about, labels=labels)
            shown: Counter[tuple[str, ...]] = Counter()
            for (counted, first, *rest), count in self._counts.items():
                if counted == name:
                    shown["" if labels[0] == "agent" and first in hidden else first, *rest] += count
            for values, count in shown.items():
                family.add_metric(values, count)
            yield family
        yield core.GaugeMetricFamily("appkit_live_runs", "Runs at work", self._live_runs())
        waits = self.time_to_first_token
        bounds = (str(float(bound)).replace("inf", "+Inf") for bound in waits.bounds)
        yield core.HistogramMetricFamily(
            "appkit_time_to_first_token_seconds",
            "From the request to the first text of its answer",
            list(zip(bounds, accumulate(waits.counts), strict=True)),
            waits.sum,
        )
