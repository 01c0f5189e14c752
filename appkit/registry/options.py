"""The settings that apply to all of an app's agents."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from appkit.core.definition import (
    AgentDefinition,
    BasePrompt,
    Model,
    Tools,
    check_base_prompt,
    check_model,
    check_type,
)
from appkit.core.errors import ConfigError
from appkit.core.policy import ApprovalPolicy, Limits, McpPolicy
from appkit.core.store import ThreadStore

Kind = Literal["file", "code"]


class ByKind(TypedDict, total=False):
    file: bool
    code: bool


@dataclass(kw_only=True, eq=False)
class AgentOptions:
    agents: Mapping[str, AgentDefinition] = field(default_factory=dict)
    default_agent: str | None = None
    default_model: Model | None = None
    tools: Tools = ()  # ambient tools, which frontmatter asks for by name
    auto_inherit_tools: bool | ByKind = False
    auto_inherit_skills: bool | ByKind = False
    skills_volume: str | None = None
    skill_credential_mode: Literal["sp", "obo"] = "sp"
    thread_store: ThreadStore | None = None
    base_system_prompt: BasePrompt | None = None
    mcp: McpPolicy = field(default_factory=McpPolicy)
    approval: ApprovalPolicy = field(default_factory=ApprovalPolicy)
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        for name in ("auto_inherit_tools", "auto_inherit_skills"):
            check_type(name, getattr(self, name), bool | dict[Kind, bool])
        check_type("skill_credential_mode", self.skill_credential_mode, Literal["sp", "obo"])
        check_model("default_model", self.default_model)
        check_base_prompt(self.base_system_prompt)
        for name, kind in (("mcp", McpPolicy), ("approval", ApprovalPolicy), ("limits", Limits)):
            if not isinstance(getattr(self, name), kind):
                raise ConfigError(f"{name} must be {kind.__name__}(...)")
        if not isinstance(self.thread_store, ThreadStore | None):
            methods = ", ".join(name for name in vars(ThreadStore) if not name.startswith("_"))
            raise ConfigError(f"thread_store must have the methods {methods}")


def applies(setting: bool | ByKind, kind: Kind) -> bool:
    return setting if isinstance(setting, bool) else setting.get(kind, False)
