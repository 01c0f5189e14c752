"""CommonMark, changed wherever it would take an operator or a digit out of what was written."""

import re
from typing import Any

from linkify_it import LinkifyIt
from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

MAX_FORMULA_CHARS = 4000
MAX_URL_CHARS = 2000
MAX_PATH_CHARS = 260
# How a term of a sum starts: with a number, or with a letter that stands alone.
TERM = r"[(\[]?-?(?:[$€£.]?\d|[^\W\d](?:$| ?[-+*/=^<>$|\\)]))"

_LINK = re.compile(r"(?i)https?://|mailto:|/(?![/\\])")
_BREAK = re.compile(r"(?i)<br ?/?>")
_COMPARISON = re.compile(rf"> ?(?!\d+[.)] \w)(?:=|{TERM})", re.MULTILINE)
_SCHEME = re.compile(r"(?i)https?$")

_RUN = re.compile(r"\*+|_+")
# Latin, Greek, Cyrillic, powers and fractions. In other scripts, emphasis often starts mid-word.
_OPERAND = (
    "0-9A-Za-z\u00b2\u00b3\u00b5\u00b9\u00bc-\u00be\u00c0-\u058f"
    "\u1e00-\u1fff\u2070-\u209f\u2150-\u215f"
)
_PRODUCT = re.compile(rf"(?<=[{_OPERAND})\]%])\*+(?:[{_OPERAND}(]|[-.$]\d)|(?<=\d )\*\d")
_WILDCARD = re.compile(r"(?<=[^\w\s*])\*[^\w\s*]|(?<=/)\*|\*+/")

# A Windows path, or a word with a backslash that escapes nothing, as in `src\app\*.py` or `\d\.`.
_UNESCAPED = re.compile(r"\b[A-Za-z]:\\(?!\\)|(?<!\\)(?:\\\\)*\\[^\W_]")

_FORMULA = re.compile(
    r"""\$\$ (?P<dollars>(?:\\.|[^\\`$])+) \$\$
      | \\\[ (?![\d,\s]*\\\]) (?P<brackets>(?:\\.|[^\\`])+?) \\\]
      | \\\( (?P<parentheses>(?:\\.|[^\\`])+?) \\\)
      | (?<![0-9A-Za-z$]) \$ (?P<dollar>(?:\\.|[^\\`$\n])+) \$ (?![0-9A-Za-z$])""",
    re.VERBOSE | re.DOTALL,
)
_TEX = re.compile(r"[\\^_]")
_PRICE = re.compile(r"\d.*(?:[\s/][^\W\d]{3}|\s(?:to|or|in)\b|[-\u2013/(*,]$)")
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_CLOSERS = {"$$": "$$", "\\[": "\\]"}

_urls = LinkifyIt()


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_LINK.match(url))

    def normalizeLinkText(self, link: str) -> str:
        return link


def build_parser() -> MarkdownIt:
    parser = _Parser("commonmark", {"html": False})
    parser.enable(["table", "strikethrough"])
    # One reference can be used without end, and would tie a text's blocks to each other.
    # A line of "=" under another is more often a sum than a heading.
    parser.disable(["reference", "lheading"])

    blocks, inlines = parser.block.ruler, parser.inline.ruler
    anywhere: Any = {"alt": ["paragraph", "blockquote", "list"]}  # these chains end a block
    blocks.before("table", "budget", _check_budget, anywhere)
    blocks.after("budget", "formula", _formula_lines, anywhere)
    blocks.at("table", _table, {"alt": ["paragraph"]})
    blocks.at("blockquote", _quote, anywhere)
    inlines.before("text", "budget", _check_budget)
    inlines.before("escape", "formula", _formula)
    inlines.before("escape", "path", _path)
    inlines.before("emphasis", "operator", _operator)
    inlines.before("autolink", "break", _break)
    inlines.after("text", "url", _bare_url)
    return parser


def _check_budget(state: Any, *_: object) -> bool:
    """A rule that matches nothing, and that the parser tries first at every step."""
    state.env["budget"].check()
    return False


def _formula_lines(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Makes one paragraph of a displayed formula, whose lines may look like a list or a table."""
    first = _line(state, start)
    closer = _CLOSERS.get(first[:2])
    if not closer or closer in first[2:] or state.is_code_block(start):
        return False
    if silent:
        return True
    line = start + 1
    while line < end and not state.isEmpty(line) and state.sCount[line] >= state.blkIndent:
        line += 1
        if closer in _line(state, line - 1):
            break
    state.line = line
    state.push("paragraph_open", "p", 1).map = [start, line]
    text = state.push("inline", "", 0)
    text.content, text.children = state.getLines(start, line, state.blkIndent, False).strip(), []
    state.push("paragraph_close", "p", -1)
    return True


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Cells that a row has too many go into its last one, and are not dropped."""
    known = len(state.tokens)
    if not rules_block.table(state, start, end, silent):
        return False
    rows: dict[int, list[Any]] = {}
    for token in state.tokens[known:]:
        if token.type == "inline" and token.map:
            rows.setdefault(token.map[0], []).append(token)
    for line, cells in rows.items():
        row = _line(state, line).strip().removeprefix("|")
        written = [cell.replace("\\|", "|") for cell in _CELL_BORDER.split(row)]
        if any(map(str.strip, written[len(cells) :])):
            cells[-1].content = "|".join(written[len(cells) - 1 :]).removesuffix("|").strip()
    return True


def _quote(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    is_comparison = _COMPARISON.match(state.src, state.bMarks[start] + state.tShift[start])
    return not is_comparison and rules_block.blockquote(state, start, end, silent)


def _formula(state: StateInline, silent: bool) -> bool:
    if state.src[state.pos] not in "$\\":
        return False
    found = _FORMULA.match(state.src, state.pos, min(state.posMax, state.pos + MAX_FORMULA_CHARS))
    if not found:
        opener = state.src[state.pos : state.pos + 2]
        return opener in ("\\(", "\\)") and _keep(state, opener, silent)
    tex = found[found.lastgroup or 0]
    if found["dollar"] and not _is_maths(tex):
        return False
    if not silent:
        token = state.push("formula", "math", 0)
        token.content, token.markup = tex, found[0]
        token.block = found.lastgroup in ("dollars", "brackets")
    state.pos = found.end()
    return True


def _is_maths(tex: str) -> bool:
    """Whether what stands between two dollar signs is a formula, and not prose between prices."""
    if tex != tex.strip():
        return tex[0] == tex[-1] == " " and bool(_TEX.search(tex))
    return bool(_TEX.search(tex)) or not _PRICE.match(tex)


def _path(state: StateInline, silent: bool) -> bool:
    """Keeps each backslash of a word whose writer was plainly not escaping anything."""
    src, at = state.src, state.pos
    if src[at] != "\\":
        return False
    before = re.split(r"\s", src[max(at - MAX_PATH_CHARS, 0) : at])[-1]
    after = src[at : min(at + MAX_PATH_CHARS, state.posMax)].split(maxsplit=1)[0]
    if not _UNESCAPED.search(before + after):
        return False
    return _keep(state, "\\" if after.startswith("\\**") else after[:2], silent)


def _operator(state: StateInline, silent: bool) -> bool:
    """Takes the marks of `2*3*4`, `count(*)` and `__init__` before they can become emphasis."""
    src, at = state.src, state.pos
    if not (run := _RUN.match(src, at, state.posMax)):
        return False
    is_text = run[0] == "__" or _PRODUCT.match(src, at) or _WILDCARD.match(src, at)
    return bool(is_text) and _keep(state, run[0], silent)


def _break(state: StateInline, silent: bool) -> bool:
    """`<br>` is the only way to break a line in a table's cell."""
    if not (found := _BREAK.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("hardbreak", "br", 0)
    state.pos = found.end()
    return True


def _bare_url(state: StateInline, silent: bool) -> bool:
    """Links only what has a scheme, and so not "report.py". The scheme has been read already."""
    if silent or state.linkLevel or not state.src.startswith("://", state.pos):
        return False
    if not (scheme := _SCHEME.search(state.pending[-5:])):
        return False
    # The bound keeps each match short, for the budget cannot interrupt one.
    rest = state.src[state.pos : min(state.posMax, state.pos + MAX_URL_CHARS)]
    found = _urls.match_at_start(scheme[0] + rest)
    if not found or len(url := found.raw.rstrip("*")) >= MAX_URL_CHARS:
        return False
    state.pending = state.pending.removesuffix(scheme[0])
    state.push("link_open", "a", 1).attrs = {"href": state.md.normalizeLink(url)}
    state.push("text", "", 0).content = url
    state.push("link_close", "a", -1)
    state.pos += len(url) - len(scheme[0])
    return True


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]


def _keep(state: StateInline, text: str, silent: bool) -> bool:
    if not silent:
        state.pending += text
    state.pos += len(text)
    return True
