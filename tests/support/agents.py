"""The simplest agent and plugin that a test can watch."""

from appkit import Plugin, create_agent
from appkit.testing import ScriptedModel


def agent(*replies, instructions="Be brief.", **options):
    return create_agent(instructions=instructions, model=ScriptedModel(*replies), **options)


class Watched(Plugin):
    """Adds its own setup and shutdown to `steps`."""

    name = "watched"

    def __init__(self, steps):
        self.steps = steps

    async def setup(self, app):
        self.steps.append("setup")

    async def shutdown(self):
        self.steps.append("shutdown")
