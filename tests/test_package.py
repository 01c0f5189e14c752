"""The package as users get it, in clean environments outside the checkout."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import tomllib
from contextlib import asynccontextmanager

import pytest
from ruamel.yaml import YAML

from appkit.client import Client
from tests.standin.models import CLAUDE, calls, says
from tests.support import REPOSITORY, need

pytestmark = [pytest.mark.package, pytest.mark.timeout(900)]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def clean_environment(folder):
    """Variables under which `python`, `pip` and `appkit` are those of a new, empty environment."""
    run(sys.executable, "-m", "venv", folder)
    return {**os.environ, "PATH": f"{folder}/bin{os.pathsep}{os.environ['PATH']}"}


@asynccontextmanager
async def started(command, cwd, env):
    process = await asyncio.create_subprocess_exec(
        *command, cwd=cwd, env=env, stdout=subprocess.PIPE
    )
    try:
        await process.stdout.readuntil(b"Serving on ")
        yield (await process.stdout.readline()).decode().strip()
    finally:
        if process.returncode is None:
            process.send_signal(signal.SIGTERM)
        assert await process.wait() == 0


async def assert_it_serves(url, models, http, headers=None):
    models.will(calls(("get_time", {"timezone": "UTC"})), says("Late."))
    chat = await Client(url, headers).ask("What time is it?")
    assert (chat.tool_calls[0].is_error, chat.text) == (False, "Late.")
    page = await (await http.get(url)).text()
    for asset in re.findall(r'(?:src|href)="([^"]+\.(?:js|css))"', page) or ["no assets"]:
        assert (await http.get(f"{url}/{asset.lstrip('./')}")).status == 200


def lowest_versions():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = (wanted for name, wanted in project["optional-dependencies"].items() if name != "dev")
    wanted = [*project["dependencies"], *(item for extra in extras for item in extra)]
    assert all(">=" in requirement for requirement in wanted)
    return "\n".join(requirement.replace(">=", "==") for requirement in wanted)


@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_init_check_and_serve(workspace, models, http, tmp_path, source):
    env = clean_environment(tmp_path / "venv")
    if source == "wheel":  # with each dependency at its lower bound
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, REPOSITORY)
        (tmp_path / "lowest.txt").write_text(lowest_versions())
        wheel = f"{next(tmp_path.glob('*.whl'))}[judges,local,mlflow,postgres]"
        run("pip", "install", "-c", "lowest.txt", wheel, env=env)
    else:
        need("git")
        run("pip", "install", f"git+{REPOSITORY.as_uri()}", env=env)

    run("appkit", "init", "project", env=env)

    assert "get_time" in run("appkit", "check", cwd="project", env=env)
    assert list(tmp_path.glob("venv/lib/*/site-packages/appkit/py.typed"))
    async with started(
        ["appkit", "serve", "--port", "0", "--model", CLAUDE], "project", env
    ) as url:
        await assert_it_serves(url, models, http)


async def test_what_the_deployment_files_say_to_run(
    workspace, models, http, tmp_path, database_url, unused_tcp_port
):
    run(sys.executable, "-m", "appkit", "init", "project")
    dockerfile = (tmp_path / "project/Dockerfile").read_text()
    env = clean_environment(tmp_path / "venv")
    env |= {"DATABRICKS_SERVING_ENDPOINT_NAME": CLAUDE, "DATABRICKS_APP_PORT": str(unused_tcp_port)}
    run(*re.search("RUN (pip .*)", dockerfile)[1].split(), cwd="project", env=env)
    on_loopback = ["--host", "127.0.0.1"]

    image = dict(re.findall("ENV (.*)=(.*)", dockerfile.replace("/data/", f"{tmp_path}/data/")))
    probe, start = map(json.loads, re.findall(r"CMD (\[.*\])", dockerfile))
    async with started(
        [*start, *on_loopback], "project", env | image | {"APPKIT_API_KEY": "k"}
    ) as url:
        await assert_it_serves(url, models, http, {"Authorization": "Bearer k"})
        run(*(part.replace(":8000", f":{unused_tcp_port}") for part in probe), env=env)
    assert (tmp_path / "data/threads.db").exists()

    app = YAML(typ="safe").load(tmp_path / "project/app.yaml")
    platform = {"DATABRICKS_APP_NAME": "project", "APPKIT_DATABASE_URL": database_url}
    async with started([*app["command"], *on_loopback], "project", env | platform) as url:
        assert (await http.get(url + app["health_check"]["path"])).status == 200
        await assert_it_serves(url, models, http, {"X-Forwarded-User": "ada"})


def test_the_bundle_has_only_fields_that_the_sdk_knows():
    from databricks.sdk.service.apps import App

    app = YAML(typ="safe").load(REPOSITORY / "databricks.yml")["resources"]["apps"]["app"]
    wanted = {entry["valueFrom"] for entry in YAML(typ="safe").load(REPOSITORY / "app.yaml")["env"]}

    assert App.from_dict(app).as_dict() == app
    assert wanted == {resource["name"] for resource in app["resources"]}
