"""What callers and models are told about an exception."""

import secrets
import traceback
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

from appkit.core.caller import Caller
from appkit.core.text import well_formed
from appkit.errors import AppKitError, HookFailed, StoreError
from appkit.logs import log

T = TypeVar("T")


def report(
    error: BaseException,
    what: str,
    production: bool,
    caller: Caller | None = None,
    is_screened: bool = False,
    **context: object,
) -> str:
    """Log an exception that nobody expected. In production, callers do not get its text.

    Nor does the log if the text `is_screened`: a hook may be about to remove something from it.
    """
    reference = secrets.token_hex(4)
    trace = _place(error) if is_screened else "".join(traceback.format_exception(error)).rstrip()
    trace = caller.without_token(trace) if caller else trace
    log.error(what, reference=reference, exception=well_formed(trace), **context)
    name = type(error).__name__
    if production:
        return f"{name} (log reference {reference})"
    return name if (text := text_of(error)) == name else f"{name}: {text}"


def report_hook(error: BaseException) -> HookFailed:
    """Log a hook's exception without its text, which may quote what the hook was to remove."""
    reference, name = secrets.token_hex(4), type(error).__name__
    log.error("a hook raised", reference=reference, exception=_place(error))
    text = str(error) if isinstance(error, AppKitError) else f"{name} (log reference {reference})"
    return HookFailed(f"A hook failed: {text}")


def _place(error: BaseException) -> str:
    """Say where an exception was raised, and its type."""
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__


def text_of(error: BaseException) -> str:
    """Return an exception's text, never empty and always valid in JSON."""
    with suppress(Exception):
        if text := str(error):
            return well_formed(text)
    return type(error).__name__


async def store_call(operation: Awaitable[T]) -> T:
    """Await a call to the store. Its errors are logged, and callers get a `StoreError`."""
    try:
        return await operation
    except Exception as error:
        raise from_store(error) from None


def from_store(error: Exception) -> AppKitError:
    if isinstance(error, AppKitError):
        return error
    log.error("the thread store failed", exc_info=error)
    return StoreError()
