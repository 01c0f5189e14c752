"""What a Python value is in JSON's terms, one level at a time.

Nothing here copies a container: its items are handed over as an iterator, so the reader decides
how much of a large or endless value is ever looked at. No library of data frames is imported.
"""

import dataclasses
import inspect
import math
import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple, get_origin

import msgspec

# A tool's result cannot hold more values than this, however short each is. A cell has a label too.
MAX_ITEMS = 25_000
MAX_CELLS = 10_000
PART_ITEMS = 100
PART_CELLS = 5000
MAX_NESTING = 64  # of a document that code walks by recursion


class TooDeep(ValueError):
    """Raised in place of a `RecursionError`, which would not tell anyone what to change."""

    def __str__(self) -> str:
        return "it is nested too deep, or contains itself"


class Fields(NamedTuple):
    """A JSON object. A name may be any value, and may repeat."""

    pairs: Iterable[tuple[Any, Any]]


class Names:
    """Keeps names apart: a second `id` becomes `id_2`, unless that is taken or reserved."""

    def __init__(self, reserved: Container[str] = ()) -> None:
        self._reserved = reserved
        self._uses: dict[str, int] = {}

    def claim(self, name: str) -> str:
        free = name
        while free in self._uses or (free != name and free in self._reserved):
            self._uses[name] += 1
            free = f"{name}_{self._uses[name]}"
        self._uses[free] = 1
        return free


def simpler(value: Any) -> Any:
    """Take one step towards JSON. Repeated, it gives a scalar, `Fields` or an iterator of items."""
    kind = type(value)
    if kind is list:
        return iter(value)
    if isinstance(value, Mapping):
        return Fields(value.items())
    if isinstance(value, Enum):
        return value.value
    if kind is msgspec.Raw:
        return msgspec.json.decode(value)
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError(f"The result holds a call to {value.__qualname__}() that has no `await`.")
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        return _from_numpy(value, numpy)
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, str):
        return str.__str__(value)
    for base in (int, float):
        if isinstance(value, base):
            return base(value)
    if (rows := _rows(value)) is not None:
        return rows
    if (fields := _fields(value)) is not None:
        return Fields(fields)
    if _is_long_model(value):
        names = [*kind.model_fields, *kind.model_computed_fields]
        return Fields(pair for name in names for pair in _dump_field(value, name))
    if hasattr(kind, "as_py"):  # a scalar of Arrow
        return _widened(value).as_py()
    for method in ("model_dump", "as_dict", "to_dict"):  # pydantic, the SDK, others
        if hasattr(kind, method):
            return getattr(value, method)()
    if getattr(value, "ndim", None) == 0 and hasattr(kind, "item"):  # a tensor of one number
        return value.item()
    if isinstance(value, Iterable):
        return iter(value)
    if str(value) == object.__repr__(value):  # the default, which shows only an address
        names = [*getattr(value, "__dict__", ()), *getattr(kind, "__slots__", ())]
        return {name: getattr(value, name, None) for name in names if not name.startswith("_")}
    return msgspec.to_builtins(value, enc_hook=str)  # dates, decimals and the like


def check_nesting(document: object) -> None:
    """Raise `TooDeep` if lists and dicts are nested over `MAX_NESTING` deep."""
    level = [document]
    for _ in range(MAX_NESTING + 1):
        # By identity, because YAML's aliases can repeat one part a billion times.
        parts = {id(part): part for part in level if isinstance(part, list | tuple | dict)}.values()
        if not parts:
            return
        level = [item for p in parts for item in (p.values() if isinstance(p, dict) else p)]
    raise TooDeep


def finite(number: float) -> float | str | None:
    """Replace NaN, which marks a missing value, with None, and an infinity with text."""
    if math.isfinite(number):
        return number
    return None if math.isnan(number) else str(number)


def _fields(value: Any) -> Iterable[tuple[str, Any]] | None:
    kind = type(value)
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        tag = [(config.tag_field, config.tag)] if config.tag_field else []
        fields = zip(kind.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
        return [*tag, *(field for field in fields if field[1] is not msgspec.UNSET)]
    if dataclasses.is_dataclass(kind):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [(a.name, getattr(value, a.name)) for a in kind.__attrs_attrs__ if a.name[0] != "_"]
    if isinstance(value, Sequence):  # a named tuple, or a row of SQLAlchemy, Spark or a driver
        names = getattr(value, "_fields", None) or getattr(value, "__fields__", None)
        if names := names or (value.keys() if hasattr(value, "keys") else None):
            return zip(names, value, strict=True)
    return None


def _is_long_model(value: Any) -> bool:
    """Whether it is a pydantic model with a long list, which may be dumped in parts.

    One with serializers of its own may not, because they must see the whole list.
    """
    kind, pydantic = type(value), sys.modules.get("pydantic.main")
    if not pydantic or getattr(kind, "model_dump", None) is not pydantic.BaseModel.model_dump:
        return False
    hooks = kind.__pydantic_decorators__
    if hooks.model_serializers or hooks.field_serializers:
        return False
    has_fixed_fields = not (kind.__pydantic_root_model__ or value.model_extra)
    parts = vars(value).values()
    return has_fixed_fields and any(_is_long_list(part) or _is_long_model(part) for part in parts)


def _is_long_list(value: object) -> bool:
    return type(value) is list and len(value) > PART_ITEMS


class DumpedList:
    """A long list of a pydantic model. It is dumped in parts, each time that it is read.

    No other thread runs during a dump, and a whole one would take far more memory than the model.
    """

    def __init__(self, items: list[Any], dump: Callable[[object], dict[str, Any]]) -> None:
        self._items, self._dump = items, dump

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        for at in range(0, len(self._items), PART_ITEMS):
            for dumped in self._dump(self._items[at : at + PART_ITEMS]).values():
                yield from dumped


def _dump_field(model: Any, name: str) -> Iterable[tuple[str, Any]]:
    """The field under its alias, or nothing if it is excluded."""

    def dump(part: object) -> dict[str, Any]:
        return dict(model.model_copy(update={name: part}).model_dump(include={name}))

    field: Any = type(model).model_fields.get(name)
    value: Any = vars(model).get(name)
    if field and not field.metadata and not getattr(field, "exclude_if", None):
        if get_origin(field.annotation) is list and _is_long_list(value):
            return [(key, DumpedList(value, dump)) for key in dump([])]
        if type(value) is field.annotation and _is_long_model(value):
            return [(key, value) for key in dump(None)]
    return list(model.model_dump(include={name}).items())


def _from_numpy(value: Any, numpy: Any) -> Any:
    if isinstance(value, numpy.ndarray):
        if value.ndim == 0:
            return None if value is numpy.ma.masked else value[()]
        return iter(value.A if isinstance(value, numpy.matrix) else value)
    if value.dtype.names:
        return Fields(zip(value.dtype.names, value, strict=True))
    if value.dtype.kind in "mM":  # `item` would give nanoseconds as a bare integer
        return None if numpy.isnat(value) else str(value)
    if value.dtype.kind == "f":  # `item` would give a float32's 0.1 as 0.10000000149011612
        return float(str(value))
    return value.item()


class Frame(NamedTuple):
    """A data frame of pandas, polars or Arrow. Each column is an array of its library's."""

    names: list[str]
    columns: list[Any]

    @classmethod
    def of(cls, table: Any) -> "Frame | None":
        kind = type(table)
        if hasattr(kind, "iloc"):
            return _from_pandas(table)
        if hasattr(kind, "get_columns"):  # polars
            return cls(table.columns, table.get_columns())
        if hasattr(kind, "column_names") and hasattr(kind, "columns"):  # Arrow
            return cls(table.column_names, table.columns)
        return None

    def rows(self) -> Iterator[tuple[Any, ...]]:
        step = PART_CELLS // max(len(self.columns), 1) + 1
        for start in range(0, len(self.columns[0]) if self.columns else 0, step):
            parts = (tuple(_cells(column[start : start + step])) for column in self.columns)
            yield from zip(*parts, strict=True)


def _rows(table: Any) -> Iterator[object] | Fields | None:
    kind = type(table)
    if hasattr(kind, "iloc") and table.ndim == 1:
        series = table.iloc[:MAX_CELLS]
        if series.index.nlevels == 1 and series.index.is_unique:
            return Fields(zip(_cells(series.index.array), _cells(series.array), strict=True))
    if frame := Frame.of(table):
        return (Fields(zip(frame.names, row, strict=True)) for row in frame.rows())
    if hasattr(kind, "rechunk"):  # a series of polars
        return _cells(table.head(MAX_ITEMS))
    return None


def _from_pandas(table: Any) -> Frame:
    if table.ndim == 1:
        table = table.to_frame("value" if table.name is None else table.name)
    names = [_heading(label) for label in table.columns]
    columns = [_array_of(column) for _, column in table.items()]
    index = table.index
    # Row labels are data, unless they only count the rows.
    if index.names != [None] or not index.equals(sys.modules["pandas"].RangeIndex(len(index))):
        levels = ["index" if level is None else str(level) for level in index.names]
        # A column keeps its name, if the index has the same.
        names = [*(f"{level}_label" if level in names else level for level in levels), *names]
        labels = map(index.get_level_values, range(index.nlevels))
        columns = [*map(_array_of, labels), *columns]
    return Frame(names, columns)


def _array_of(column: Any) -> Any:
    """Prefer numpy's own array: it is quicker to read, and costs the garbage collector nothing."""
    is_plain = re.fullmatch(r"u?int\d+|float64|bool", str(column.dtype))
    return column.to_numpy() if is_plain else column.array


def _heading(label: object) -> str:
    """Name a column. One under several headings, such as ("price", "mean"), is `price.mean`."""
    parts = label if isinstance(label, tuple) else (label,)
    return ".".join(filter(None, map(str, parts)))


def _cells(part: Any) -> Iterator[Any]:
    """Yield an array's items as Python values. Converting it whole is far quicker than by item."""
    dtype = getattr(part, "dtype", "")
    kind = str(getattr(getattr(dtype, "categories", None), "dtype", dtype))
    if kind == "Float32" and hasattr(part, "rechunk"):  # or 0.1 would be 0.10000000149011612
        part = part.cast(str).cast(float)
    elif hasattr(dtype, "pyarrow_dtype") and "float" in kind:
        part = _widened(sys.modules["pyarrow"].array(part)).to_pylist()
    elif hasattr(part, "to_pylist"):
        part = _widened(part).to_pylist()
    elif hasattr(part, "tolist"):
        # numpy's own short floats print as they were written. `astype` undoes categories.
        part = part.astype(kind) if kind.lower() in ("float32", "float16") else part.tolist()
    yield from part


def _widened(value: Any) -> Any:
    """Take each float32 in an array or a scalar of Arrow through text, so that 0.1 stays 0.1."""
    arrow = sys.modules.get("pyarrow")
    if not arrow or "float" not in str(getattr(value, "type", "")):  # a float64 is a "double"
        return value

    def retyped(kind: Any, new: Any) -> Any:
        if arrow.types.is_struct(kind):
            return arrow.struct([(field.name, retyped(field.type, new)) for field in kind])
        if arrow.types.is_map(kind):
            return arrow.map_(retyped(kind.key_type, new), retyped(kind.item_type, new))
        if arrow.types.is_dictionary(kind):
            return retyped(kind.value_type, new)
        if hasattr(kind, "value_field"):
            return arrow.large_list(retyped(kind.value_type, new))
        return new if kind == arrow.float32() else kind

    with suppress(arrow.ArrowException):  # not every type can be cast
        text = value.cast(retyped(value.type, arrow.string()))
        return text.cast(retyped(value.type, arrow.float64()))
    return value
