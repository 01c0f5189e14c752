"""TeX as MathML. What the converter gives is untrusted: it passes on links and styles."""

import html
import re
import unicodedata
from collections import Counter
from typing import Any
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element

MAX_DEPTH = 40

_TAGS = {
    *("math", "menclose", "mfrac", "mi", "mn", "mo", "mover", "mpadded", "mroot", "mrow"),
    *("mspace", "msqrt", "mstyle", "msub", "msubsup", "msup", "mtable", "mtd", "mtext", "mtr"),
    *("munder", "munderover"),
}
_ARITY = {"msubsup": 3, "munderover": 3} | dict.fromkeys(
    ("mfrac", "mover", "mroot", "msub", "msup", "munder"), 2
)
_ATTRIBUTES = {
    *("accent", "columnalign", "display", "displaystyle", "fence", "form", "largeop"),
    *("linebreak", "linethickness", "mathvariant", "maxsize", "minsize", "movablelimits"),
    *("notation", "stretchy", "width"),
}
# No length is negative or large, so nothing can be laid over something else.
_VALUE = re.compile(r"[a-z-]+|\d(\.\d+)?(em|ex|pt|px)?")

_MACRO = re.compile(r"\\(def|(re)?new(command|environment)|DeclareMathOperator)")
_ALIGNED = re.compile(r"(\\(?:begin|end))\{(?:aligned|align|gathered|gather\*?|equation\*?)\}")
_SPACING = re.compile(r"(?<=\\\\)\[[\d.]+(?:pt|em|ex|mm)\]")
_PERCENT = re.compile(r"(?<!\\)%")
_ESCAPE = re.compile(r"\\([$%&#_{}])")
_STARRED = re.compile(r"\\(?:begin|end)\{[^}]*\}|\\operatorname\*")
_MUST_SHOW = re.compile(r"[-+*/=<>%\d]")
_LOOKALIKES = str.maketrans("\u2212\u2217", "-*")


def mathml(tex: str, is_block: bool) -> list[Any] | None:
    """Convert a formula. Returns None if it fails, or would lose a digit or an operator."""
    if _MACRO.search(tex):  # which can expand without bound
        return None
    # "%" would start a comment. The converter lacks "aligned", and numbers the rows of "align".
    tex = _ALIGNED.sub(r"\1{align*}", _SPACING.sub("", _PERCENT.sub(r"\\%", tex)))
    shown: list[str] = []
    try:
        root = convert_to_element(tex, display="block" if is_block else "inline")
        element = _checked(root, shown, 0)
    except Exception:  # the converter's errors have no common base
        return None
    lost = _counted(_STARRED.sub("", tex)) - _counted("".join(shown))
    return None if lost else element


def _checked(node: ElementTree.Element, shown: list[str], depth: int) -> list[Any]:
    if node.tag not in _TAGS or depth > MAX_DEPTH or len(node) != _ARITY.get(node.tag, len(node)):
        raise ValueError(node.tag)
    attributes = {k: v for k, v in node.items() if k in _ATTRIBUTES and _VALUE.fullmatch(v)}
    if text := _ESCAPE.sub(r"\1", html.unescape(node.text or "")):
        shown.append(text)
        return [node.tag, attributes, text]
    return [node.tag, attributes, *(_checked(child, shown, depth + 1) for child in node)]


def _counted(text: str) -> Counter[str]:
    return Counter(_MUST_SHOW.findall(unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)))
