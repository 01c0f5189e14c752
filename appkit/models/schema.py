"""A JSON schema in the subset that every provider takes.

References are inlined, and what the subset cannot say moves into the description. Nothing is
lost by it: arguments are checked against the full schema before a tool runs.
"""

from typing import Any

from appkit.core.text import to_json

Schema = dict[str, Any]

MAX_INLINED = 500  # references can multiply a small schema without end
_KEPT = ("type", "description", "enum", "minimum", "maximum")
_DESCRIBED = (
    *("format", "pattern", "minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
    *("exclusiveMinimum", "exclusiveMaximum", "multipleOf", "default"),
)
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}


def simplify(schema: Schema) -> Schema:
    simple = _Simplifier(schema).visit(schema, ())
    simple.pop("description", None)
    return {"properties": {}, **simple, "type": "object"}


class _Simplifier:
    def __init__(self, root: Schema) -> None:
        self._roots = [root]  # a nested schema may bring definitions of its own
        self._inlined = 0

    def visit(self, node: object, path: tuple[str, ...]) -> Schema:
        if not isinstance(node, dict):
            return {}
        if "$defs" in node:
            self._roots.append(node)
        if isinstance(ref := node.get("$ref"), str):
            self._inlined += 1
            target = {"type": "object"}
            if ref not in path and self._inlined <= MAX_INLINED:
                target = self._look_up(ref)
            return self.visit(target | _without(node, "$ref", "$defs"), (*path, ref))
        if "allOf" in node:
            parts = [self.visit(p, path) for p in (*node["allOf"], _without(node, "allOf"))]
            return _merged(parts)
        for union in ("anyOf", "oneOf"):
            if union in node:
                options = [self.visit(option, path) for option in node[union]]
                return _merged([_either(options), self.visit(_without(node, union), path)])
        if isinstance(node.get("type"), list):
            options = [{"type": name} for name in node["type"]]
            return _merged([_either(options), self.visit(_without(node, "type"), path)])
        return self._plain(node, path)

    def _plain(self, node: Schema, path: tuple[str, ...]) -> Schema:
        simple = {key: node[key] for key in _KEPT if key in node}
        notes = {key: node[key] for key in _DESCRIBED if node.get(key) is not None}
        if "const" in node:
            simple["enum"] = [node["const"]]
        if "enum" in simple and "type" not in simple:
            kinds = {_JSON_TYPES.get(type(value)) for value in simple["enum"] if value is not None}
            if len(kinds) == 1 and (kind := kinds.pop()):
                simple["type"] = [kind, "null"] if None in simple["enum"] else kind
        if isinstance(node.get("properties"), dict):
            simple["properties"] = {k: self.visit(v, path) for k, v in node["properties"].items()}
        if node.get("required"):
            simple["required"] = node["required"]
        if values := self.visit(node.get("additionalProperties"), path):
            notes["values"] = values
        if "prefixItems" in node:
            notes["items in order"] = [self.visit(item, path) for item in node["prefixItems"]]
        if "items" in node or simple.get("type") == "array":
            simple["items"] = self.visit(node.get("items"), path)
        described = "; ".join(f"{key}: {to_json(value)}" for key, value in notes.items())
        return _merged([simple, {"description": f"({described})"}]) if notes else simple

    def _look_up(self, ref: str) -> Schema:
        for root in reversed(self._roots):
            node: Any = root
            for key in ref.split("/")[1:]:
                node = node.get(key) if isinstance(node, dict) else None
            if ref.startswith("#") and isinstance(node, dict):
                return _without(node, "$defs")
        return {}


def _without(node: Schema, *keys: str) -> Schema:
    return {key: value for key, value in node.items() if key not in keys}


def _either(options: list[Schema]) -> Schema:
    real = [option for option in options if option.get("type") != "null"]
    if len(real) != 1:
        return {"description": f"(one of: {to_json(options)})"}
    only = dict(real[0])
    if len(options) > 1 and isinstance(only.get("type"), str):
        only["type"] = [only["type"], "null"]
    return only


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
