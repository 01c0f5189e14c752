"""Where and how the app runs: the environment, with the command line's flags on top."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from appkit.core.model import Adapter
from appkit.errors import ConfigError


def env(name: str) -> str | None:
    """The variable's value, or None if it is unset or blank."""
    return os.environ.get(name, "").strip() or None


def _from_env(name: str) -> Any:
    return field(default_factory=lambda: env(name), repr=False)


def _is_production() -> bool:
    name = (env("APPKIT_ENV") or "development").lower()
    if name not in ("development", "production"):  # "prod" must not start a development server
        raise ConfigError(f"APPKIT_ENV is '{name}'. Set it to production or development.")
    return name == "production" or bool(env("DATABRICKS_APP_NAME"))


@dataclass(frozen=True, kw_only=True)
class Settings:
    root: Path = field(default_factory=Path.cwd)
    project: Path | None = None  # the folder whose app this is, under `appkit serve`
    production: bool = field(default_factory=_is_production)
    app_name: str | None = _from_env("DATABRICKS_APP_NAME")  # set in Databricks Apps
    model: str | None = _from_env("APPKIT_MODEL")
    database_url: str | None = _from_env("APPKIT_DATABASE_URL")
    api_key: str | None = _from_env("APPKIT_API_KEY")
    host: str | None = None
    port: int | None = None
    trust_proxy: bool = False
    reload: bool = False
    recovers: bool = True  # whether it resumes stored runs, and hands its own over
    # For tests: given an agent's id, the model that replaces its own.
    stand_in_model: Callable[[str], Adapter] | None = None
