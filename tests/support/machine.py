"""What tests need of the machine: the checkout, and installed programs."""

import os
import shutil
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
CLIENTS = REPOSITORY / "tests/clients"


def need(program, path=None):
    """The program's path. Without it a user's test is skipped, and CI's fails."""
    found = shutil.which(program, path=path)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return found
