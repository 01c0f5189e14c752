"""`appkit agent eval`"""

import asyncio
import os
import signal
import sys
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

import click

from appkit.cli.common import header_option, root_option, run
from appkit.core.settings import env
from appkit.errors import ConfigError

T = TypeVar("T")

# These flags set their variable, so the runner, the evals and an app that is started all agree.
VARIABLES = {
    "profile": "DATABRICKS_CONFIG_PROFILE",
    "databricks_host": "DATABRICKS_HOST",
    "databricks_token": "DATABRICKS_TOKEN",
    "experiment": "MLFLOW_EXPERIMENT_ID",
    "warehouse_id": "DATABRICKS_WAREHOUSE_ID",
    "judge_model": "APPKIT_JUDGE_MODEL",
}


class _ExitsWithOne(click.Command):
    """A bad flag exits with 1, like every other failure of this command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            error.show()
            ctx.exit(1)


def _rate(ctx: click.Context, option: click.Parameter, rate: float | None) -> float | None:
    if rate is not None and not 0 <= rate <= 1:
        raise click.BadParameter("it must be from 0 to 1, such as 0.9.")
    return rate


@click.group()
def agent() -> None:
    """`appkit agent eval` runs the project's evals."""


@agent.command("eval", cls=_ExitsWithOne)
@click.argument("filter", default="")
@root_option
@click.option("--url", help="The app. [default: the project's, started if it is not running]")
@click.option("--tag", "tags", multiple=True, help="Only evals with this tag. Repeat it for any.")
@header_option
@click.option("--strict", is_flag=True, help="Soft assertions fail an eval too.")
@click.option("--min-pass-rate", type=float, callback=_rate, help="Fail only below this, 0 to 1.")
@click.option("--concurrency", type=click.IntRange(1), help="Evals at once. [default: 4]")
@click.option("--timeout", "timeout_ms", type=click.IntRange(1), help="For each eval, in ms.")
@click.option(
    "--retries",
    type=click.IntRange(0),
    default=0,
    help="After timeouts and failures of the app or judge.",
)
@click.option("--reporter", type=click.Choice(["text", "json", "junit"]), default="text")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="The file for a json or junit report. [default: stdout]",
)
@click.option("--judge-model", help="The model that judges (APPKIT_JUDGE_MODEL).")
@click.option("--experiment", help="Report to this MLflow experiment (MLFLOW_EXPERIMENT_ID).")
@click.option("--warehouse-id", help="For datasets in tables (DATABRICKS_WAREHOUSE_ID).")
@click.option("--profile", help="A profile of the Databricks CLI (DATABRICKS_CONFIG_PROFILE).")
@click.option("--databricks-host", help="Beats the profile's (DATABRICKS_HOST).")
@click.option("--databricks-token", help="Beats the profile's (DATABRICKS_TOKEN).")
def evaluate(reporter: str, output: Path | None, min_pass_rate: float | None, **flags: Any) -> None:
    """Run the evals in server/agents/*/evals/, or those with FILTER in their id."""
    from appkit.evals import reports, runner

    _export({variable: flags.pop(flag) for flag, variable in VARIABLES.items()})
    render = {"json": reports.json_report, "junit": reports.junit_report}.get(reporter)
    if render and output:  # before the run, which may be long and costly
        with _writing(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            output.write_bytes(b"")  # and no earlier report can pass for this run's
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    with redirect_stdout(sys.stderr if render else sys.stdout):  # also what evals and tools print
        console = reports.Console()
        try:
            results = run(_stoppable(runner.evaluate(runner.Options(**flags), console)))
        except SystemExit:  # it stops the whole loop, and its code may be 0
            raise ConfigError("A task called exit(), so the evals did not finish.") from None
        passed = console.verdict(results, min_pass_rate)
    if render and output:
        with _writing(output):
            output.write_bytes(render(results))
    elif render:
        click.echo(render(results), nl=False)
    sys.exit(0 if passed else 1)


def _export(values: dict[str, str | None]) -> None:
    os.environ.update({variable: value for variable, value in values.items() if value})
    if values["DATABRICKS_TOKEN"] or (env("DATABRICKS_TOKEN") and not env("DATABRICKS_AUTH_TYPE")):
        os.environ["DATABRICKS_AUTH_TYPE"] = "pat"  # or the profile's way to log in would win


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write the report to {path}: {error.strerror}.") from None


async def _stoppable(main: Coroutine[Any, Any, T]) -> T:
    """SIGTERM and SIGHUP unwind the run as Ctrl-C does, so turns are cancelled and servers stop."""
    task = asyncio.ensure_future(main)
    if sys.platform != "win32":
        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        return await task
    except asyncio.CancelledError:
        raise click.Abort from None
