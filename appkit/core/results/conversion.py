"""From a tool's return value to text for the model, and to files for the user."""

import io
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from appkit.concurrency.shares import FairLock
from appkit.core.files import File, Recipe, signed_type, with_suffix
from appkit.core.results.sources import Document, Documents
from appkit.core.results.tables import (
    MAX_DEPTH,
    Mask,
    Rows,
    TablePath,
    cut_from_text,
    cut_tables,
    is_frame,
    is_query_result,
    rows_of,
)
from appkit.core.text import (
    MAX_RESULT_CHARS,
    TOO_DEEP_TO_SHOW,
    is_quick,
    result_text,
    to_json,
    well_formed,
)
from appkit.core.values import TooDeep

MAX_FILES_PER_CALL = 20
DOTS_PER_INCH = 160
MAX_SIDE_PIXELS = 6000

Bytes = bytes | bytearray | memoryview | io.BytesIO

matplotlib_lock = FairLock()  # all figures share its fonts and its caches


class Result(NamedTuple):
    """What a call has made. A tool that passes images on to the model returns one itself."""

    text: str
    files: Sequence[File] = ()
    # If not None, the tables in the text are offered as downloads. For each one that was cut, this
    # has all its rows, or a recipe for fetching them.
    wholes: Mapping[TablePath, Rows | Recipe] | None = None
    documents: tuple[list[Document], bool] | None = None  # and whether there were more

    @property
    def is_only_text(self) -> bool:
        return not (self.files or self.documents) and self.wholes is None


class Sampled(dict[str, Any]):
    """A query's result, with a recipe for fetching the whole of each table that was cut.

    A tool of the user's may take it and remove rows or columns. The recipes are then dropped, so
    that a download cannot bring back what was removed.
    """

    def __init__(self, fields: Mapping[str, Any], recipes: Mapping[TablePath, Recipe]) -> None:
        super().__init__(fields)
        self._recipes, self._text = recipes, recipes and to_json(fields)

    @property
    def recipes(self) -> Mapping[TablePath, Recipe]:
        return self._recipes if self._text and to_json(dict(self)) == self._text else {}


def quick_result_of(value: object, mask: Mask) -> Result | None:
    """As `result_of`, if `value` is small enough to convert on the event loop. Otherwise None."""
    if not is_quick(value) or _has_table(value):
        return None
    text = result_text(value, mask)
    return Result(text) if len(text) <= MAX_RESULT_CHARS or isinstance(value, str) else None


def result_of(value: Any, stem: str, mask: Mask) -> Result:
    """Convert a tool's return value. The names of its files begin with `stem`. It blocks."""
    if isinstance(value, Result):
        return value._replace(text=result_text(value.text, mask))
    if isinstance(value, Documents):
        try:
            return Result("", documents=value.fitted(mask))
        except TooDeep:  # the tool has done its work, and must not seem to have failed
            return Result(TOO_DEEP_TO_SHOW)
    files: list[File] = []
    value = _without_files(value, stem, files)
    if len(text := result_text(value, mask)) > MAX_RESULT_CHARS:
        with suppress(Exception):  # a row that cannot be read must not fail a call that has run
            if cut := cut_tables(value, mask):
                sample, wholes = cut
                return Result(to_json(sample), files, wholes)
            if start := cut_from_text(text):
                return Result(to_json(start), files, {})
    elif isinstance(value, Sampled):
        return Result(text, files, value.recipes)
    elif text != TOO_DEEP_TO_SHOW and _has_table(value):
        return Result(text, files, {})
    return Result(text, files)


def for_model(name: str, data: bytes) -> File:
    """Make a file of an image or a PDF, marked so that the model is shown it."""
    file = File.of(name, data)
    return File(replace(file.ref, for_model=True), data)


def file_of(name: str, data: object, media_type: str | None = None) -> File:
    """Make a file of what a tool attaches. It blocks, unless `data` is bytes or text.

    A picture becomes a PNG and a table a CSV, whatever `name` says, so they get that suffix.
    """
    if not isinstance(name, str):
        raise TypeError("The file's name comes first, as text: attach(name, data).")
    if isinstance(data, str):
        return File.of(name, well_formed(data).encode(), media_type)
    if isinstance(data, Bytes):
        return File.of(name, _bytes_of(data), media_type)
    if _is_picture(data):
        return File.of(with_suffix(name, "png"), png_of(data))
    table, columns = data, None
    if isinstance(data, dict) and is_query_result(data):
        table, columns = data["data"], data["columns"]
    if rows := rows_of(table, columns):
        return File.of(with_suffix(name, "csv"), b"".join(rows.csv()))
    kinds = "bytes, text, an image, a matplotlib figure or a table"
    raise TypeError(f"A file is made of {kinds}, and not of {type(data).__name__}.")


def name_by_type(stem: str, data: bytes, position: int = 0) -> str:
    suffix = (signed_type(data) or "/bin").partition("/")[2]
    return f"{stem}-{position + 1}.{suffix}" if position else f"{stem}.{suffix}"


def _without_files(value: Any, stem: str, files: list[File]) -> Any:
    """Move pictures and PDFs to `files`, and leave their names in their place.

    It looks at the value itself, and at the items of a short list or dict.
    """

    def moved(data: object) -> str:
        try:
            content = _bytes_of(data) if isinstance(data, Bytes) else png_of(data)
        except Exception as error:  # the tool has done its work, and must not seem to have failed
            return f"[The tool ran, but its picture could not be drawn ({type(error).__name__}).]"
        files.append(File.of(name_by_type(stem, content, len(files)), content))
        return f"[The file {files[-1].name}]"

    def shown(item: object) -> object:
        is_file = _is_picture(item) or (isinstance(item, bytes) and signed_type(item))
        return moved(item) if is_file else item

    if isinstance(value, Bytes) or _is_picture(value):
        return moved(value)
    if type(value) not in (list, tuple, dict) or len(value) > MAX_FILES_PER_CALL:
        return value
    return {k: shown(v) for k, v in value.items()} if type(value) is dict else [*map(shown, value)]


def _bytes_of(data: Bytes) -> bytes:
    return data.getvalue() if isinstance(data, io.BytesIO) else bytes(data)


def _has_table(value: object, depth: int = 0) -> bool:
    """Whether to offer downloads. A short list of records is not worth a file."""
    if is_query_result(value) or is_frame(value):
        return True
    items = value.values() if type(value) is dict and depth < MAX_DEPTH else ()
    return any(_has_table(item, depth + 1) for item in items)


def _is_picture(value: object) -> bool:
    """Whether it is an image of Pillow or a figure of matplotlib. Neither is imported for this."""
    pillow = sys.modules.get("PIL.Image")
    return bool(pillow and isinstance(value, pillow.Image)) or _figure_of(value) is not None


def png_of(picture: Any) -> bytes:
    """Encode an image or a figure as a PNG. It blocks."""
    file = io.BytesIO()
    if (figure := _figure_of(picture)) is None:
        fits = picture.mode in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
        (picture if fits else picture.convert("RGBA")).save(file, "PNG")
        return file.getvalue()
    with matplotlib_lock.held():
        dpi = min(DOTS_PER_INCH, MAX_SIDE_PIXELS / max(figure.get_size_inches()))
        try:
            # Without a layout, long labels would run off the edge.
            edges = None if figure.get_layout_engine() else "tight"
            figure.savefig(file, format="png", dpi=dpi, bbox_inches=edges)
        finally:
            # pyplot keeps each figure until it is closed.
            if pyplot := sys.modules.get("matplotlib.pyplot"):
                pyplot.close(figure)
    return file.getvalue()


def _figure_of(value: Any) -> Any:
    """Find a value's figure. pandas and seaborn return the axes or the grid that they drew on."""
    if not (figures := sys.modules.get("matplotlib.figure")):
        return None
    if not any(k.__module__.startswith(("matplotlib.", "seaborn.")) for k in type(value).__mro__):
        return None
    figure = getattr(value, "figure", None)
    return figure if isinstance(figure, getattr(figures, "Figure", ())) else None
