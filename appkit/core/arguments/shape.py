"""What a JSON schema allows at each place in a value.

A shape may allow more than its schema does, and never less: what is malformed or too intricate to
follow allows anything. It checks nothing, which is the validator's job.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]

# References and unions can multiply a small schema without end.
MAX_FORMS = 64
MAX_STEPS = 250
MAX_KNOWN = 1000  # shapes that are remembered for one schema

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ANY_TYPE = frozenset(_TYPES.values())
_KINDS: dict[str, type] = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "prefixItems", "required"), list),
    **dict.fromkeys(("$ref", "pattern"), str),
    "properties": dict,
}


def type_of(value: object) -> str | None:
    return _TYPES.get(type(value))


def look_up(ref: str, roots: Iterable[Schema]) -> Schema:
    """What a `$ref` such as `#/properties/a/anyOf/0` points to, in the first root that has it."""
    keys = [unquote(key).replace("~1", "/").replace("~0", "~") for key in ref.split("/")[1:]]
    for root in roots if ref == "#" or ref.startswith("#/") else ():
        with suppress(LookupError, TypeError, ValueError):
            node: Any = root
            for key in keys:
                node = node[int(key) if isinstance(node, list) else key]
            return dict(node) if isinstance(node, dict) else {}
    return {}


class Form(NamedTuple):
    """One alternative of a schema, with its references followed and its `allOf` merged."""

    keywords: Schema
    roots: tuple[Schema, ...]  # innermost first: a nested schema may bring its own definitions

    @property
    def types(self) -> frozenset[str]:
        named = self.keywords.get("type")
        if named is None and "enum" in self.keywords:
            named = list(map(type_of, self.keywords["enum"]))
        return ANY_TYPE & set(map(str, named if isinstance(named, list) else [named])) or ANY_TYPE

    @property
    def others(self) -> object:
        """What it says of fields that it does not list."""
        return "patternProperties" in self.keywords or self.keywords.get("additionalProperties")

    def field(self, name: str) -> object:
        return self.keywords.get("properties", {}).get(name, self.others)

    @property
    def in_order(self) -> Sequence[object]:
        """The items that have a schema each, as those of a tuple do."""
        items = self.keywords.get("items")
        return items if isinstance(items, list) else self.keywords.get("prefixItems", [])

    def item(self, index: int) -> object:
        return self.in_order[index] if index < len(self.in_order) else self.keywords.get("items")

    def merged(self, other: "Form") -> "Form":
        both = self.keywords | other.keywords
        mine, theirs = (form.keywords.get("properties", {}) for form in (self, other))
        twice = {name: {"allOf": [mine[name], theirs[name]]} for name in mine.keys() & theirs}
        both["properties"] = mine | theirs | twice
        both["required"] = self.keywords.get("required", []) + other.keywords.get("required", [])
        return Form(both, max(self.roots, other.roots, key=len))


_Node = tuple[object, tuple[Schema, ...]]  # a part of a schema, and its roots


class Shape:
    def __init__(self, forms: list[Form], known: dict[object, "Shape"]) -> None:
        self._forms = forms
        self._known = known  # shared by a schema's shapes, so that each is worked out once
        self._fields: dict[str, Shape] = {}
        self._items: dict[int, Shape] = {}

    @classmethod
    def of(cls, schema: Schema) -> "Shape":
        return cls([], {})._either([(schema, (schema,))])

    @cached_property
    def types(self) -> frozenset[str]:
        return frozenset().union(*(form.types for form in self._forms))

    @cached_property
    def strings(self) -> list[Schema]:
        """The alternatives that a string could fit."""
        return [form.keywords for form in self._forms if "string" in form.types]

    @cached_property
    def wants_number(self) -> bool:
        """Whether a string here can only stand for a number."""
        if self.strings:
            return all(form.get("format") == "decimal" for form in self.strings)
        return "number" in self.types

    @cached_property
    def _objects(self) -> list[Form]:
        return [form for form in self._forms if "object" in form.types]

    @cached_property
    def _arrays(self) -> list[Form]:
        return [form for form in self._forms if "array" in form.types]

    @cached_property
    def names(self) -> set[str] | None:
        """The fields that an object may have, or None if the schema welcomes others."""
        listed = [form.keywords.get("properties") for form in self._objects]
        if not (listed and all(listed)) or any(form.others for form in self._objects):
            return None
        return {name for fields in listed for name in fields or ()}

    def takes(self, text: str) -> bool:
        return any("enum" not in form or text in form["enum"] for form in self.strings)

    def is_optional(self, name: str) -> bool:
        """Whether `name` is a declared field that may be left out."""
        return any(
            name in form.keywords.get("properties", ())
            and name not in form.keywords.get("required", ())
            for form in self._objects
        )

    def field(self, name: str) -> "Shape":
        if (shape := self._fields.get(name)) is None:
            shape = self._either([(form.field(name), form.roots) for form in self._objects])
            if name in (self.names or ()):
                self._fields[name] = shape
        return shape

    def item(self, index: int) -> "Shape":
        index = min(index, self._places)  # all later items have one shape
        if (shape := self._items.get(index)) is None:
            nodes = [(form.item(index), form.roots) for form in self._arrays]
            shape = self._items[index] = self._either(nodes)
        return shape

    @cached_property
    def _places(self) -> int:
        return max((len(form.in_order) for form in self._arrays), default=0)

    def key(self) -> "Shape":
        return self._either([(f.keywords.get("propertyNames"), f.roots) for f in self._objects])

    def narrowed(self, value: Mapping[str, object]) -> "Shape":
        """Leave out the members of a union of records that `value` cannot be."""
        if len(self._objects) < 2:
            return self
        possible = [form for form in self._objects if self._could_be(form, value)]
        return Shape(possible, self._known) if possible else self

    def with_defaults(self, value: Any) -> Any:
        """Add the default of each field that is left out, unless it is null, to a copy."""
        if self._forms is _ANY:
            return value
        if isinstance(value, list):
            return [self.item(index).with_defaults(item) for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        shape = self.narrowed(value)
        filled = value | shape._defaults | value  # in this order, the given fields come first
        for name, item in value.items():
            if isinstance(item, dict | list):
                filled[name] = shape.field(name).with_defaults(item)
        return filled

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        fields = self._objects[0].keywords.get("properties", {}) if len(self._objects) == 1 else {}
        return {
            name: node["default"]
            for name, node in fields.items()
            if isinstance(node, dict) and node.get("default") is not None
        }

    def _could_be(self, form: Form, value: Mapping[str, object]) -> bool:
        for name, node in form.keywords.get("properties", {}).items():
            if name not in value and name in form.keywords.get("required", ()):
                return False
            if isinstance(tag := value.get(name), str):
                field = self._either([(node, form.roots)])
                if field.types == {"string"} and not field.takes(tag):
                    return False
        return True

    def _either(self, nodes: list[_Node]) -> "Shape":
        distinct = {id(node[0]): node for node in nodes}
        key = tuple(distinct)
        if (shape := self._known.get(key)) is None:
            steps = iter(range(MAX_STEPS))
            forms = [form for node in distinct.values() for form in _forms(*node, steps)]
            shape = Shape(forms if 0 < len(forms) <= MAX_FORMS else _ANY, self._known)
            if len(self._known) < MAX_KNOWN:
                self._known[key] = shape
        return shape


_ANY = [Form({}, ())]


def _forms(node: object, roots: tuple[Schema, ...], steps: Iterator[int]) -> list[Form]:
    if node is False:
        return []
    if not isinstance(node, dict) or next(steps, None) is None:
        return _ANY
    own: Schema = {
        k: value for k, value in node.items() if isinstance(value, _KINDS.get(k, object))
    }
    own |= {"enum": [own["const"]]} if "const" in own else {}
    roots = (node, *roots) if "$defs" in own else roots
    parts = [*own.get("allOf", ()), *([look_up(own["$ref"], roots)] if "$ref" in own else ())]
    forms = [Form(own, roots)]
    for union in filter(None, [*([part] for part in parts), own.get("anyOf"), own.get("oneOf")]):
        options = [form for option in union for form in _forms(option, roots, steps)]
        if len(forms) * len(options) > MAX_FORMS:
            return _ANY
        forms = [form.merged(option) for form in forms for option in options]
    return forms
