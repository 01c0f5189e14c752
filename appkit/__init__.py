"""Host AI agents on Databricks Apps.

The public names are in `public.py`. They load when the first is used, so that `appkit --help` need
not wait for them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from appkit.public import *  # noqa: F403
else:

    def __getattr__(name):
        if name == "__all__" or not name.startswith("_"):
            public = import_module("appkit.public")
            if hasattr(public, name):
                return getattr(public, name)
        raise AttributeError(f"module 'appkit' has no attribute '{name}'")

    def __dir__():
        return sorted({*globals(), *__getattr__("__all__")})
