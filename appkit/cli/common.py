"""What the commands have in common."""

import asyncio
import os
import re
import sys
from collections.abc import Coroutine
from difflib import get_close_matches
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import click
from dotenv import load_dotenv
from dotenv.parser import parse_stream

from appkit.core.model import members_of, model_name
from appkit.errors import ConfigError
from appkit.registry.discovery import AGENTS
from appkit.registry.registry import RegisteredAgent, Registry

T = TypeVar("T")

_VARIABLES = [f"APPKIT_{n}" for n in ("API_KEY", "DATABASE_URL", "ENV", "JUDGE_MODEL", "MODEL")]
_HEADER = re.compile(r"\s*([\w!#$%&'*+.^`|~-]+)\s*:([^\x00-\x1f\x7f]*)", re.ASCII)


def _enter_project(ctx: click.Context, option: click.Parameter, root: Path) -> Path:
    if (path := root / ".env").is_file():
        _load_env(path)
    _warn_of_misspelt_variables()
    return root


def _warn_of_misspelt_variables() -> None:
    """A misspelt APPKIT_DATABASE_URL would quietly leave threads in a local file."""
    unset = [name for name in _VARIABLES if name not in os.environ]
    for name in os.environ:
        if name.upper().startswith("APPKIT") and name not in _VARIABLES:
            for meant in get_close_matches(name.upper(), unset, n=1, cutoff=0.8):
                click.echo(f"Warning: {name} has no effect. Did you mean {meant}?", err=True)


def _load_env(path: Path) -> None:
    """Load `.env`. A bad line is an error, since it might be the one that names the database."""
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path}: cannot read it as UTF-8 text. {error}") from None
    for binding in parse_stream(StringIO(text)):
        if binding.error:  # the line may hold a token, so it is not repeated
            source, line = binding.original
            line += source.removesuffix(source.lstrip()).count("\n")
            raise ConfigError(f"{path}:{line}: write it as NAME=value, and close any quote.")
    load_dotenv(stream=StringIO(text))


def _headers(ctx: click.Context, option: click.Parameter, lines: list[str]) -> dict[str, str]:
    found = [_HEADER.fullmatch(line.strip()) for line in lines]
    if not all(found):  # the line may hold a token, so it is not repeated
        raise click.BadParameter("write it as 'Name: value', on one line.")
    return {match[1]: match[2].strip() for match in found if match}


# Eager, so that options with an environment variable see the project's .env.
root_option = click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default=".",
    is_eager=True,
    callback=_enter_project,
    help="The project's folder, which holds server/agents/.",
)
header_option = click.option(
    "--header", "headers", multiple=True, callback=_headers, help="'Name: value', sent to the app."
)
model_option = click.option("--model", help="The model of agents that name none (APPKIT_MODEL).")


def run(main: Coroutine[Any, Any, T]) -> T:
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    return uvloop.run(main)


def no_agents(root: Path) -> str:
    above = (folder / AGENTS for folder in root.parents if (folder / AGENTS).is_dir())
    nearby = next(chain(above, root.glob(f"*/{AGENTS}")), None)
    advice = f"Add {AGENTS}/<id>/agent.md, or start with `appkit init`."
    if nearby and not (root / AGENTS).is_dir():
        advice = f"There is a project in {nearby.parent.parent}: go there, or pass it as --root."
    return f"No agents in {root}. {advice}"


def describe(registry: Registry, gate: bool) -> str:
    """Each agent with its model, tools, skills and sub-agents."""
    return "\n".join(
        _describe(agent, name == registry.default, gate) for name, agent in registry.agents.items()
    )


def _describe(agent: RegisteredAgent, is_default: bool, gate: bool) -> str:
    tools = [
        f"{tool.name} (needs approval)" if tool.needs_approval(gate) else tool.name
        for tool in agent.tools
        if not tool.delegates
    ]
    tools += [
        f"{s.outage.server} (MCP server, unavailable)" for s in agent.sources.values() if s.outage
    ]
    rows = {
        "model": [*map(model_name, members_of(agent.adapter))],
        "tools": tools + [f"{tool.id} (hosted)" for tool in agent.hosted_tools],
        "skills": list(agent.catalog.skills),
        "sub-agents": list(agent.children),
        "allows": [] if (allow := agent.definition.allow) is None else [*allow] or ["nobody"],
    }
    lines = [f"  {label:<11}{', '.join(names)}" for label, names in rows.items() if names]
    return "\n".join([click.style(agent.id, bold=True) + " (default)" * is_default, *lines])
