"""How a rule names people: `group:NAME`, a user id or an e-mail address, in any case."""

import re
from collections.abc import Sequence

from appkit.errors import ConfigError

GROUP = "group:"

# Each of these would match nobody, so a request could wait for a week in nobody's inbox.
_MISTAKES = {
    r"^(?!group:)(groups?|gruop|grp|users?|roles?|e?-?mail) *[:=]": (
        "Write a group as group:NAME, and a user with no prefix."
    ),
    r"^@|^(?!group:).*\*|^group:\s*\*$": "There are no wildcards. Name a group that has them all.",
    r"^(?!group:).*[,;]|^[^@\s]+@[^@\s]+\s.*@|[,;\s]group:": "Make each name an item of its own.",
    "^[\"'\u2018\u201c\u201e]": "Remove the quotation marks.",
}


def principals(option: str, names: object) -> tuple[str, ...]:
    """Check a list of names, and put them in the form in which they are compared."""
    if isinstance(names, str) or not isinstance(names, Sequence):
        raise ConfigError(f'{option} takes a list, such as ["group:finance", "ann@example.com"]')
    return tuple(_principal(option, name) for name in names)


def _principal(option: str, name: object) -> str:
    wrong = f"{option}: {name!r} is no user id, e-mail address or group:NAME."
    if not isinstance(name, str):
        raise ConfigError(f"{wrong} Write it as text, in quotes.")
    plain = name.strip().casefold()
    if not (bare := plain.removeprefix(GROUP).strip()):
        raise ConfigError(wrong)
    for mistake, advice in _MISTAKES.items():
        if re.search(mistake, plain):
            raise ConfigError(f"{wrong} {advice}")
    return GROUP + bare if plain.startswith(GROUP) else bare
