"""Who decides on a call, when, and with which arguments."""

import asyncio
import threading
from dataclasses import dataclass
from decimal import Decimal

import pytest

from appkit import Approval, ApprovalPolicy, Hooks, Plugin, create_agent, run_agent, tool
from appkit.client import ApiError
from appkit.errors import ConfigError
from appkit.testing import ScriptedModel, call, serving
from tests.support.chats import PENDING, kinds, outputs
from tests.support.company import MANAGERS, asking
from tests.support.restarts import waiting

BIG = call("refund", order=7, euros=500)
DENIED = "Tool execution denied by user approval gate (tool: refund)."


async def result_of(client, chat):
    messages = (await client.thread(chat.thread_id))["messages"]
    return next(message for message in messages if message["role"] == "tool")


async def test_only_a_call_that_the_rule_names_waits(company, refunds):
    ann = await company(call("refund", order=1, euros="20"), "Done.")

    assert PENDING not in kinds(await ann.ask("Refund it"))
    assert refunds.paid == [(1, 20)]


@pytest.mark.parametrize(
    "when",
    [
        lambda args: args["missing"],
        lambda args: args.get("meant_for_another_tool", 0) > 100,
        lambda args: "misspelt" in args,
        lambda args: None,
    ],
)
async def test_a_rule_that_gives_no_answer_asks(company, refunds, when):
    ann = await company(call("refund", order=1, euros=1), "No.", rule=Approval(when=when))

    assert (outputs(await ann.ask("Refund it")), refunds.paid) == ([DENIED], [])


async def test_a_rule_may_look_for_an_argument_that_the_model_left_out(serve):
    @tool(effect="destructive", approval=Approval(when=lambda args: args.get("force", False)))
    def tidy(force: bool = False) -> str:
        return "Tidied."

    agent = create_agent(instructions="", model=ScriptedModel(call("tidy"), "Ok"), tools=[tidy])

    assert outputs(await (await serve(agent)).ask("Go")) == ["Tidied."]


@dataclass
class Line:
    item: str
    count: int = 2


def ordering(ran, default_euros):
    rule = Approval(when=lambda args: args.get("euros", 0) > 100, editable=True)

    @tool(effect="destructive", approval=rule)
    def order(lines: list[Line], euros: int = default_euros, note: str | None = None) -> str:
        ran.append(euros)
        return "Ordered."

    return order


ORDER = call("order", lines=[{"item": "pen"}])
WHOLE_ORDER = {"lines": [{"item": "pen", "count": 2}], "euros": 500}


async def test_the_rule_the_approver_and_the_audit_see_the_defaults(serve):
    agent = create_agent(
        instructions="", model=ScriptedModel(ORDER, "Ok"), tools=[ordering(ran := [], 500)]
    )
    ann = (await serve(agent, admins=["ann"])).as_user("ann")

    chat = await ann.chat("Order a pen")
    pending = await chat.until(PENDING)
    [listed] = await ann.approvals()
    await chat.decide(pending, True, args=pending["args"])  # as a form sends them back

    assert (outputs(await chat.finish()), ran) == (["Ordered."], [500])
    audited = [entry["args"] for entry in (await ann.request("GET", "audit"))["entries"]]
    assert [pending["args"], listed["args"], *audited] == [WHOLE_ORDER] * 4


async def test_a_default_of_any_type_is_shown(serve):
    @tool(effect="write")
    def pay(euros: Decimal = Decimal("9.50"), to: tuple[str, ...] = ("all",)) -> None: ...

    agent = create_agent(instructions="", model=ScriptedModel(call("pay")), tools=[pay])
    pending = await (await (await serve(agent)).chat("Pay")).until(PENDING)

    assert pending["args"] == {"euros": "9.50", "to": ["all"]}


async def test_long_arguments_are_checked_off_the_loop_and_so_is_an_edit(serve):
    threads = []

    @dataclass
    class Letter:
        text: str

        def __post_init__(self):
            threads.append(threading.current_thread())
            if "!" in self.text:
                raise ValueError("no shouting")

    class Watch(Hooks):
        async def around_tool(self, ctx, name, args, call):
            return await call(args)

    @tool(approval=Approval(editable=True))
    def post(letter: Letter) -> int:
        return len(letter.text)

    calls = [call("post", letter={"text": mark * 5000}) for mark in "!."]
    agent = create_agent(instructions="", model=ScriptedModel(*calls, "Ok"), tools=[post])
    chat = await (await serve(agent, hooks=[Watch()])).chat("Post it")
    pending = await chat.until(PENDING)
    with pytest.raises(ApiError, match=r"HTTP 400: .*no shouting"):
        await chat.decide(pending, True, args={"letter": {"text": "!" * 5000}})
    await chat.decide(pending, True, args={"letter": {"text": "." * 6000}})

    refused, posted = outputs(await chat.finish())
    assert "no shouting" in refused and posted.endswith("\n6000")
    assert threads and threading.current_thread() not in threads


async def test_a_run_that_is_cancelled_during_a_long_check_starts_nothing(serve):
    loop, checking, may_end, ran = (
        asyncio.get_running_loop(),
        asyncio.Event(),
        threading.Event(),
        [],
    )

    @dataclass
    class Letter:
        text: str

        def __post_init__(self):
            loop.call_soon_threadsafe(checking.set)
            may_end.wait()

    @tool
    def post(letter: Letter) -> None:
        ran.append(letter)

    model = ScriptedModel(call("post", letter={"text": "." * 5000}))
    client = await serve(create_agent(instructions="", model=model, tools=[post]))
    chat = await client.chat("Post it")
    await anext(chat)
    await checking.wait()
    client.app.agents.runs.abandon(chat.stream_id)
    may_end.set()

    [use] = (await chat.finish()).tool_calls
    assert (use.disposition, ran) == ("not_run", [])


async def test_a_call_whose_default_has_changed_since_it_was_shown_is_not_run(launch):
    ran = []
    chat = await waiting(old := await launch(ORDER, tools=[ordering(ran, 500)]))
    await launch("Sorry.", tools=[ordering(ran, 9000)], after=old)

    await chat.decide(chat.pending, True)

    [use] = (await chat.finish()).tool_calls
    assert (use.disposition, ran) == ("not_run", []) and "Its defaults are" in use.output


async def test_a_rule_sees_money_with_all_its_digits(serve):
    seen = []

    @tool(effect="read", approval=Approval(when=lambda args: seen.append(args) or False))
    def quote(euros: Decimal) -> str:
        return str(euros)

    model = ScriptedModel(call("quote", euros="100.000000000000000001"), "Ok")
    await (await serve(create_agent(instructions="", model=model, tools=[quote]))).ask("Go")

    assert seen == [{"euros": Decimal("100.000000000000000001")}]


async def test_a_toolkit_of_reads_can_be_put_under_a_rule(serve):
    class Payroll(Plugin):
        name = "payroll"

        @tool(effect="read")
        async def salary(self) -> int:
            return 100

    def tools(plugins):
        return plugins.payroll.toolkit(approval=Approval(by=["mia"]))

    model = ScriptedModel(call("payroll.salary"), "No.")
    agent = create_agent(instructions="", model=model, tools=tools)
    chat = await asking(client := await serve(agent, plugins=[Payroll()]))

    await client.as_user("mia").decide(chat.pending, False)

    assert (await chat.finish()).tool_calls[0].disposition == "denied"


async def test_a_manager_decides_from_the_inbox_after_a_restart(company, refunds):
    old = await company(BIG)
    chat = await asking(old)
    ann = await company("Refunded.", after=old)
    mia = ann.as_user("mia")

    [request] = await mia.approvals()
    assert request.items() >= {"agent": "agent", "requested_by": "ann", "editable": True}.items()
    assert (request["args"], request["by"]) == ({"order": 7, "euros": 500}, ["group:managers"])
    assert "Refund it" not in str(request)
    assert await ann.approvals() == await ann.as_user("bob").approvals() == []
    assert await mia.decide(request, True, reason="Loyal customer")

    assert ((await chat.finish()).text, refunds.paid) == ("Refunded.", [(7, 500)])
    verdict = (await result_of(ann, chat))["approval"]
    assert (verdict["decidedBy"], verdict["reason"]) == ("mia", "Loyal customer")
    assert await mia.approvals() == []


async def test_an_approver_can_reach_nothing_else_of_the_run(company):
    chat = await asking(ann := await company(BIG))
    mia = ann.as_user("mia")

    for method, path, body, status in [
        ("GET", f"threads/{chat.thread_id}", None, 404),
        ("GET", f"streams/{chat.stream_id}", None, 403),
        ("POST", "cancel", {"streamId": chat.stream_id}, 403),
    ]:
        with pytest.raises(ApiError, match=f"HTTP {status}"):
            await mia.request(method, path, json=body)


async def test_nobody_else_decides_and_least_of_all_the_requester(company, refunds):
    ann = await company(BIG, "No.", approval=ApprovalPolicy(require_for_destructive=False))
    chat = await asking(mia := ann.as_user("mia"))

    for user, why in [("mia", "their own request"), ("MIA", "their own"), ("bob", "not among")]:
        with pytest.raises(ApiError, match=f"HTTP 403: .*{why}"):
            await ann.as_user(user).decide(chat.pending, True)
    assert await mia.approvals() == []
    assert await ann.as_user("max").decide(chat.pending, False, reason="Too much")

    assert (outputs(await chat.finish()), refunds.paid) == ([f"{DENIED} Reason: Too much"], [])


async def test_the_first_decision_wins_on_any_instance(company, refunds):
    a, b = await company(*[BIG, "Ok"] * 8), await company(*["Ok"] * 8)
    for _ in range(8):
        a.model.replies.clear()
        a.model.replies.extend([BIG, "Ok"])
        refunds.paid.clear()
        chat = await asking(a)

        yes, no = await asyncio.gather(
            a.as_user("mia").decide(chat.pending, True),
            b.as_user("max").decide(chat.pending, False),
        )

        await chat.finish()
        assert (yes != no, refunds.paid) == (True, [(7, 500)] if yes else [])
        assert (await result_of(a, chat))["approval"]["decidedBy"] == ("mia" if yes else "max")


async def test_an_edit_is_checked_and_is_what_runs_and_what_all_are_told(company, refunds):
    seen = []

    class Watch(Hooks):
        async def around_tool(self, ctx, name, args, call):
            seen.append(args)
            return await call(args)

    chat = await asking(ann := await company(BIG, "Part refunded.", hooks=[Watch()]))
    mia = ann.as_user("mia")

    for bad, why in [
        ({"order": 7, "euros": "lots"}, "euros"),
        ({"order": 7}, "euros"),
        ([], "args"),
    ]:
        with pytest.raises(ApiError, match=f"HTTP 400: .*{why}"):
            await mia.decide(chat.pending, True, args=bad)
    assert await mia.decide(chat.pending, True, args={"order": 7, "euros": 250})

    await chat.finish()
    assert (refunds.paid, seen) == ([(7, 250)], [{"order": 7, "euros": 250}])
    told = '[The approver changed the arguments to {"order":7,"euros":250}.]\npaid 250.0'
    assert ann.model.requests[-1].messages[-1].content == told
    assert (await result_of(ann, chat))["approval"]["args"] == {"order": 7, "euros": 250}


@pytest.mark.parametrize("rule", [None, Approval(by=["mia"])])
async def test_an_edit_that_is_not_allowed_is_refused_and_decides_nothing(company, refunds, rule):
    chat = await asking(ann := await company(BIG, "No.", rule=rule))
    approver = ann.as_user("mia") if rule else ann

    with pytest.raises(ApiError, match="HTTP 400: args cannot be given"):
        await approver.decide(chat.pending, True, args={"order": 7, "euros": 1})

    assert await approver.decide(chat.pending, False)
    assert (outputs(await chat.finish()), refunds.paid) == ([DENIED], [])


async def test_the_inbox_pages_and_holds_a_user_s_own_requests(company, monkeypatch):
    ann = await company(*[BIG] * 3, "Ok", rule=None)
    chats = [await asking(ann) for _ in range(3)]

    first = await ann.request("GET", "approvals", params={"limit": 2})
    rest = await ann.request("GET", "approvals", params={"cursor": first["nextCursor"]})

    found = [each["stream_id"] for each in first["approvals"] + rest["approvals"]]
    assert (sorted(found), rest["nextCursor"]) == (sorted(c.stream_id for c in chats), None)
    await chats[0].cancel()
    await ann.request("DELETE", f"threads/{chats[1].thread_id}")
    assert [each["stream_id"] for each in await ann.approvals()] == [chats[2].stream_id]
    assert await ann.as_user("mia").approvals() == []


async def test_the_inbox_has_short_and_long_requests_whole_and_in_order(company):
    @tool(approval=Approval(by=["mia", "group:managers"]))
    async def post(text: str) -> None: ...

    texts = ["a", "é" * 300_000, "b", "c" * 3000]
    ann = await company(*(call("post", text=text) for text in texts), agent={"tools": [post]})
    for _ in texts:
        await asking(ann)

    assert [asked["args"]["text"] for asked in await ann.as_user("mia").approvals()] == texts


async def test_a_request_that_expires_leaves_the_inbox(company, database):
    chat = await asking(
        ann := await company(BIG, "No.", rule=Approval(by=["mia"], timeout_ms=1000))
    )
    assert len(await ann.as_user("mia").approvals()) == 1

    assert (await chat.finish()).tool_calls[0].disposition == "expired"
    assert database.sql("SELECT count(*) FROM approvals") == "0"


async def test_a_further_message_does_not_withdraw_what_others_are_to_decide(company, refunds):
    chat = await asking(ann := await company(BIG, "Done."))

    with pytest.raises(ApiError, match=r"HTTP 409: .*waits for someone else's decision"):
        await ann.chat("Any news?", thread_id=chat.thread_id)

    assert await ann.as_user("mia").decide(chat.pending, True)
    assert ((await chat.finish()).text, refunds.paid) == ("Done.", [(7, 500)])


async def test_a_yes_under_an_old_rule_does_not_satisfy_a_stricter_one(company, refunds):
    chat = await asking(old := await company(BIG, rule=None))
    ann = await company("Ok", "Ok", after=old)

    await ann.decide(chat.pending, True)

    async for event in chat:
        if event["type"] == PENDING:
            await ann.as_user("mia").decide(event, False)
    assert refunds.paid == []


@pytest.mark.parametrize(("by", "paid"), [(["cfo"], []), ([*MANAGERS.by, "cfo"], [(7, 500)])])
async def test_a_yes_counts_only_while_the_rule_names_who_was_asked(company, refunds, by, paid):
    chat = await asking(old := await company(BIG, rule=MANAGERS))
    ann = await company("Ok", rule=Approval(by=by), after=old)

    await ann.as_user("mia").decide(chat.pending, True)

    await chat.finish()
    assert refunds.paid == paid


async def test_with_nobody_to_ask_the_call_is_denied(refunds):
    agent = create_agent(instructions="", model=ScriptedModel(BIG, "No."), tools=[refunds.tool()])

    await run_agent(agent, messages="Refund it")

    assert refunds.paid == []
    assert agent.model.requests[-1].messages[-1].content.startswith(DENIED)


async def test_appkit_testing_needs_no_groups_for_named_approvers(refunds):
    tools = [refunds.tool(Approval(by=["Mia"]))]
    agent = create_agent(instructions="", model=ScriptedModel(BIG, "Done."), tools=tools)
    async with serving(agent) as client:
        chat = await asking(client)
        assert await client.as_user("mia").decide(chat.pending, True)
        assert (await chat.finish()).text == "Done."


async def test_where_all_callers_are_one_user_the_app_does_not_start(serve, refunds):
    agent = create_agent(instructions="", model=ScriptedModel(), tools=[refunds.tool(MANAGERS)])

    with pytest.raises(ConfigError, match="under an API key all callers are one user"):
        await serve(agent, settings={"production": True, "api_key": "k" * 32})


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"by": "mia"}, "Approval.by takes a list"),
        ({"by": []}, "names nobody"),
        ({"by": ["group: "]}, "no user id"),
        ({"when": True}, "must be a function"),
        ({"when": asyncio.sleep}, "not an `async def`"),
        ({"timeout_ms": 60}, "milliseconds"),
    ],
)
def test_a_rule_that_cannot_be_meant_is_refused(options, why):
    with pytest.raises(ConfigError, match=why):
        Approval(**options)
