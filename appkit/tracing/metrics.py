"""Prometheus metrics, read off the events of runs."""

from collections.abc import Callable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from appkit.core.events import ApprovalResolved, Ended, Event, ToolReturned


class Metrics:
    def __init__(self, live_runs: Callable[[], float]) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, about: str, *labels: str) -> Callable[..., Counter]:
            return cache(Counter(f"appkit_{name}", about, labels, registry=registry).labels)

        Gauge("appkit_live_runs", "Runs in progress", registry=registry).set_function(live_runs)
        self._runs = counter("runs", "Ended runs", "agent", "status", "reason")
        self._tokens = counter("tokens", "Model tokens", "agent", "kind")
        self._tool_calls = counter("tool_calls", "Answered tool calls", "agent", "status")
        self._approvals = counter("approvals", "Settled approvals", "decision")
        self.time_to_first_token = Histogram(
            "appkit_time_to_first_token_seconds",
            "From the request to the first text of its answer",
            buckets=(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
            registry=registry,
        )

    def count(self, agent: str, event: Event) -> None:
        match event:
            case Ended(outcome):
                self._runs(agent, outcome.status, outcome.reason or "").inc()
                self._tokens(agent, "input").inc(outcome.usage.input_tokens)
                self._tokens(agent, "output").inc(outcome.usage.output_tokens)
            case ToolReturned():
                self._tool_calls(agent, "error" if event.is_error else "ok").inc()
            case ApprovalResolved():
                self._approvals(event.decision).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)
