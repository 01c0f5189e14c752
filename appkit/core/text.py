"""Any Python value as text that strict JSON can carry."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import msgspec

MAX_RESULT_CHARS = 50_000
# So many items are over that limit already, and no more are read of a generator or a data frame.
MAX_RESULT_ITEMS = MAX_RESULT_CHARS // 2
ENDLESS = "[The tool ran, but its result contains itself or is nested too deep to be shown.]"


def well_formed(text: str) -> str:
    """`text` with each lone surrogate, which UTF-8 cannot hold, replaced by U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def to_json(value: object) -> str:
    try:
        return _encoder.encode(value).decode()
    except (TypeError, UnicodeEncodeError, RecursionError):
        return _encoder.encode(_repaired(value)).decode()


def from_model_json(data: bytes) -> Any:
    """Decode JSON that may hold lone surrogates or broken UTF-8, both of which become U+FFFD."""
    return _repaired(json.loads(data.decode(errors="replace")))


def result_text(value: object) -> str:
    """What the model is shown of a tool's return value."""
    if value is None:
        return ""
    try:
        text = well_formed(str.__str__(value)) if isinstance(value, str) else to_json(value)
    except RecursionError:
        return ENDLESS
    if len(text) <= MAX_RESULT_CHARS:
        return text
    notice = f"[Result truncated: {len(text)} chars exceeds {MAX_RESULT_CHARS} limit]"
    return f"{text[:MAX_RESULT_CHARS]}\n\n{notice}"


def _builtin(value: Any) -> object:
    """A stand-in for a value that msgspec does not know."""
    if hasattr(value, "model_dump"):  # pydantic
        return value.model_dump()
    if hasattr(value, "columns") and hasattr(value, "iloc"):  # pandas; a named index is data
        rows = value.iloc[:MAX_RESULT_ITEMS]
        return (rows.reset_index() if any(rows.index.names) else rows).to_dict("records")
    for method in ("as_dict", "to_dicts", "to_dict", "tolist"):  # SDK, polars, pandas, numpy
        if hasattr(value, method):
            return getattr(value, method)()
    for base in (int, float):
        if isinstance(value, base):
            return base(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(islice(value, MAX_RESULT_ITEMS))
    if str(value) == object.__repr__(value):  # which says nothing
        return {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    return well_formed(str(value))


def _repaired(value: Any) -> Any:
    """The slow way, for lone surrogates and for keys that JSON does not have."""
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, Mapping):
        return {well_formed(str(key)): _repaired(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_repaired(item) for item in value]
    if isinstance(value, msgspec.Struct):
        return _repaired(msgspec.structs.asdict(value))
    if dataclasses.is_dataclass(value):
        return {f.name: _repaired(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return msgspec.to_builtins(value, enc_hook=lambda unknown: _repaired(_builtin(unknown)))


_encoder = msgspec.json.Encoder(enc_hook=_builtin)
