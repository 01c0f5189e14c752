"""The user scopes that the agents' tools need, against those that the bundle asks for.

On a developer's machine tools act with the developer's login, so a missing scope would first show
in the deployed app.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from appkit.app import App, plugin_of
from appkit.cli.doctor.checks import Check, Verdict
from appkit.cli.doctor.services import mcp_connections
from appkit.concurrency.blocking import in_thread
from appkit.core.arguments.signature import without_partial
from appkit.core.plugin import Plugin
from appkit.core.values import TooDeep, check_nesting
from appkit.errors import ConfigError
from appkit.mcp.endpoint import scope_of
from appkit.plugins import genie
from appkit.plugins.agents import Agents
from appkit.plugins.analytics import Analytics
from appkit.plugins.files import Files
from appkit.registry.options import skills_volume
from appkit.registry.registry import RegisteredAgent
from appkit.workspace import statements, volumes

BUNDLE = "databricks.yml"
KEY = "user_api_scopes"
TOOLKITS: dict[type[Plugin], str] = {
    Analytics: statements.SCOPE,
    Files: volumes.SCOPE,
    genie.Genie: genie.SCOPE,
}
OLDER_NAMES = {"dashboards.genie": genie.SCOPE, "files.files": volumes.SCOPE}


def scopes_check(app: App, agents: Sequence[RegisteredAgent]) -> Check:
    probe = partial(in_thread, _compare, app, agents)
    return Check("scopes", "", probe, f"Run `databricks bundle validate`, and mend {BUNDLE}.")


def _compare(app: App, agents: Sequence[RegisteredAgent]) -> Verdict:
    needed, bundle = _needed(app, agents), app.settings.root / BUNDLE
    needs = f"the tools need {_listed(needed) or 'none'}"
    if not bundle.is_file():
        return Verdict("skipped", f"{needs}, and there is no {BUNDLE}")
    declared = _declared(bundle)
    if any("${" in scope for scope in declared):
        return Verdict("skipped", f"{needs}, and {BUNDLE} names its own through a variable")
    if missing := needed - declared:
        fix = f"Give the app `{KEY}: [{_listed(declared | needed)}]` there."
        return Verdict("failed", f"{BUNDLE} lacks {_listed(missing)}", fix)
    if unused := declared - needed:
        fix = f"Unless a tool of your own does, remove that from {KEY}."
        return Verdict("warning", f"no toolkit or MCP server uses {_listed(unused)}", fix)
    return Verdict("ok", needs)


def _needed(app: App, agents: Sequence[RegisteredAgent]) -> set[str]:
    """Collect the scopes in use. Tools are matched by function, as agents may rename them."""
    in_use = [without_partial(tool.function) for agent in agents for tool in agent.tools]
    needed = {
        scope
        for kind, scope in TOOLKITS.items()
        for plugin in app.plugins
        if isinstance(plugin, kind)
        and any(without_partial(tool.function) in in_use for tool in plugin.get_agent_tools())
    }
    options = plugin_of(app, Agents)
    if skills_volume(options) and options.skill_credential_mode == "obo":
        needed.add(volumes.SCOPE)
    return needed.union(filter(None, (scope_of(c.server) for c in mcp_connections(agents))))


def _declared(bundle: Path) -> set[str]:
    """Collect the scopes of every target, in the bundle's file and those that it includes."""
    main = _load(bundle) or {}
    paths = [path for pattern in main.get("include") or () for path in bundle.parent.glob(pattern)]
    return {OLDER_NAMES.get(scope, scope) for scope in _scopes_in([main, *map(_load, paths)])}


def _load(path: Path) -> Any:
    try:
        check_nesting(document := YAML(typ="safe").load(path))
    except (TooDeep, RecursionError):
        raise ConfigError(f"{path.name}: {TooDeep()}.") from None
    return document


def _scopes_in(node: object) -> Iterator[str]:
    if isinstance(node, dict):
        scopes = node.get(KEY) or []
        yield from [scopes] if isinstance(scopes, str) else scopes
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _scopes_in(child)


def _listed(scopes: set[str]) -> str:
    return ", ".join(sorted(scopes))
