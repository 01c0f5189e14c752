"""Whether a running app still is what its project's files say. All of it blocks."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from appkit.registry.discovery import AGENTS, OLD_AGENTS

Stamps = dict[Path, int]  # when each file was last saved

_STARTED_NS = time.time_ns()


def stamps_of_agents(root: Path) -> Stamps:
    """Stamp the files that a reload reads. Evals are no part of the app."""
    return _stamps(
        path
        for folder in (root / AGENTS, root / OLD_AGENTS)
        for path in folder.rglob("*")
        if path.suffix in (".md", ".py") and path.relative_to(folder).parts[1:2] != ("evals",)
    )


def is_stale(root: Path, loaded: Stamps) -> bool:
    """Whether a file has changed since the app read it. `loaded` are its agents' stamps."""
    others = _stamps(_read_once(root))
    return stamps_of_agents(root) != loaded or max(others.values(), default=0) > _STARTED_NS


def _read_once(root: Path) -> Iterator[Path]:
    yield root / ".env"
    for module in [*sys.modules.values()]:
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if path.is_relative_to(root) and not path.is_relative_to(root / AGENTS):
            yield path


def _stamps(paths: Iterator[Path]) -> Stamps:
    stamps = {}
    for path in paths:
        with suppress(OSError):  # it is gone
            stamps[path] = path.stat().st_mtime_ns
    return stamps
