"""Which agent the page's next message goes to."""

from playwright.async_api import expect

from appkit import Hooks, Refused, create_agent
from appkit.testing import ScriptedModel
from tests.support.browser import chromium_page, say


class Closed(Hooks):
    async def on_message(self, ctx, text):
        raise Refused("We are closed.")


async def test_a_message_that_was_not_sent_does_not_take_back_a_later_choice(serve):
    desk = create_agent(instructions="", model=ScriptedModel("Hello."))
    shop = create_agent(instructions="", model=ScriptedModel(), hooks=[Closed()])
    client = await serve({"desk": desk, "shop": shop})

    async with chromium_page() as page:
        await page.goto(client.app.url)
        picker = page.get_by_role("combobox", name="Agent")
        for agent, shown in (("shop", "We are closed."), ("desk", "Hello.")):
            await picker.select_option(agent)
            await say(page, "Hi")
            await expect(page.get_by_text(shown).first).to_be_visible()

        await expect(picker).to_have_value("desk", timeout=2000)
