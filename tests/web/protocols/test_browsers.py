"""Pages that call OpenAI's routes."""

import pytest

from appkit import create_agent
from appkit.errors import ModelError
from appkit.testing import ScriptedModel
from tests.support.browser import chromium_page

# The AI SDK names itself in the User-Agent, which Chromium does not let a script set.
POST = """async ([path, body, more]) => {
    const headers = {"Content-Type": "application/json", "User-Agent": "ai-sdk/openai", ...more};
    const reply = await fetch(path, {method: "POST", headers, body: JSON.stringify(body)});
    return [reply.status, (await reply.json()).error.message];
}"""


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
    ],
)
async def test_a_page_is_not_invited_to_repeat_a_failed_run(serve, path, body):
    model = ScriptedModel(ModelError("Down."), ModelError("Down."))
    client = await serve(create_agent(instructions="", model=model))

    async with chromium_page() as page:
        await page.goto(f"{client.app.url}/health")

        assert await page.evaluate(POST, [path, body, {}]) == [424, "Down."]
        assert await page.evaluate(POST, [path, body, {"X-Stainless-Lang": "js"}]) == [500, "Down."]
