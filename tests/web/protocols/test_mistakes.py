"""What the protocols make of a request that is nearly right."""

import pytest

from appkit import create_agent
from appkit.testing import ScriptedModel


def agent(*replies):
    return create_agent(instructions="", model=ScriptedModel(*replies))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {}),
        ("/api/agents/ag-ui", {"threadId": "a", "runId": "b"}),
        ("/api/agents/ai-sdk", {"id": "a"}),
    ],
)
async def test_the_message_names_a_field_of_the_wrong_type(serve, http, path, body):
    client = await serve(agent())

    reply = await http.post(f"{client.app.url}{path}", json={**body, "messages": "Hi"})

    assert reply.status == 400 and "messages: Expected `array`, got `str`" in await reply.text()


async def test_the_ai_sdk_may_name_the_agent_in_its_body(serve, http):
    client = await serve({"first": agent("One."), "second": agent("Two.")})
    message = {"role": "user", "parts": [{"type": "text", "text": "Hi"}]}

    body = {"id": "a", "messages": [message], "agent": "second"}
    reply = await http.post(f"{client.app.url}/api/agents/ai-sdk", json=body)

    assert '"delta":"Two."' in await reply.text()
