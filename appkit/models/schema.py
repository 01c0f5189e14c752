"""A JSON schema in the subset that every provider takes.

References are inlined, and what the subset cannot say moves into the description. Nothing is
lost by it: arguments are checked against the full schema before a tool runs.

MCP servers send schemas of every draft and of none, and one that a provider refuses would fail
each call of its agent. So a keyword with a value of the wrong kind is dropped.
"""

from typing import Any, NamedTuple

from appkit.core.arguments.shape import Schema, look_up
from appkit.core.text import to_json

# References can multiply a small schema without end, and each nested note doubles its escapes.
MAX_INLINED = 500
MAX_DEPTH = 64
MAX_NOTE_CHARS = 20_000

_TYPES = ("string", "boolean", "integer", "number", "array", "object", "null")
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_KEPT = {"description": str, "enum": list, "minimum": int | float, "maximum": int | float}
_KINDS: dict[str, Any] = {
    **_KEPT,
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems", "required"), list),
    "properties": dict,
    "$ref": str,
}
_DESCRIBED = (
    *("format", "pattern", "minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
    *("exclusiveMinimum", "exclusiveMaximum", "multipleOf", "default"),
)


class _Place(NamedTuple):
    roots: tuple[Schema, ...]  # innermost first: a nested schema may bring its own definitions
    refs: tuple[str, ...] = ()  # those that are being inlined
    depth: int = 0


def simplify(schema: Schema) -> Schema:
    simple = _Simplifier().visit(schema, _Place((schema,)))
    simple.pop("description", None)
    return {"properties": {}, **simple, "type": "object"}


def narrowed(simple: Schema) -> Schema:
    """Narrow a simplified schema for Gemini's strictest routes.

    Each value has one type, an enum holds only words, and no list of properties is empty.
    """
    narrow, notes = dict(simple), {}
    kind = simple.get("type", "object" if "properties" in simple else "string")
    narrow["type"] = kind[0] if isinstance(kind, list) else kind
    values = simple.get("enum")
    if values is not None and not (values and all(v and isinstance(v, str) for v in values)):
        notes["one of"] = narrow.pop("enum")
    if "items" in simple:
        narrow["items"] = narrowed(simple["items"])
    fields, required = narrow.pop("properties", {}), narrow.pop("required", ())
    if fields:
        narrow["properties"] = {name: narrowed(field) for name, field in fields.items()}
        narrow["required"] = [name for name in required if name in fields]
    return _merged([narrow, _note(notes)])


class _Simplifier:
    def __init__(self) -> None:
        self._inlined = 0

    def visit(self, given: object, place: _Place) -> Schema:
        if not isinstance(given, dict) or place.depth > MAX_DEPTH:
            return {}
        node = _well_typed(given)
        roots = (given, *place.roots) if node.pop("$defs", None) else place.roots
        place = _Place(roots, place.refs, place.depth + 1)
        if ref := node.pop("$ref", None):
            self._inlined += 1
            endless = ref in place.refs or self._inlined > MAX_INLINED
            target = {"type": "object"} if endless else look_up(ref, roots)
            return self.visit(target | node, place._replace(refs=(*place.refs, ref)))
        parts = [self.visit(part, place) for part in node.get("allOf", ())]
        for union in filter(None, (node.get("anyOf"), node.get("oneOf"))):
            parts.append(_either([self.visit(option, place) for option in union]))
        return _consistent(_merged([*parts, _type_of(node), self._plain(node, place)]))

    def _plain(self, node: Schema, place: _Place) -> Schema:
        simple = {key: node[key] for key in _KEPT if key in node}
        notes = {key: node[key] for key in _DESCRIBED if node.get(key) is not None}
        if "const" in node:
            simple["enum"] = [node["const"]]
        if "properties" in node:
            simple["properties"] = {k: self.visit(v, place) for k, v in node["properties"].items()}
        if required := [name for name in node.get("required", ()) if isinstance(name, str)]:
            simple["required"] = required
        if values := self.visit(node.get("additionalProperties"), place):
            notes["values"] = values
        items = node.get("items")
        if in_order := items if isinstance(items, list) else node.get("prefixItems"):
            notes["items in order"] = [self.visit(item, place) for item in in_order]
        if isinstance(items, dict):
            simple["items"] = self.visit(items, place)
        return _merged([simple, _note(notes)])


def _well_typed(node: Schema) -> Schema:
    return {key: value for key, value in node.items() if isinstance(value, _KINDS.get(key, object))}


def _type_of(node: Schema) -> Schema:
    named = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    options = [{"type": name} for name in named if name in _TYPES]
    return _either(options) if len(options) > 1 else _merged(options)


def _either(options: list[Schema]) -> Schema:
    real = [option for option in options if option.get("type") != "null"]
    if len(real) == 1:
        only = dict(real[0])
        if len(options) > 1 and isinstance(only.get("type"), str):
            only["type"] = [only["type"], "null"]
        return only
    simple = _note({"one of": options})
    if real and all("properties" in option for option in real):
        # Every option's fields are offered: the top of a schema has no description to say them.
        fields = [option["properties"] for option in real]
        names = dict.fromkeys(name for each in fields for name in each)
        simple["properties"] = {n: _any_of([f[n] for f in fields if n in f]) for n in names}
        simple["type"] = "object" if len(real) == len(options) else ["object", "null"]
    return simple


def _any_of(forms: list[Schema]) -> Schema:
    return forms[0] if all(form == forms[0] for form in forms) else _note({"one of": forms})


def _consistent(simple: Schema) -> Schema:
    """Add the `type` that providers want beside an enum, and the `items` of an array."""
    if "enum" in simple and "type" not in simple:
        kinds = {_JSON_TYPES.get(type(value)) for value in simple["enum"] if value is not None}
        if len(kinds) == 1 and (kind := kinds.pop()):
            simple["type"] = [kind, "null"] if None in simple["enum"] else kind
    if simple.get("type") in ("array", ["array", "null"]):
        simple.setdefault("items", {})
    return simple


def _note(notes: dict[str, Any]) -> Schema:
    text = "; ".join(f"{key}: {to_json(value)}" for key, value in notes.items())
    return {"description": f"({text[:MAX_NOTE_CHARS]})"} if text else {}


def _merged(parts: list[Schema]) -> Schema:
    merged: Schema = {}
    for part in parts:
        for key, value in part.items():
            if key == "properties":
                merged[key] = merged.get(key, {}) | value
            elif key == "required":
                merged[key] = list(dict.fromkeys([*merged.get(key, ()), *value]))
            elif key == "description" and key in merged:
                merged[key] = " ".join(sorted([merged[key], value], key=lambda d: d[:1] == "("))
            else:
                merged[key] = value
    return merged
