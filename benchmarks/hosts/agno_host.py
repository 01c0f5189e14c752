"""Agno's AgentOS, with no database."""

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from agno.os import AgentOS
from weather import INSTRUCTIONS, MODEL, get_weather

agent = Agent(
    id="weather",
    model=OpenAIChat(id=MODEL),
    instructions=INSTRUCTIONS,
    tools=[get_weather],
    telemetry=False,
)

app = AgentOS(agents=[agent], telemetry=False).get_app()
