"""Parameters that are written with pydantic, which then checks them. We do not depend on it."""

import inspect
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any, get_args, get_type_hints, is_typeddict

import msgspec

from appkit.core.errors import ConfigError

_PACKAGES = ("pydantic", "pydantic_core", "annotated_types")


def uses_pydantic(parameter: inspect.Parameter) -> bool:
    """Each library passes over the other's constraints in silence, so a mix of them is refused."""
    parts = list(_parts(parameter.annotation, set()))
    parts += [parameter.default] if hasattr(parameter.default, "is_required") else []  # a Field
    theirs = [part for part in parts if _is_pydantic(part)]
    if not any(map(_needs_msgspec, parts)):
        return bool(theirs)
    if not all(isinstance(part, type) for part in theirs):  # msgspec can hand it a whole model
        raise ConfigError(
            f"'{parameter.name}' has pydantic's constraints beside a TypedDict, a Struct or "
            "msgspec.Meta. Write them with msgspec.Meta, or make it a pydantic model."
        )
    return False


def _parts(hint: Any, seen: set[type]) -> Iterator[object]:
    """The types and annotations in `hint`, through the fields of all but pydantic's classes."""
    yield hint
    inner = get_args(hint)
    is_record = isinstance(hint, type) and (is_dataclass(hint) or _needs_msgspec(hint))
    if is_record and hint not in seen and not _is_pydantic(hint):
        seen.add(hint)
        inner = tuple(get_type_hints(hint, include_extras=True).values())
    for part in inner:
        yield from _parts(part, seen)


def _is_pydantic(part: object) -> bool:
    kind = part if isinstance(part, type) else type(part)
    from_it = any(base.__module__.partition(".")[0] in _PACKAGES for base in kind.__mro__)
    return from_it or hasattr(kind, "__pydantic_validator__")  # as its dataclasses have


def _needs_msgspec(part: object) -> bool:
    is_struct = isinstance(part, type) and issubclass(part, msgspec.Struct)
    return is_struct or isinstance(part, msgspec.Meta) or is_typeddict(part)


class PydanticParameter:
    """A model of one field, so that `Field(...)` means what it does in any model."""

    def __init__(self, parameter: inspect.Parameter) -> None:
        import pydantic

        default = ... if parameter.default is parameter.empty else parameter.default
        try:
            self._model: Any = pydantic.create_model(
                "Argument",
                __config__=pydantic.ConfigDict(populate_by_name=True),
                value=(parameter.annotation, default),
            )
            whole = self._model.model_json_schema()
        except pydantic.PydanticUserError as error:
            problem = error.message.partition(". ")[0]
            raise ConfigError(f"'{parameter.name}' has no JSON form: {problem}") from None
        [self.schema] = whole["properties"].values()
        self.schema |= {"$defs": whole["$defs"]} if "$defs" in whole else {}
        self.required = "required" in whole

    def parse(self, given: object) -> object:
        """From a JSON value, or from `UNSET` to the default. It raises `ValueError`."""
        fields = {} if given is msgspec.UNSET else {"value": given}
        return self._model.model_validate_json(msgspec.json.encode(fields)).value
