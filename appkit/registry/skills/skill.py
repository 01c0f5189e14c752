"""One skill, from its `SKILL.md`."""

import re
from pathlib import PurePath
from typing import Literal, Protocol

from msgspec import Struct

from appkit.core.caller import Caller
from appkit.core.text import well_formed
from appkit.errors import DefinitionError
from appkit.registry import frontmatter

SkillScope = Literal["agent", "bundle", "volume"]

ENTRY = "SKILL.md"
MAX_FILES = 2000
_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]*")
_KEYS = {"name", "description", "license", "metadata", "compatibility", "allowed-tools"}


class Folder(Protocol):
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


def parse_skill(data: bytes, source: PurePath, scope: SkillScope, folder: Folder) -> Skill:
    document = frontmatter.parse(data, source)
    fields = document.fields
    for key in ("name", "description"):
        if isinstance(fields.get(key), dict | list | None) or not str(fields[key]).strip():
            problem = f"a skill needs `{key}`, as text, between --- lines at the top"
            raise DefinitionError(document.fault(problem, key))
    # A name such as "PDF Forms" is a title, and could not follow a slash.
    name = next(filter(_NAME.fullmatch, (str(fields["name"]).strip(), source.parent.name)), None)
    if name is None:
        problem = "the name, or else the folder's, may only have letters, digits, _ . and -"
        raise DefinitionError(document.fault(problem, "name"))
    return Skill(
        name,
        well_formed(" ".join(str(fields["description"]).split())),
        "" if folder.per_user else document.body,
        [tool for tool in document.listed("allowed-tools") or () if isinstance(tool, str)],
        scope,
        source,
        folder,
        [key for key in fields if key not in _KEYS],
    )
