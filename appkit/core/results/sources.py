"""The sources of an answer: the documents that a tool finds, and those that the answer cites.

The model gets each document with a number. A number in the answer that matches none is no source.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from appkit.core.messages import Message, Source, as_title
from appkit.core.text import MAX_RESULT_CHARS, fitting, plain, shorten, shown_part, to_json
from appkit.core.values import Fields, simpler

MAX_DOCUMENTS = 100
MAX_URL_CHARS = 2000
MIN_VALUE_CHARS = 200
NOTE_CHARS = 300
HOW_TO_CITE = "Cite each document that you use by its number, as in [{}], right after the claim."
NO_LIST = 'Documents takes a list, as in Documents([{"text": ...}]).'
MAX_RANGE = 20  # a longer one, such as [1-100], is an interval and no citation

# What search indexes and retrieval libraries call them.
_ALIASES = {
    "text": ("text", "page_content", "content", "chunk_text", "chunk", "body"),
    "title": ("title", "doc_title", "name", "file_name", "filename"),
    "url": ("url", "doc_uri", "uri", "link", "source_url", "source", "path"),
}
_NUMBERED = re.compile(r'\{\s*"number"\s*:\s*([0-9]{1,9})\b')

# No document's number begins with 0, so `[0, 1]`, `[1,000]` and `[2026-01-05]` cite nothing.
_NUMBER_OR_RANGE = r"[1-9][0-9]{0,5}(?: ?[-\u2013] ?[1-9][0-9]{0,5})?"
_NUMBERS = rf"{_NUMBER_OR_RANGE}(?: ?[,;] ?{_NUMBER_OR_RANGE}){{0,30}}"
# Code comes first, so that `rows[1]` is passed over. GPT-OSS cites in lenticular brackets.
_CODE_OR_CITATION = re.compile(
    r"^[ \t]*(?P<fence>`{3,}+|~{3,}+)[^`\n]*$(?s:.*?)(?:^[ \t]*(?P=fence)|\Z)"
    r"|``[^\n]{1,500}?``|`[^`\n]{1,500}`"
    rf"|\[\^?(?P<plain>{_NUMBERS})\]"
    rf"|【(?P<lenticular>{_NUMBERS})(?:†[^】\n]{{0,80}})?】",
    re.MULTILINE,
)

Document = dict[str, Any]


class Documents:
    """What a search has found. The model gets them numbered, and is told to cite them.

    Each is a text, or a record with `text` and perhaps `title`, `url` and other fields.
    """

    def __init__(self, documents: Iterable[object]) -> None:
        if isinstance(documents, str | bytes | Mapping) or not isinstance(documents, Iterable):
            raise TypeError(NO_LIST)
        self.documents = documents

    def fitted(self, mask: Callable[[str], str]) -> tuple[list[Document], bool]:
        """Return as many documents as fit in a result, and whether there were more.

        Long values are shortened before any document is left out.
        """
        found = [_document(d, mask) for d in islice(_items(self.documents), MAX_DOCUMENTS + 1)]
        chars, room = MAX_RESULT_CHARS, MAX_RESULT_CHARS - NOTE_CHARS
        while True:
            short = [_shortened(document, chars) for document in found[:MAX_DOCUMENTS]]
            kept = fitting(short, room - len('"number":123456,') * len(short))
            if len(kept) == len(short) or chars <= MIN_VALUE_CHARS:
                return kept, len(kept) < len(found)
            chars = chars * 4 // 5


def numbered(documents: list[Document], has_more: bool, first: int) -> str:
    """Write the result for the model: the documents, numbered from `first`, and how to cite."""
    listed = [{"number": number, **fields} for number, fields in enumerate(documents, first)]
    note = HOW_TO_CITE.format(first) if documents else "No document was found."
    more = f" Only the first {len(documents)} are shown." if has_more else ""
    return to_json({"documents": listed, "note": note + more})


def documents_in(text: str, numbers: Iterable[int]) -> list[Document]:
    """Read the documents with these numbers back from a result, which hooks may have changed."""
    found: dict[int, Document] = {}
    position, wanted, decoder = 0, set(numbers), json.JSONDecoder()
    broken = 0  # each may have been read to the end of the text, so they are limited
    while broken <= MAX_DOCUMENTS and (start := _NUMBERED.search(text, position)):
        number = int(start[1])
        try:
            document, position = decoder.raw_decode(text, start.start())
            document = plain(document)
        except (ValueError, RecursionError):  # the model still sees its number, and may cite it
            document, position = {}, start.end()
            broken += 1
        if number in wanted:
            found.setdefault(number, {**document, "number": number})
    return [*found.values()]


def source_of(document: Document) -> Source:
    """Make a document's source. An address that is no web page can still serve as its title."""
    title, address = str(document.get("title") or ""), str(document.get("url") or "").strip()
    url = address.replace(" ", "%20") if _is_web_page(address) else ""
    if not (title or url) and "@" not in address:
        title = address
    return Source(document["number"], as_title(title), url)


def for_trace(document: Document) -> dict[str, Any]:
    """Put a document in the form that MLflow's judges read."""
    about = {"doc_uri" if k == "url" else k: v for k, v in document.items() if k != "text"}
    number = about.pop("number")
    return {"id": str(number), "page_content": document.get("text", ""), "metadata": about}


def _is_web_page(address: str) -> bool:
    if len(address) > MAX_URL_CHARS or not address.isprintable() or "\\" in address:
        return False
    try:
        parts = urlsplit(address)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname) and "@" not in parts.netloc


def _items(documents: Iterable[object]) -> Iterable[object]:
    if hasattr(type(documents), "iloc") and getattr(documents, "ndim", 0) == 1:
        return documents  # a column of pandas, which `simpler` would read as one record
    items: Iterable[object] = simpler(documents)
    if isinstance(items, Fields | Mapping):  # one record that can be iterated, as pydantic's can
        raise TypeError(NO_LIST)
    return items


def _document(given: object, mask: Callable[[str], str]) -> Document:
    record = _fields(given)
    if isinstance(about := record.get("metadata"), Mapping):  # as LangChain and MLflow have it
        record = {**about, **{k: v for k, v in record.items() if k != "metadata"}}
    # Fields are converted one by one, so that a long text cannot crowd out those after it.
    fields = {str(k): shown_part(v, mask) for k, v in record.items() if v is not None}
    texts = {name: value for name, value in fields.items() if isinstance(value, str)}
    names = {
        role: next((name for alias in aliases for name in texts if name.lower() == alias), None)
        for role, aliases in _ALIASES.items()
    }
    others = [name for name in texts if name not in names.values()]
    names["text"] = names["text"] or max(others, key=lambda name: len(texts[name]), default=None)
    document = {
        role: fields.pop(name) for role in ("title", "url", "text") if (name := names[role])
    }
    taken = {"number", "title", "url", "text"}
    return document | {f"{k}_2" if k in taken else k: v for k, v in fields.items()}


def _fields(given: object) -> Mapping[Any, Any]:
    record = given if isinstance(given, Mapping) else plain(given)
    if isinstance(record, list):  # it could be a text and its score, a title and a text, or a page
        raise TypeError(
            f"Each of Documents is a text or a record with named fields, not a "
            f'{type(given).__name__}. Write {{"text": text, "score": score}}, or flatten the list.'
        )
    return record if isinstance(record, Mapping) else {"text": record}


def _shortened(document: Document, chars: int) -> Document:
    """Cut each value to `chars`. The URL may be longer, because a part of one is of no use."""
    return {
        name: shorten(value, MAX_URL_CHARS if name == "url" else chars)
        for name, value in document.items()
    }


class Citation(NamedTuple):
    """One cited source. `text[start:end]` is its marker, which `[1, 2]` shares between two."""

    source: Source
    start: int
    end: int


def sources_in(messages: Iterable[Message]) -> list[Source]:
    return [source for message in messages for source in message.sources]


def citations(text: str, sources: Iterable[Source]) -> list[Citation]:
    """Find each `[1]`, `[1, 2]` or `[1-3]` outside code, in the order of the text."""
    if not (known := {source.number: source for source in sources}):
        return []
    return [
        Citation(known[number], *marker.span())
        for marker in _CODE_OR_CITATION.finditer(text)
        for number in _numbers(marker["plain"] or marker["lenticular"] or "")
        if number in known
    ]


def cited(text: str, sources: Iterable[Source]) -> tuple[Source, ...]:
    """Each source once, in the order in which the text first cites it."""
    known = {source.number: source for source in sources}
    markers = {m["plain"] or m["lenticular"] or "": None for m in _CODE_OR_CITATION.finditer(text)}
    numbers = {number: None for marker in markers for number in _numbers(marker)}
    return tuple(known[number] for number in numbers if number in known)


def _numbers(listed: str) -> Iterator[int]:
    for first, last in re.findall(r"(\d+)(?: ?[-\u2013] ?(\d+))?", listed):
        numbers = range(int(first), int(last or first) + 1)
        if len(numbers) <= MAX_RANGE:
            yield from numbers
