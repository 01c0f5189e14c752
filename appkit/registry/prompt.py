"""The system prompt: a base, the agent's instructions, and its skills."""

from appkit.core.definition import BasePrompt, PromptContext
from appkit.core.errors import ConfigError
from appkit.core.text import well_formed

_TOOL_RULES = """\
With tools: keep to each one's schema and SQL dialect, and respect its approval step. \
Summarise long results. If a call fails, say why and suggest what to try next."""


def built_in(context: PromptContext) -> str:
    lines = ["You are an AI assistant running on Databricks AppKit."]
    if context.plugin_names:
        lines.append(f"Active plugins: {', '.join(context.plugin_names)}.")
    if context.tool_names:
        lines.append(_TOOL_RULES)
    return "\n".join(lines)


def system_prompt(base: BasePrompt | None, context: PromptContext, *sections: str) -> str:
    base = built_in if base is None else base
    opening = base(context) if callable(base) else base or ""
    if not isinstance(opening, str):
        raise ConfigError(f"base_system_prompt returned {type(opening).__name__}, not a string")
    return well_formed("\n\n".join(filter(None, (opening, *sections))))
