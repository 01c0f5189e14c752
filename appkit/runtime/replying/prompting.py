"""What a model is sent beside the conversation: the system prompt, and the tools.

The prompt's parts are ordered from those that never change to those that change with each run, so
that providers can cache its start.
"""

import asyncio
import inspect
from functools import partial

from appkit.core import notes
from appkit.core.model import ModelRequest, runs_tools
from appkit.core.output import FINAL_ANSWER
from appkit.core.text import to_json, well_formed
from appkit.core.tools import Toolset
from appkit.errors import AppKitError, ConfigError
from appkit.registry.prompt import todays_date
from appkit.registry.registry import RegisteredAgent
from appkit.runtime.attachments import READ_TOOL
from appkit.runtime.failures import report
from appkit.runtime.jobs import Context
from appkit.runtime.log import Conversation
from appkit.runtime.replying.replies import output_in

MAX_INSTRUCTION_CHARS = 1_000_000
ANSWER_BY_CALL = f"Give your answer by calling {FINAL_ANSWER}. Nothing else that you say is shown."
ANSWER_AS_JSON = "Answer with nothing but JSON that fits this schema: {}"


async def base_request(
    context: Context, conversation: Conversation, agent: RegisteredAgent
) -> ModelRequest:
    """Build the parts of a request that do not depend on how much history fits."""
    definition, opened = agent.definition, context.recorder.log.opened
    prompt, tools = agent.prompt_and_tools(context.caller.user_id, context.principals)
    tools = conversation.tools(tools, agent.output)
    sections = [prompt]
    # Such a service cannot call our tools.
    if conversation.extra_tools and runs_tools(agent.adapter):
        tools = Toolset(tool for tool in tools if tool is not READ_TOOL)
    if output := output_in(tools):
        as_json = runs_tools(agent.adapter)  # such a service takes no tools of ours
        sections.append(
            ANSWER_AS_JSON.format(to_json(output.schema)) if as_json else ANSWER_BY_CALL
        )
    if agent.tells_date:
        sections.append(todays_date())
    sections.append(await agent.catalog.private_prompt(context.caller))
    if callable(definition.instructions):
        sections.append(await _instructions(context, conversation, agent))
    if agent.briefings:
        sections += await _briefings(context, agent)
    sections += conversation.past.instructions
    max_tokens, params = definition.max_tokens, dict(definition.generation_params)
    if not conversation.id:  # the caller's wishes are for the agent that it called
        max_tokens, params = opened.max_tokens or max_tokens, params | opened.params
        sections.append(opened.instructions)
    system = "\n\n".join(filter(None, sections))
    return ModelRequest(system, (), tools, max_tokens, params, agent.hosted_tools)


async def _instructions(
    context: Context, conversation: Conversation, agent: RegisteredAgent
) -> str:
    """Call the agent's `instructions` function, once a run.

    The text is stored, so a recovered run goes on with the same instructions.
    """
    if conversation.instructions is not None:
        return conversation.instructions
    function, services = agent.definition.instructions, context.services
    assert callable(function)
    call = partial(function, context.for_hooks(agent.id))
    try:
        async with asyncio.timeout(services.limits.tool_call_timeout_ms / 1000):
            is_async = inspect.iscoroutinefunction(function)
            text = call() if is_async else await services.workers.run(context.caller.user_id, call)
            text = await text if inspect.isawaitable(text) else text
    except AppKitError:
        raise
    except Exception as error:
        why = report(error, "instructions raised", services.production, context.caller)
        failed = f"The instructions of '{agent.id}' failed: {why}"
        raise ConfigError(context.caller.without_token(failed)) from None
    if not isinstance(text, str) or len(text) > MAX_INSTRUCTION_CHARS:
        wanted = f"text of at most {MAX_INSTRUCTION_CHARS:,} characters"
        raise ConfigError(f"The instructions of '{agent.id}' must return {wanted}.")
    text = well_formed(context.caller.without_token(text))
    context.recorder.note(notes.Instructed(text, conversation.id))
    return text


async def _briefings(context: Context, agent: RegisteredAgent) -> list[str]:
    """Fetch what plugins add to the prompt, such as memories, once a run.

    The text is not stored, so a memory that the user deletes leaves no copy.
    """
    if agent not in context.briefings:
        ctx = context.for_hooks(agent.id)
        context.briefings[agent] = [await briefing(ctx) for briefing in agent.briefings]
    return context.briefings[agent]
