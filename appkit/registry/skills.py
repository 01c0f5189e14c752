"""Skills, and how an agent's model is offered them.

`skill_library.py` finds them. It is a file of its own because it loads the workspace's client.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from appkit.concurrency.blocking import in_thread
from appkit.core.caller import Caller
from appkit.core.text import file_text
from appkit.core.tools import Tool, ToolContext, tool
from appkit.errors import DefinitionError, RequestError, ToolError, available
from appkit.registry import frontmatter

SkillScope = Literal["agent", "bundle", "volume"]

ENTRY = "SKILL.md"
PART_CHARS = 48_000  # with its notice, under the limit on a tool's result
_SLASH = re.compile(r"/([A-Za-z0-9][\w.:-]*)(?:\s+|\Z)")


class Folder(Protocol):
    """Where a skill's files are."""

    @property
    def per_user(self) -> bool:
        """Whether what it holds depends on who asks."""

    async def admits(self, caller: Caller) -> bool:
        """Whether the caller may read it."""

    async def files(self, caller: Caller) -> list[str]:
        """The bundled files, as sorted relative paths."""

    async def read(self, path: str, caller: Caller) -> bytes: ...


class Skill(Struct, frozen=True, eq=False):
    name: str
    description: str
    body: str
    allowed_tools: list[str]
    scope: SkillScope
    source: PurePath
    folder: Folder
    ignored_keys: list[str]


class Catalog:
    """The skills that one agent can see, and the two tools with which it reads them."""

    def __init__(self, skills: Sequence[Skill] = ()) -> None:
        skills = list({skill.folder: skill for skill in skills}.values())  # one may link to another
        uses = Counter(skill.name for skill in skills)
        self._ambiguous = {name for name, count in uses.items() if count > 1}
        self._qualified = {f"{skill.scope}:{skill.name}": skill for skill in skills}
        listed = {q if s.name in self._ambiguous else s.name: s for q, s in self._qualified.items()}
        self.skills = dict(sorted(listed.items()))
        self._public = {name: s for name, s in self.skills.items() if not s.folder.per_user}

    @property
    def tools(self) -> list[Tool]:
        return [self.load_skill, self.read_skill_file] if self.skills else []

    @property
    def prompt(self) -> str:
        """The part of the prompt that lists the skills which every user may know of."""
        return _listing("Available skills", self._public)

    async def private_prompt(self, caller: Caller) -> str:
        """List the remaining skills for the prompt, if this user may read them."""
        if (visible := await self.visible_to(caller)) is self._public:
            return ""
        private = {name: skill for name, skill in visible.items() if skill.folder.per_user}
        return _listing("Skills available to this user", private)

    async def visible_to(self, caller: Caller) -> Mapping[str, Skill]:
        if len(self._public) == len(self.skills):
            return self._public
        # They are all in one volume, and Unity Catalog grants a volume whole.
        folder = next(skill.folder for skill in self.skills.values() if skill.folder.per_user)
        return self.skills if await folder.admits(caller) else self._public

    def chosen(self, message: str, name: str | None) -> tuple[str, str | None]:
        """Find the skill that `name` or a `/name` prefix forces.

        Returns the message and the skill.
        """
        if not name and (slash := _SLASH.match(message)) and self._knows(slash[1]):
            name, message = slash[1], message[slash.end() :] or f"Use the {slash[1]} skill."
        try:
            return message, name if name and self._find(name) else None
        except ToolError as error:
            raise RequestError(str(error)) from None

    async def forced_prompt(self, name: str, caller: Caller) -> str:
        note = f"The user chose the skill '{name}' for this turn. It is loaded below; follow it."
        return f"{note}\n\n{await self._render(name, caller)}"

    @tool(effect="read")
    async def load_skill(self, skill: str, ctx: ToolContext, offset: int = 0) -> str:
        """Load a skill's instructions and the list of its bundled files.

        Args:
            skill: A name from the list of available skills.
            offset: Where to go on from, if the text came in parts.
        """
        return _part(await self._render(skill, ctx.caller), offset)

    @tool(effect="read")
    async def read_skill_file(
        self, skill: str, path: str, ctx: ToolContext, offset: int = 0, encoding: str = "utf-8"
    ) -> str:
        """Read one of a skill's bundled files.

        Args:
            skill: The skill's name.
            path: The file's path, as load_skill lists it.
            offset: Where to go on from, if the text came in parts.
            encoding: For a file that is not UTF-8, such as windows-1252 or utf-16.
        """
        folder = self._find(skill).folder
        files = await folder.files(ctx.caller)
        path = path.removeprefix("./")
        if path not in files:  # which also keeps out `..`, absolute paths and links
            raise ToolError(f"Skill '{skill}' has no bundled file '{path}'. {available(files)}")
        data = await folder.read(path, ctx.caller)
        return _part(await in_thread(file_text, path, data, encoding), offset)

    def _knows(self, name: str) -> bool:
        return name in self.skills or name in self._qualified or name in self._ambiguous

    def _find(self, name: str) -> Skill:
        if name in self._ambiguous:
            choices = ", ".join(q for q, skill in self.skills.items() if skill.name == name)
            raise ToolError(f"Skill '{name}' is ambiguous; specify one of: {choices}.")
        if not self._knows(name):
            raise ToolError(f"Unknown skill '{name}'. {available(self._public)}")
        return self.skills.get(name) or self._qualified[name]

    async def _render(self, name: str, caller: Caller) -> str:
        skill = self._find(name)
        if skill.folder.per_user:
            data = await skill.folder.read(ENTRY, caller)
            try:
                document = await in_thread(frontmatter.parse, data, skill.source)
            except DefinitionError as error:
                raise ToolError(str(error)) from None
            skill = replace(skill, body=document.body)
        sections = [f"# Skill: {skill.name}", skill.body]
        if files := await skill.folder.files(caller):
            listing = "\n".join(f"- {path}" for path in files)
            sections += ["## Bundled files", f"Read them with `read_skill_file`.\n{listing}"]
        if skill.allowed_tools:
            sections.append(f"_Suggested tools for this skill: {', '.join(skill.allowed_tools)}._")
        return "\n\n".join(sections)


def _listing(title: str, skills: Mapping[str, Skill]) -> str:
    lines = "\n".join(f"- **{name}**: {skill.description}" for name, skill in skills.items())
    advice = "When a task matches a skill below, call `load_skill` with its name before you act."
    return f"## {title}\n\n{advice}\n\n{lines}" if skills else ""


def _part(text: str, offset: int) -> str:
    if not 0 <= offset <= len(text):
        raise ToolError(f"offset must be between 0 and {len(text)}.")
    end = offset + PART_CHARS
    if end >= len(text):
        return text[offset:]
    return f"{text[offset:end]}\n\n[{len(text) - end} characters remain. Go on with offset={end}.]"
