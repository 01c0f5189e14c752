"""Text from an app, made fit for a terminal or a report."""

import re

# What can move the cursor or reorder a line, and what UTF-8 or XML cannot hold.
_CONTROLS = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """`text` with each control character spelled out."""
    return _CONTROLS.sub(lambda found: spelled(found[0]), text.replace("\r\n", "\n"))


def spelled(character: str) -> str:
    return character.encode("unicode_escape").decode()
