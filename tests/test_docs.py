"""The manual's examples run, and its links lead somewhere."""

import asyncio
import re
import runpy
import shutil

import pytest

from appkit import ToolError, create_agent, tool
from appkit.testing import ScriptedModel, call, serving
from tests.support.chats import outputs
from tests.support.machine import REPOSITORY
from tests.support.projects import write

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()), 1)
    if "pyspark" not in code  # `make test-spark` runs that
}


def run(name, folder):
    return runpy.run_path(str(write(folder, {"example.py": EXAMPLES[name]}) / "example.py"))


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path):
    assert any(not key.startswith("__") for key in run(name, tmp_path))


async def test_the_openai_example_talks_to_the_samples(tmp_path, capsys):
    shutil.copytree(REPOSITORY / "server", tmp_path / "server")

    async with serving(tmp_path, model=ScriptedModel("Noon.", "Night.")) as client:
        await asyncio.to_thread(run("http-api-1", tmp_path)["converse"], str(client.url))

    assert capsys.readouterr().out == "Night.\n"


async def test_the_hook_examples_do_what_they_say(tmp_path):
    names = "Redact", "NoPromises", "OwnDomainOnly"
    hooks = [run(f"hooks-{n}", tmp_path)[name]() for n, name in enumerate(names, 1)]
    sent = []

    @tool
    async def send_mail(to: str) -> str:
        if to.startswith("b"):
            raise ToolError("4111 1111 1111 1111 was declined.")
        sent.append(to)
        return "Charged to 4111-1111-1111-1111."

    mails = [call("send_mail", to=to) for to in ("a@example.com", "b@example.com", "a@example.org")]
    model = ScriptedModel(["Sending.", *mails], ["I guar", "antee it."])
    agent = create_agent(instructions="", model=model, tools=[send_mail], hooks=hooks)
    async with serving(agent) as client:
        chat = await client.ask("My card is 4111 1111 1111 1111.")

    assert model.requests[0].messages[0].content == "My card is [card]."
    assert outputs(chat) == [
        "Charged to [card].",
        "[card] was declined.",
        "Mail goes only to example.com.",
    ]
    assert (sent, chat.text, chat.reason) == (["a@example.com"], "Sending.", "content_filter")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
