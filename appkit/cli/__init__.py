"""The `appkit` command."""

import gc
from importlib import import_module
from typing import Any

import click


class _Unloaded(click.Command):
    """Stands in the list for a command, whose code loads only when it runs."""

    def __init__(self, name: str, module: str, summary: str) -> None:
        super().__init__(name, short_help=summary)
        self._module = module

    def make_context(
        self,
        info_name: str | None,
        args: list[str],
        parent: click.Context | None = None,
        **more: Any,
    ) -> click.Context:
        gc.set_threshold(20_000)  # at the default of 700, the collector runs in every turn
        gc.disable()  # what the imports make stays, so collecting it would only take time
        try:
            command: click.Command = getattr(import_module(self._module, __name__), str(self.name))
        finally:
            gc.freeze()
            gc.enable()
        return command.make_context(info_name, args, parent, **more)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        from appkit.errors import AppKitError

        try:
            return super().invoke(ctx)
        except AppKitError as error:  # its text says all there is to say, so no traceback
            click.echo(str(error), err=True)
            ctx.exit(1)


@click.group(
    cls=_Commands,
    commands=[
        _Unloaded("serve", ".serve", "Serve the project's agents and the chat page."),
        _Unloaded("chat", ".chat", "Chat with AGENT, or with the default one."),
        _Unloaded("check", ".check", "Load the project and list its agents."),
        _Unloaded("doctor", ".doctor", "Try everything that the project is set up to use."),
        _Unloaded("init", ".init", "Write a working project in DIRECTORY."),
        _Unloaded("upgrade", ".init", "Make the project deploy this version of appkit."),
        _Unloaded("agent", ".evals", "`appkit agent eval` runs the project's evals."),
    ],
)
@click.version_option(package_name="appkit-agents")
def main() -> None:
    """Host AI agents, on Databricks Apps or anywhere else."""
