"""Benchmarks are too slow for the suite, but a rename must not break one unseen."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_every_benchmark_can_be_imported():
    modules = [f"benchmarks.{path.stem}" for path in ROOT.glob("benchmarks/[a-z]*.py")]

    command = [sys.executable, "-c", f"import {', '.join(modules)}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (0, "")
