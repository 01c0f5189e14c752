"""How `appkit serve` says which project it serves, so that evals never test another by accident."""

import os
from hashlib import sha256
from pathlib import Path

ROUTE = "project"  # under /api/agents/


def mark_of(root: Path) -> dict[str, str]:
    """Name a resolved folder by a hash, since the app's users need not learn the path."""
    return {"folder": sha256(os.fsencode(root)).hexdigest()}
