"""Pydantic AI behind its own streaming adapter, with no threads."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.ui.vercel_ai import VercelAIAdapter
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from weather import INSTRUCTIONS, MODEL, get_weather

agent = Agent(OpenAIChatModel(MODEL), instructions=INSTRUCTIONS, tools=[get_weather])


async def chat(request: Request) -> Response:
    return await VercelAIAdapter.dispatch_request(request, agent=agent)


app = Starlette(routes=[Route("/chat", chat, methods=["POST"])])
