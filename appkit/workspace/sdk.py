"""Imports the part of `databricks-sdk` that logs in, and puts off the rest.

The package's `__init__` imports every service that Databricks has. That is nine tenths of the
SDK's import time and 40 MB, and logging in needs none of it. So the package goes into
`sys.modules` unexecuted, and runs as soon as anyone asks it for a name such as `WorkspaceClient`.
"""

import sys
import threading
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from databricks.sdk.config import Config

PACKAGE = "databricks.sdk"


def config_class() -> "type[Config]":
    """It blocks."""
    if PACKAGE not in sys.modules:
        _register_unexecuted()
    from databricks.sdk.config import Config

    return Config


def _register_unexecuted() -> None:
    spec = find_spec(PACKAGE)
    assert spec and spec.loader
    package, loader, lock = module_from_spec(spec), spec.loader, threading.RLock()
    started = False

    def execute_for(name: str) -> object:
        nonlocal started
        if name.startswith("__"):  # which tools ask of every module
            raise AttributeError(name)
        if PathFinder.find_spec(name, package.__path__):
            return import_module(f"{PACKAGE}.{name}")
        with lock:
            if not started:
                started = True
                try:
                    loader.exec_module(package)
                except BaseException:  # like any failed import, it can be tried again
                    started = False
                    raise
        if name not in vars(package):
            raise AttributeError(f"module {PACKAGE!r} has no attribute {name!r}")
        return vars(package)[name]

    vars(package)["__getattr__"] = execute_for
    vars(sys.modules["databricks"])["sdk"] = sys.modules.setdefault(PACKAGE, package)
