"""Measure appkit beside other agent hosts, each alone on one core, against a scripted model."""

import argparse
import statistics
import sys
import time
from dataclasses import dataclass
from math import ceil
from pathlib import Path

import uvloop

from benchmarks import chart, report
from benchmarks.driver import MODEL, drive
from benchmarks.install import WORK
from benchmarks.lineup import HOSTS, Host, start_model
from benchmarks.model import Script
from benchmarks.process import BenchmarkError, Server, pin_driver


@dataclass(frozen=True)
class Load:
    script: Script
    clients: int
    warm_up: int  # Enough turns of this load alone for V8 to have compiled its hot paths.
    turns: int


LOADS = {
    "paced": Load(Script(tokens=150, gap_ms=20), clients=100, warm_up=100, turns=100),
    "burst": Load(Script(tokens=500), clients=16, warm_up=100, turns=200),
    "tools": Load(Script(tokens=40, calls=3), clients=16, warm_up=1200, turns=800),
    "short": Load(Script(tokens=5), clients=16, warm_up=3000, turns=1500),
    # The pause before the second token exposes a host that holds the first one back.
    "first-token": Load(Script(tokens=2, gap_ms=5), clients=1, warm_up=50, turns=200),
}

# The Python rivals have no JIT to warm and are slow, so they run fewer turns. That flatters
# their memory and leaves their CPU per turn as it is.
RIVAL_WARM_UP_SHARE, RIVAL_TURNS_SHARE = 0.01, 0.05


async def warm_up(host: Host, server: Server, load: Load) -> None:
    turns = ceil(load.warm_up * RIVAL_WARM_UP_SHARE) if host.python_rival else load.warm_up
    await drive(server.url, host.wire, load.script, turns=turns, clients=load.clients)


async def cpu_ms_per_turn(host: Host, server: Server, load: Load) -> float:
    share = RIVAL_TURNS_SHARE if host.python_rival else 1
    turns = max(ceil(load.turns * share), load.clients)
    before = server.cpu_seconds()
    await drive(server.url, host.wire, load.script, turns=turns, clients=load.clients)
    return (server.cpu_seconds() - before) * 1000 / turns


async def added_first_token_ms(
    host: Host, server: Server, model: Server, load: Load
) -> report.Figures:
    """How much later the first token comes than the median of direct calls to the model."""
    direct = await drive(model.url, MODEL, load.script, turns=load.warm_up, clients=load.clients)
    hosted = await drive(server.url, host.wire, load.script, turns=load.turns, clients=load.clients)
    baseline = statistics.median(direct)
    added = [(seconds - baseline) * 1000 for seconds in hosted]
    percentiles = statistics.quantiles(added, n=100, method="inclusive")
    return {"first-token-p50": percentiles[49], "first-token-p99": percentiles[98]}


async def measure(host: Host, model: Server, loads: dict[str, Load]) -> report.Figures:
    """Start `host` afresh and take each figure once."""
    with host.start(model) as server:
        await drive(server.url, host.wire, Script(tokens=5), turns=1, clients=1)
        figures = {
            "start-port": server.listening_at - server.launched_at,
            "start-answer": time.perf_counter() - server.launched_at,
        }
        # All before any timing: code that V8 tuned to one load is thrown away on meeting the next.
        for load in loads.values():
            await warm_up(host, server, load)
        for name, load in loads.items():
            if name == "first-token":
                figures |= await added_first_token_ms(host, server, model, load)
            else:
                figures[name] = await cpu_ms_per_turn(host, server, load)
        return figures | {"memory": server.resident_bytes() / 1e6}


async def compare(hosts: list[str], loads: dict[str, Load], repeat: int) -> report.Results:
    results: report.Results = {name: [] for name in hosts}
    with start_model() as model:
        for name in hosts:
            # An untimed start writes Python's bytecode and fills the file cache.
            print(f"Checking {name}", file=sys.stderr)
            await measure(HOSTS[name], model, {})
        # Hosts take turns, so a slow minute on the machine does not fall on one of them alone.
        for run in range(1, repeat + 1):
            for name in hosts:
                print(f"Run {run} of {repeat}: {name}", file=sys.stderr)
                results[name].append(await measure(HOSTS[name], model, loads))
    return results


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("--hosts", nargs="+", choices=HOSTS, default=HOSTS, help="default: all")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=LOADS, help="default: all")
    parser.add_argument("--repeat", type=int, default=3, help="runs of each host (default: 3)")
    parser.add_argument("--json", type=Path, default=WORK / "results.json", help="where figures go")
    parser.add_argument("--chart", type=Path, help="also draw the medians in this SVG file")
    arguments = parser.parse_args()
    if arguments.repeat < 1:
        parser.error("--repeat must be at least 1")
    return arguments


def save(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    print(f"Wrote {path}", file=sys.stderr)


def main() -> None:
    arguments = parse_arguments()
    hosts = [name for name in HOSTS if name in arguments.hosts]
    loads = {name: load for name, load in LOADS.items() if name in arguments.loads}
    for name in hosts:
        HOSTS[name].install()
    pin_driver()
    results = uvloop.run(compare(hosts, loads, arguments.repeat))
    print(report.tables(results))
    save(arguments.json, report.as_json(results))
    if arguments.chart:
        save(arguments.chart, chart.draw(results))


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit("\n\n".join([f"FAILED: {error}", *getattr(error, "__notes__", [])]))
