"""`appkit init` and `appkit upgrade`

Both put this installation into the project as a wheel, because a deployment can reach neither a
clone nor a private URL.
"""

import base64
import hashlib
import io
import re
import shlex
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

import click

from appkit.cli.common import root_option
from appkit.errors import ConfigError

TEMPLATE = Path(__file__).parent / "template"
APP_PREFIX = "agent-"  # by which Databricks tells agents from other apps
MAX_APP_NAME_CHARS = 30
UV_FILES = ("pyproject.toml", "app.yaml", "databricks.yml", "Dockerfile", ".dockerignore")
PACKAGE = Path(__file__).parent.parent
WHEEL_NAME = re.compile(rb"appkit_agents-[\w.+]+-py3-none-any\.whl")


@click.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
def init(directory: Path) -> None:
    """Write a working project in DIRECTORY. Files that are there already stay as they are."""
    wheel_name, wheel = _own_wheel()
    with _file_errors():
        for name, content in _project(directory, wheel_name).items():
            _create(directory / name, content)
        _create(directory / "vendor" / wheel_name, wheel)
        manifest = _manifest(directory)
        if wheel_name.encode() not in _read(manifest):
            click.echo(f"\n{_how_to_install(manifest, wheel_name)}")
    click.echo(f"\nNext: cd {shlex.quote(str(directory))} && appkit serve  # .env names the model")


@click.command()
@root_option
def upgrade(root: Path) -> None:
    """Make the project deploy the appkit that runs this command."""
    wheel_name, wheel = _own_wheel()
    with _file_errors():
        manifest = _manifest(root)
        before = _read(manifest)
        if not (old := WHEEL_NAME.search(before)):
            raise ConfigError(f"{manifest} names no wheel of appkit. Run `appkit init .` there.")
        _create(root / "vendor" / wheel_name, wheel)
        if old[0].decode() == wheel_name:
            click.echo("\nThe project has this appkit already. Install a newer one, and run that.")
            return
        manifest.write_bytes(WHEEL_NAME.sub(wheel_name.encode(), before))
        click.echo(f"updated  {manifest}")
        (root / "vendor" / old[0].decode()).unlink(missing_ok=True)
    click.echo("\nNext: read appkit's CHANGELOG.md, run `appkit doctor`, and deploy.")


def _project(directory: Path, wheel_name: str) -> dict[str, bytes]:
    app_name = _app_name(directory.resolve().name)
    files = {
        name.replace("dot-", ".", 1): content.replace(b"@WHEEL@", wheel_name.encode()).replace(
            b"@NAME@", app_name.encode()
        )
        for name, content in _files_in(TEMPLATE).items()
    }
    if not _deploys_with_pip(directory):
        return files
    files = {name: content for name, content in files.items() if name not in UV_FILES}
    return files | {"requirements.txt": f"./vendor/{wheel_name}[postgres,mlflow]\n".encode()}


def _app_name(folder: str) -> str:
    words = re.sub("[^a-z0-9]+", "-", folder.lower()).strip("-").removeprefix(APP_PREFIX)
    return f"{APP_PREFIX}{words or 'app'}"[:MAX_APP_NAME_CHARS].rstrip("-")


def _deploys_with_pip(directory: Path) -> bool:
    """Whether files that are there already start appkit, and do so without uv."""
    starters = _read(directory / "app.yaml") + _read(directory / "Dockerfile")
    in_pyproject = WHEEL_NAME.search(_read(directory / "pyproject.toml"))
    return b"appkit" in starters and not in_pyproject and not re.search(rb"\buv\b", starters)


def _manifest(directory: Path) -> Path:
    """The file that Databricks Apps installs from."""
    requirements = directory / "requirements.txt"
    return requirements if requirements.exists() else directory / "pyproject.toml"


def _how_to_install(manifest: Path, wheel_name: str) -> str:
    if WHEEL_NAME.search(_read(manifest)):
        return f"{manifest} names another appkit. To deploy this one, run `appkit upgrade`."
    wanted = f"./vendor/{wheel_name}[postgres,mlflow]"
    return f"Databricks Apps installs from {manifest}, which lacks appkit. Add {wanted} to it."


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _create(path: Path, content: bytes) -> None:
    if path.exists() or path.is_symlink():
        click.echo(f"kept     {path}")
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)
    click.echo(f"created  {path}")


@contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {error.filename or 'a file'}: {error.strerror}") from None


def _own_wheel() -> tuple[str, bytes]:
    """Build this installation's wheel, and return its file name and its content.

    Installers skip a version that they already have. So the version ends in a hash of the code, as
    in 0.2.0+g1a2b3c4d, and the same code always gives the same bytes.
    """
    installed = distribution("appkit-agents")
    code = {f"appkit/{name}": content for name, content in _files_in(PACKAGE).items()}
    release = installed.version.partition("+")[0]
    metadata = (installed.read_text("METADATA") or "").replace(installed.version, release, 1)
    about = {
        "METADATA": metadata.encode(),
        "WHEEL": (installed.read_text("WHEEL") or "").encode(),
        "entry_points.txt": (installed.read_text("entry_points.txt") or "").encode(),
    }
    version = f"{release}+g{hashlib.sha256(_record(code | about).encode()).hexdigest()[:8]}"
    about["METADATA"] = metadata.replace(f"Version: {release}", f"Version: {version}", 1).encode()

    stem = f"appkit_agents-{version}"
    files = code | {f"{stem}.dist-info/{name}": content for name, content in about.items()}
    record = f"{stem}.dist-info/RECORD"
    files[record] = f"{_record(files)}{record},,\n".encode()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)  # with no date and no compression
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def _files_in(folder: Path) -> dict[str, bytes]:
    paths = (p for p in sorted(folder.rglob("*")) if p.is_file() and "__pycache__" not in p.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _record(files: dict[str, bytes]) -> str:
    return "".join(f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items())


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
