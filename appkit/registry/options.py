"""The settings that apply to all of an app's agents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypedDict

from msgspec import Meta

from appkit.core.definition import (
    AgentDefinition,
    BasePrompt,
    Model,
    Tools,
    check_base_prompt,
    check_model,
    check_type,
)
from appkit.core.hooks import Hooks, check_hooks
from appkit.core.policy import ApprovalPolicy, Limits, McpPolicy
from appkit.core.principals import principals
from appkit.core.settings import env
from appkit.core.store import ThreadStore
from appkit.errors import ConfigError
from appkit.workspace.people import Groups

SKILLS_VARIABLE = "DATABRICKS_VOLUME_AGENT_SKILLS"

AgentKind = Literal["file", "code"]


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
    hooks: Sequence[Hooks] = ()
    admins: Sequence[str] = ()
    groups: Groups | None = None  # by default, those that the workspace has for the user
    retention_days: float | None = None

    def __post_init__(self) -> None:
        for name in ("auto_inherit_tools", "auto_inherit_skills"):
            check_type(name, getattr(self, name), bool | dict[AgentKind, bool])
        check_type("skill_credential_mode", self.skill_credential_mode, Literal["sp", "obo"])
        check_hooks(self.hooks)
        self.admins = principals("admins", self.admins)
        check_type(
            "retention_days", self.retention_days, Annotated[float, Meta(gt=0, le=36_500)] | None
        )
        if not (self.groups is None or callable(self.groups)):
            raise ConfigError("groups must be a function that gives a caller's groups")
        check_model("default_model", self.default_model)
        check_base_prompt(self.base_system_prompt)
        for name, kind in (("mcp", McpPolicy), ("approval", ApprovalPolicy), ("limits", Limits)):
            if not isinstance(getattr(self, name), kind):
                raise ConfigError(f"{name} must be {kind.__name__}(...)")
        if not isinstance(self.thread_store, ThreadStore | None):
            methods = ", ".join(name for name in vars(ThreadStore) if not name.startswith("_"))
            raise ConfigError(f"thread_store must have the methods {methods}")


def skills_volume(options: AgentOptions) -> str | None:
    return options.skills_volume or env(SKILLS_VARIABLE)


def applies(setting: bool | ByKind, kind: AgentKind) -> bool:
    return setting if isinstance(setting, bool) else setting.get(kind, False)
