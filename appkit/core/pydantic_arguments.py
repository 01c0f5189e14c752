"""Parameters that are written with pydantic, which then checks them. We do not depend on it."""

import inspect
from typing import Any, get_args

import msgspec

from appkit.core.errors import ConfigError

_PACKAGES = ("pydantic", "pydantic_core", "annotated_types")


def uses_pydantic(parameter: inspect.Parameter) -> bool:
    return _is_pydantic(parameter.annotation) or _is_field(parameter.default)


def _is_pydantic(hint: object) -> bool:
    kind = hint if isinstance(hint, type) else type(hint)
    from_it = any(base.__module__.partition(".")[0] in _PACKAGES for base in kind.__mro__)
    is_its_dataclass = hasattr(kind, "__pydantic_validator__")
    return from_it or is_its_dataclass or any(map(_is_pydantic, get_args(hint)))


def _is_field(default: object) -> bool:
    return hasattr(default, "is_required") and _is_pydantic(default)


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
