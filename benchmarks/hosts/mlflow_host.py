"""MLflow's AgentServer around the OpenAI Agents SDK, with no tracing and no threads."""

from collections.abc import AsyncIterator
from typing import Any

import mlflow
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
from mlflow.genai.agent_server import AgentServer, stream
from mlflow.types.responses import ResponsesAgentRequest
from openai import AsyncOpenAI
from weather import INSTRUCTIONS, MODEL, get_weather

mlflow.tracing.disable()

agent = Agent(
    name="weather",
    instructions=INSTRUCTIONS,
    model=OpenAIChatCompletionsModel(MODEL, AsyncOpenAI()),
    tools=[function_tool(get_weather)],
)


@stream()
async def respond(request: ResponsesAgentRequest) -> AsyncIterator[dict[str, Any]]:
    run = Runner.run_streamed(agent, [item.model_dump(exclude_none=True) for item in request.input])
    async for event in run.stream_events():
        if event.type == "raw_response_event":
            yield event.data.model_dump()


app = AgentServer("ResponsesAgent").app
