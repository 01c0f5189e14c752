"""Turn the figures of a comparison into Markdown tables and JSON."""

import json
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.lineup import HOSTS
from benchmarks.process import CORES

Figures = dict[str, float]  # One run of one host, by the key of each row.
Results = dict[str, list[Figures]]  # Each host's runs, in order.


@dataclass(frozen=True)
class Row:
    key: str
    label: str
    unit: str


ROWS = [
    Row("paced", "CPU per turn: 100 streams, 150 tokens 20 ms apart", "ms"),
    Row("burst", "CPU per turn: 500 tokens at once", "ms"),
    Row("tools", "CPU per turn: 3 tool calls, then 40 tokens", "ms"),
    Row("short", "CPU per turn: 5 tokens", "ms"),
    Row("first-token-p50", "Added time to first token, p50", "ms"),
    Row("first-token-p99", "Added time to first token, p99", "ms"),
    Row("start-port", "Start until the port answers", "s"),
    Row("start-answer", "Start to first answer", "s"),
    Row("memory", "Resident memory after the loads", "MB"),
]


def by_row(results: Results) -> dict[Row, dict[str, list[float]]]:
    """For each row that was measured, each host's values."""
    return {
        row: {host: [run[row.key] for run in runs] for host, runs in results.items()}
        for row in ROWS
        if all(row.key in runs[0] for runs in results.values())
    }


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def tables(results: Results) -> str:
    """Medians with their ranges; then, if ours ran beside others, each of them over ours."""
    rows = by_row(results)
    figures = {
        row: {HOSTS[host].label: _spread(runs, f" {row.unit}") for host, runs in values.items()}
        for row, values in rows.items()
    }
    parts = [_machine(), _table("Median (lowest-highest)", figures)]
    if "ours" in results and len(results) > 1:
        ratios = {row: _ratios(values) for row, values in rows.items()}
        parts.append(_table("Theirs / ours, run by run", ratios))
    return "\n\n".join(parts)


def as_json(results: Results) -> str:
    rows = {
        row.key: {
            "label": row.label,
            "unit": row.unit,
            "hosts": {
                host: {"median": median(runs), "runs": runs} for host, runs in values.items()
            },
        }
        for row, values in by_row(results).items()
    }
    return json.dumps({"machine": _machine(), "rows": rows}, indent=2) + "\n"


def _ratios(values: dict[str, list[float]]) -> dict[str, str]:
    others = {HOSTS[host].label: runs for host, runs in values.items() if host != "ours"}
    if rivals := [runs for host, runs in values.items() if HOSTS[host].python_rival]:
        others["Best Python rival"] = min(rivals, key=median)
    return {
        label: _spread([a / b for a, b in zip(runs, values["ours"], strict=True)], "x")
        for label, runs in others.items()
    }


def _spread(values: list[float], unit: str) -> str:
    middle = number(median(values)) + unit
    return f"{middle} ({number(min(values))}-{number(max(values))})" if values[1:] else middle


def _table(title: str, cells: dict[Row, dict[str, str]]) -> str:
    header = [title, *next(iter(cells.values()))]
    body = [[row.label, *columns.values()] for row, columns in cells.items()]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _machine() -> str:
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()  # Arm kernels give no name.
    return f"{processor}, {len(CORES)} cores, Python {platform.python_version()}"
