"""Imports the part of `databricks-sdk` that logs in, and puts off the rest.

The package's `__init__` imports every service that Databricks has. That is nine tenths of the
SDK's import time and 40 MB, and logging in needs none of it. So the package goes into
`sys.modules` unexecuted, and runs as soon as anyone asks it for a name such as `WorkspaceClient`.
"""

import sys
import threading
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
    executed = False

    def execute_for(name: str) -> object:
        nonlocal executed
        if not name.startswith("__") and not PathFinder.find_spec(name, package.__path__):
            with lock:
                if not executed:
                    executed = True
                    loader.exec_module(package)
        if name not in vars(package):  # for a submodule, this makes `import` load it
            raise AttributeError(f"module {PACKAGE!r} has no attribute {name!r}")
        return vars(package)[name]

    vars(package)["__getattr__"] = execute_for
    vars(sys.modules["databricks"])["sdk"] = sys.modules.setdefault(PACKAGE, package)
