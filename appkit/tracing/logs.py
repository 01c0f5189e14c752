"""Log output: JSON lines in production, plain lines in development."""

import sys
from typing import Any

import structlog

from appkit.core.messages import now
from appkit.core.text import to_json


def configure_logs(production: bool, level: str = "info") -> None:
    """A program that has configured structlog itself keeps its setup."""
    if structlog.is_configured():
        return
    render: list[Any] = [
        structlog.processors.TimeStamper("%H:%M:%S", utc=False),
        # The default traceback prints local variables, and so tokens and messages.
        structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
        ),
    ]
    if production:
        render = [
            structlog.processors.format_exc_info,
            lambda logger, method, event: to_json({"timestamp": now(), **event}),
        ]
    structlog.configure(
        processors=[structlog.processors.add_log_level, *render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *names: structlog.WriteLogger(sys.stderr),
    )
