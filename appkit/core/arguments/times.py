"""Drops the digits of a time that Python cannot hold.

msgspec would round them, which makes .NET's end of a day, 23:59:59.9999999, into the next day. Its
schemas do not say which strings are times, so this follows its types.
"""

import re
from typing import Any

from msgspec import inspect as types

# A quick test of JSON text, so that only the rare call with such a time is walked.
may_have_nanoseconds = re.compile(r'\.[0-9]{7,}+[-+zZsS"]').search

_NANOSECONDS = re.compile(r"(\.[0-9]{6})[0-9]++(?![dDhHmM])")  # but not a fraction of an hour


def to_microseconds(value: Any, kind: types.Type | None) -> Any:
    """Cut each time and duration in plain JSON. What does not fit `kind` is left as it is."""
    match kind, value:
        case types.DateTimeType() | types.TimeType() | types.TimeDeltaType(), str():
            return _NANOSECONDS.sub(r"\1", value)
        case types.Metadata(type=inner), _:
            return to_microseconds(value, inner)
        case types.UnionType(types=members), _:
            for member in members:
                value = to_microseconds(value, member)
        case types.CollectionType(item_type=item), list():
            return [to_microseconds(each, item) for each in value]
        case types.DictType(key_type=key, value_type=item), dict():
            return {to_microseconds(k, key): to_microseconds(v, item) for k, v in value.items()}
        case _, list():
            items = dict(enumerate(_field_types(kind, value).values()))
            return [to_microseconds(each, items.get(at)) for at, each in enumerate(value)]
        case _, dict():
            fields = _field_types(kind, value)
            return {name: to_microseconds(each, fields.get(name)) for name, each in value.items()}
    return value


def _field_types(kind: types.Type | None, value: Any) -> dict[Any, types.Type | None]:
    """The types in a tuple or a record, in order. Nothing, if `value` has another record's tag."""
    if isinstance(kind, types.TupleType):
        return dict(enumerate(kind.item_types))
    fields = {field.encode_name: field.type for field in getattr(kind, "fields", ())}
    if not (isinstance(kind, types.StructType) and kind.tag_field):
        return fields
    tag = (
        value.get(kind.tag_field, kind.tag) if isinstance(value, dict) else next(iter(value), None)
    )
    return {kind.tag_field: None, **fields} if tag == kind.tag else {}
