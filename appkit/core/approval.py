"""A tool's own rule for approval."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from appkit.core.arguments.signature import takes
from appkit.core.principals import principals
from appkit.errors import ConfigError

BY_OTHERS_MS = 7 * 24 * 3600 * 1000


@dataclass(frozen=True, kw_only=True)
class Approval:
    when: Callable[[dict[str, Any]], bool] | None = None  # by default, always
    by: Sequence[str] | None = None  # who decides; if given, never the requester
    editable: bool = False  # whether the approver may change the arguments
    timeout_ms: int | None = None  # by default the app's, or a week with `by`

    def __post_init__(self) -> None:
        if self.when is not None and not takes(self.when, ["args"]):
            raise ConfigError(
                "Approval.when must be a function of the call's arguments, which it gets as one "
                'dict: lambda args: args["euros"] > 100'
            )
        if inspect.iscoroutinefunction(self.when):
            raise ConfigError("Approval.when must be a plain function, not an `async def`")
        if self.by is not None:
            object.__setattr__(self, "by", principals("Approval.by", self.by))
            if not self.by:
                raise ConfigError("Approval.by names nobody. Leave it out to ask the requester.")
        if not isinstance(self.editable, bool):
            raise ConfigError("Approval.editable must be True or False")
        timeout = self.timeout_ms
        if timeout is not None and (type(timeout) is not int or not 1000 <= timeout < 1 << 40):
            raise ConfigError("Approval.timeout_ms must be a number of milliseconds, from 1000")


def check_approval(approval: object) -> None:
    if not isinstance(approval, Approval | None):
        raise ConfigError("approval must be Approval(...)")
