"""Install the other hosts, at pinned versions, into a folder that git ignores."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "benchmarks" / "hosts"
WORK = ROOT / "benchmarks" / ".work"
NODE_PROJECT = WORK / "node"
RIVALS_PYTHON = WORK / "venv" / "bin" / "python"


def install_reference() -> None:
    # Node looks for packages beside the program, so the program moves in with them.
    shutil.copytree(PROGRAMS / "reference", NODE_PROJECT, dirs_exist_ok=True)
    _install_once(
        PROGRAMS / "reference" / "package.json",
        NODE_PROJECT,
        ["npm", "install", "--prefix", NODE_PROJECT, "--ignore-scripts", "--no-audit", "--no-fund"],
    )


def install_python_rivals() -> None:
    pins, venv = PROGRAMS / "requirements.txt", RIVALS_PYTHON.parent.parent
    _install_once(
        pins,
        venv,
        [sys.executable, "-m", "venv", venv],
        [RIVALS_PYTHON, "-m", "pip", "install", "--quiet", "--requirement", pins],
    )


def _install_once(pins: Path, folder: Path, *commands: list[str | Path]) -> None:
    stamp = folder / "installed-pins"
    if stamp.exists() and stamp.read_text() == pins.read_text():
        return
    print(f"Installing {pins.relative_to(ROOT)} into {folder.relative_to(ROOT)}", file=sys.stderr)
    for command in commands:
        subprocess.run(command, check=True, stdout=sys.stderr)
    shutil.copy(pins, stamp)
