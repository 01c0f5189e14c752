"""`appkit init`"""

import base64
import hashlib
import io
import re
import shlex
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import click

from appkit.core.errors import ConfigError

PACKAGE = Path(__file__).parent.parent
TEMPLATE = PACKAGE / "cli" / "template"
MAX_APP_NAME_CHARS = 30


@click.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
def init(directory: Path) -> None:
    """Write a working project in DIRECTORY. Files that are there already stay as they are."""
    for name, content in _project(directory.resolve().name).items():
        path = directory / name
        try:
            if path.exists() or path.is_symlink():
                click.echo(f"kept     {path}")
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(content)
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}") from None
        click.echo(f"created  {path}")
    click.echo(f"\nNext: cd {shlex.quote(str(directory))} && appkit serve  # .env names the model")


def _project(folder: str) -> dict[str, bytes]:
    app_name = re.sub("[^a-z0-9]+", "-", folder.lower())[:MAX_APP_NAME_CHARS].strip("-")
    wheel_name, wheel = _own_wheel()
    files = {
        name.replace("dot-", ".", 1): content.replace(b"@WHEEL@", wheel_name.encode()).replace(
            b"@NAME@", (app_name or "agents").encode()
        )
        for name, content in _files(TEMPLATE).items()
    }
    return {**files, f"vendor/{wheel_name}": wheel}


def _own_wheel() -> tuple[str, bytes]:
    """This installation as a wheel: a deployment can reach neither a clone nor a private URL."""
    installed = distribution("appkit-agents")
    stem = f"appkit_agents-{installed.version}"
    files = {f"appkit/{name}": content for name, content in _files(PACKAGE).items()}
    for name in ("METADATA", "WHEEL", "entry_points.txt"):
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    record = f"{stem}.dist-info/RECORD"
    lines = [f"{name},sha256={_digest(content)},{len(content)}" for name, content in files.items()]
    files[record] = "\n".join([*lines, f"{record},,\n"]).encode()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def _files(folder: Path) -> dict[str, bytes]:
    paths = (p for p in sorted(folder.rglob("*")) if p.is_file() and "__pycache__" not in p.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
