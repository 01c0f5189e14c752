"""`appkit doctor`: loads the project, runs its checks side by side, and prints them in order."""

import asyncio
import platform
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import TextIO

import click
import msgspec
from msgspec.structs import replace

from appkit.app import App, plugin_of
from appkit.cli.check import loaded, project_app
from appkit.cli.common import model_option, root_option, run
from appkit.cli.doctor import services
from appkit.cli.doctor.checks import Check, Finding, Verdict
from appkit.cli.doctor.models import model_checks
from appkit.cli.doctor.scopes import scopes_check
from appkit.concurrency.blocking import in_thread
from appkit.core.settings import env
from appkit.plugins.agents import Agents
from appkit.registry.registry import RegisteredAgent
from appkit.tracing.logs import configure_logs

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


@click.command()
@root_option
@model_option
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=60,
    show_default=True,
    help="Seconds that each check may take.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for a bug report.")
def doctor(root: Path, model: str | None, timeout: float, as_json: bool) -> None:
    """Try everything that the project is set up to use, and change nothing."""
    configure_logs(production=False, level="error")  # the findings say what the warnings would
    lines = None if as_json else sys.stdout
    with redirect_stdout(sys.stderr):  # the project's own code may print
        findings = run(_findings(root, model, timeout, lines))
    counts = Counter(finding.status for finding in findings)
    if as_json:
        report = {
            "ok": not counts["failed"],
            "appkit": version("appkit-agents"),
            "python": platform.python_version(),
            "platform": sys.platform,
            "checks": findings,
        }
        click.echo(msgspec.json.format(msgspec.json.encode(report)))
    else:
        click.echo("\n" + ", ".join(f"{count} {status}" for status, count in counts.items()))
    sys.exit(1 if counts["failed"] else 0)


async def _findings(
    root: Path, model: str | None, seconds: float, lines: TextIO | None
) -> list[Finding]:
    findings = []
    async for finding in _examine(root, model, seconds):
        findings.append(finding)
        if lines:
            click.echo(_line(finding), lines)
    return findings


def _line(finding: Finding) -> str:
    status = click.style(f"{finding.status:<8}", fg=_COLOURS[finding.status])
    text = ": ".join(filter(None, [finding.subject, finding.detail]))
    fix = f"  {click.style('Fix:', bold=True)} {finding.fix}" if finding.fix else ""
    return f"{status}{finding.check:<10}{text}{fix}"


async def _examine(root: Path, model: str | None, seconds: float) -> AsyncIterator[Finding]:
    app: App | None = None
    agents: list[RegisteredAgent] = []

    async def load() -> Verdict:
        nonlocal app
        app = await in_thread(project_app, root, model)
        registry = await stack.enter_async_context(loaded(app))
        agents.extend(dict.fromkeys(m for a in registry.agents.values() for m in a.family()))
        return Verdict("ok", ", ".join(registry.agents))

    async with AsyncExitStack() as stack:
        fix = "Mend that, and run this again to try the agents' models and tools."
        yield await Check("project", "", load, fix).run(seconds)
        async for finding in _run(_checks(app, agents), seconds):
            yield finding


def _checks(app: App | None, agents: list[RegisteredAgent]) -> list[Check]:
    """List all the checks that can be made, even if the project loaded only in part."""
    checks = [*model_checks(agents)]
    if app:
        options = plugin_of(app, Agents)
        checks += [
            services.store_check(options, app.settings),
            *services.toolkit_checks(app, options),
        ]
    checks += [*services.mcp_checks(agents), *services.mlflow_checks()]
    if app and agents:
        checks.append(scopes_check(app, agents))
    names_a_workspace = env("DATABRICKS_HOST") or env("DATABRICKS_CONFIG_PROFILE")
    if names_a_workspace or any(check.needs_login for check in checks):
        checks.insert(0, services.LOGIN)
    return checks


async def _run(checks: list[Check], seconds: float) -> AsyncIterator[Finding]:
    running = [asyncio.create_task(check.run(seconds)) for check in checks]
    login_failed = False
    for check, task in zip(checks, running, strict=True):
        finding = await task
        if finding.status == "failed" and check is services.LOGIN:
            login_failed = True
        elif finding.status == "failed" and check.needs_login and login_failed:
            finding = replace(finding, status="skipped", detail="it needs the login", fix="")
        yield finding
