"""For plugins that offer the same tools for several volumes or spaces, each under an alias."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from appkit.core.plugin import Plugin
from appkit.core.tools import Tool
from appkit.errors import ConfigError


class AliasedResource(Plugin):
    """One resource's tools. They are named `<alias>.<tool>`, and `about` ends each description."""

    about: str


def tools_of(resources: Iterable[AliasedResource]) -> list[Tool]:
    return [
        replace(tool, description=f"{tool.description} {resource.about}")
        for resource in resources
        for tool in resource.toolkit().values()
    ]


def check_aliases(option: str, given: object) -> None:
    if not isinstance(given, Mapping):
        raise ConfigError(f"{option} takes a dict, whose keys become part of the tools' names.")
    for alias, resource in given.items():
        if not re.fullmatch(r"[\w-]+", str(alias), re.ASCII):
            raise ConfigError(f"{option}: '{alias}' may only have letters, digits, _ and -.")
        if not (isinstance(resource, str) and resource.strip()):
            raise ConfigError(f"{option}: '{alias}' needs text as its value, not {resource!r}.")
