"""Usage, budgets, the audit, retention and erasure."""

import asyncio
from datetime import UTC, datetime

import pytest

from appkit import Approval, ApprovalPolicy, Limits, Memory, MemoryThreadStore, create_agent, tool
from appkit.client import ApiError
from appkit.concurrency.chores import Chore
from appkit.core.messages import Usage
from appkit.core.model import Finish
from appkit.errors import ModelError, Unavailable
from appkit.runtime import housekeeping
from appkit.stores import books
from appkit.testing import ScriptedModel, call
from appkit.web import replies
from tests.support.chats import DELTA, outputs
from tests.support.company import asking

SMALL, BIG = (call("refund", order=7, euros=euros) for euros in (5, 500))


def costing(reply, tokens):
    return [reply, Finish(usage=Usage(tokens - 1, 1))]


async def usage(client, **query):
    rows = (await client.request("GET", "usage", params=query))["usage"]
    assert {row["day"] for row in rows} <= {f"{datetime.now(UTC):%Y-%m-%d}"}
    return [(r["userId"], r["runs"], r["inputTokens"] + r["outputTokens"]) for r in rows]


async def audit(client, **query):
    return await client.as_user("root").request("GET", "audit", params=query)


async def threads(client):
    return {thread["id"] for thread in (await client.request("GET", "threads"))["threads"]}


async def test_all_that_is_spent_is_counted_and_outlives_its_thread(company, http):
    clerk = create_agent(instructions="", model=ScriptedModel(costing("Found.", 100)))
    delegate = costing(call("agent-clerk", input="Look"), 10)
    a = await company(delegate, ModelError("Down."), agent={"agents": {"clerk": clerk}})
    b = await company(costing("Hi", 1000), costing("Hi", 7), agent={"tools": []})

    failed = await a.ask("Go")
    await a.request("DELETE", f"threads/{failed.thread_id}")
    await b.ask("Go")
    unstored = {"input": "Go", "store": False}
    await http.post(b.url / "responses", json=unstored, headers={"X-Forwarded-User": "bob"})

    assert failed.status == "failed"
    assert await usage(a) == [("ann", 2, 1110)]
    assert await usage(a.as_user("root")) == [("ann", 2, 1110), ("bob", 1, 7)]


async def test_what_a_waiting_run_has_spent_counts_at_once_and_only_once(company):
    chat = await asking(old := await company(costing(BIG, 30)))
    assert await usage(old) == [("ann", 0, 30)]
    ann = await company(costing("Done.", 5), after=old)

    await ann.as_user("mia").decide(chat.pending, True)
    await chat.finish()

    assert await usage(ann) == [("ann", 1, 35)]


async def test_a_spent_day_ends_the_run_and_refuses_the_next_on_any_instance(company):
    limits = Limits(max_daily_tokens_per_user=100)
    a = await company(costing(SMALL, 60), costing(SMALL, 60), "Never", limits=limits)
    b = await company("Hi", limits=limits)

    chat = await a.ask("Go")
    with pytest.raises(ApiError, match=r"HTTP 429: .*100 tokens for today") as refusal:
        await b.ask("Go")

    assert (chat.status, len(a.model.requests)) == ("failed", 2)
    assert "max_daily_tokens_per_user" in chat.error
    assert 0 < refusal.value.retry_after <= 86_400
    assert (await b.as_user("bob").ask("Go")).text == "Hi"


async def test_a_run_s_budget_covers_its_sub_agents(company):
    clerk = create_agent(instructions="", model=ScriptedModel(costing("Found.", 95)))
    delegate = costing(call("agent-clerk", input="Look"), 10)
    options = {"agent": {"agents": {"clerk": clerk}}, "limits": Limits(max_run_tokens=100)}
    ann = await company(delegate, "Never", **options)

    chat = await ann.ask("Go")

    assert (outputs(chat), len(ann.model.requests)) == (["Found."], 1)
    assert "max_run_tokens" in chat.error


async def test_a_turn_that_uses_none_of_this_takes_two_commits_and_no_read(
    company, monkeypatch, http
):
    monkeypatch.setattr(Chore, "within", lambda self, seconds: None)  # these are no turn's
    ann = await company("Hi", retention_days=30)
    database, trips = ann.app.agents.supervisor.ledger.database, []

    def counted(name):
        trip = getattr(database, name)
        return lambda *given: trips.append(name) or trip(*given)

    for name in ("read", "write"):
        monkeypatch.setattr(database, name, counted(name))

    reply = await http.post(ann.url / "chat", json={"message": "Go"})

    assert ("response.completed" in await reply.text(), trips) == (True, ["write", "write"])


async def test_some_callers_may_have_more_runs_at_once(company):
    limits = Limits(max_concurrent_streams_per_user=lambda c: 3 if c.user_id == "batch" else 1)
    ann = await company(*[["Hm", asyncio.Event()]] * 4, limits=limits)

    for client, allowed in [(ann, 1), (ann.as_user("batch"), 3)]:
        for _ in range(allowed):
            await (await client.chat("Go")).until(DELTA)
        with pytest.raises(ApiError, match=rf"HTTP 429: .*{allowed}"):
            await client.chat("Go")


async def test_the_audit_has_each_decision_and_write_when_the_thread_is_gone(company):
    chat = await asking(ann := await company(SMALL, BIG, BIG, "Done."))
    await ann.as_user("mia").decide(chat.pending, False, reason="Too much")
    second = await chat.until("appkit.approval_pending")
    await ann.as_user("max").decide(second, True, args={"order": 7, "euros": 200})
    await chat.finish()
    await ann.request("DELETE", f"threads/{chat.thread_id}")

    first = await audit(ann, limit=3)
    rest = await audit(ann, cursor=first["nextCursor"])

    entries = first["entries"] + rest["entries"]
    assert [e["at"] for e in entries] == sorted((e["at"] for e in entries), reverse=True)
    assert {(e["userId"], e["agent"], e["tool"]) for e in entries} == {("ann", "agent", "refund")}
    fields = "kind", "decision", "decidedBy", "reason", "disposition"
    assert {(e["args"]["euros"], *map(e.get, fields)) for e in entries} == {
        (5, "call", None, None, None, "ok"),
        (500, "decision", "deny", "mia", "Too much", None),
        (200, "decision", "approve", "max", None, None),
        (200, "call", "approve", "max", None, "ok"),
    }
    assert (len(entries), rest["nextCursor"]) == (4, None)
    assert entries[-1]["output"] == "paid 5.0"
    assert entries[0]["requestedArgs"] == {"order": 7, "euros": 500}


@tool(effect="write", approval=Approval(by=["group:managers"], editable=True))
async def publish(text: str) -> str:
    return text[:40_000]


async def test_the_audit_has_long_arguments_and_output_whole(company):
    asked, edited = "ä" * 600_000 + "asked", "b" * 300_000 + "edited"
    ann = await company(call("publish", text=asked), "Done.", agent={"tools": [publish]})
    chat = await asking(ann)
    await ann.as_user("mia").decide(chat.pending, True, args={"text": edited})
    [output] = outputs(await chat.finish())
    await ann.request("DELETE", f"threads/{chat.thread_id}")

    entries = {entry["kind"]: entry for entry in (await audit(ann))["entries"]}

    texts = [(e["requestedArgs"]["text"], e["args"]["text"]) for e in entries.values()]
    assert texts == [(asked, edited)] * 2
    assert entries["call"]["output"] == output
    assert len(output) > 40_000


async def test_a_page_of_the_audit_is_bounded_in_bytes(company):
    texts = ["small", "€" * 500_000, "😀" * 1_100_000, "€" * 500_001, "tiny"]
    replies = [call("publish", text=text) for text in texts]
    ann = await company(*replies, "Done.", agent={"tools": [publish]})
    chat = await ann.chat("Go")
    for _ in texts:
        await ann.as_user("mia").decide(await chat.until("appkit.approval_pending"), True)
    await chat.finish()

    pages = [await audit(ann)]
    while cursor := pages[-1]["nextCursor"]:
        pages.append(await audit(ann, cursor=cursor))

    lengths = [[len(entry["args"]["text"]) for entry in page["entries"]] for page in pages]
    assert lengths == [[4, 4, 500_001, 500_001], [1_100_000], [1_100_000], [500_000, 500_000, 5, 5]]


@pytest.mark.parametrize("rows", [1, 2])
async def test_lists_that_are_read_and_sent_in_pieces_are_whole(company, http, monkeypatch, rows):
    ann = await company(SMALL, "Done.", SMALL, "Done.", SMALL, "Done.", BIG, BIG)
    for user in "ann", "bob", "cem":
        await ann.as_user(user).ask("Go")
    await asking(ann), await asking(ann)
    root, mia = ann.as_user("root"), ann.as_user("mia")

    async def lists():
        return (
            await usage(root),
            await audit(root),
            await audit(root, limit=2),
            await mia.approvals(),
        )

    whole = await lists()
    monkeypatch.setattr(books, "AUDIT_PER_READ", rows)
    monkeypatch.setattr(books, "USAGE_PER_READ", rows)
    monkeypatch.setattr(replies, "LARGE_BYTES", 10)

    assert await lists() == whole
    assert (len(whole[0]), len(whole[1]["entries"]), len(whole[3])) == (3, 3, 2)
    for method, has_body in ("HEAD", False), ("GET", True):
        reply = await http.request(
            method, ann.url / "api/agents/audit", headers={"X-Forwarded-User": "root"}
        )
        assert (reply.status, bool(await reply.read())) == (200, has_body)


async def test_an_ephemeral_agent_s_writes_are_audited_without_their_content(company):
    ann = await company(SMALL, "Done.", rule=None, agent={"ephemeral": True})

    await ann.ask("Go", approve=True)

    entries = (await audit(ann))["entries"]
    assert sorted(entry["kind"] for entry in entries) == ["call", "decision"]
    assert "euros" not in str(entries)


@pytest.mark.parametrize("is_gated", [True, False])
async def test_a_memory_is_audited_without_its_text(serve, is_gated):
    model = ScriptedModel(call("memory.remember", text="Has diabetes."), "Noted.")
    agent = create_agent(instructions="", model=model, tools=lambda p: p.memory.toolkit())
    approval = ApprovalPolicy(require_for_destructive=is_gated)
    root = (await serve(agent, plugins=[Memory()], admins=["root"], approval=approval)).as_user(
        "root"
    )

    await root.as_user("ann").ask("Remember it.", approve=True)

    entries = (await root.request("GET", "audit"))["entries"]
    assert [entry["tool"] for entry in entries] == ["memory.remember"] * (1 + is_gated)
    assert "diabetes" not in str(entries)


@pytest.mark.parametrize(("method", "path"), [("GET", "audit"), ("DELETE", "users/ann")])
async def test_these_are_for_admins(company, method, path):
    with pytest.raises(ApiError, match=r"HTTP 403: This is for the admins"):
        await (await company()).request(method, path)


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        ("usage", "days", "0"),
        ("audit", "limit", "x"),
        ("audit", "cursor", "?"),
        ("approvals", "cursor", "e30"),
    ],
)
async def test_a_bad_query_names_its_field(company, path, field, value):
    with pytest.raises(ApiError, match=f"HTTP 400: .*{field}"):
        await (await company()).as_user("root").request("GET", path, params={field: value})


async def test_erasing_by_a_mistaken_id_does_not_look_like_success(company):
    ann = await company("Hi")
    root = ann.as_user("root")
    await ann.ask("Hi")

    with pytest.raises(ApiError, match=r"HTTP 404: No threads or runs have the user id 'ann@"):
        await root.request("DELETE", "users/ann@example.com")
    assert [(await root.request("DELETE", "users/ann"))["threads"] for _ in range(2)] == [1, 0]


async def test_an_admin_erases_one_user(company, database):
    ann = await company("Secret", BIG, "Hi", SMALL, "Ok")
    answered, waiting = await ann.ask("Secret"), await asking(ann)
    await ann.request(
        "POST",
        "feedback",
        json={"responseId": answered.response_id, "value": "up", "comment": "Secret"},
    )
    bob = ann.as_user("bob")
    kept = await bob.ask("Go")

    reply = await ann.as_user("root").request("DELETE", "users/ann")

    assert (reply, (await waiting.finish()).status) == (
        {"deleted": True, "threads": 2},
        "incomplete",
    )
    assert (await threads(ann), await threads(bob)) == (set(), {kept.thread_id})
    assert await ann.as_user("mia").approvals() == []
    assert "Secret" not in database.dump()
    assert "Refund it" not in database.dump()


async def test_retention_deletes_idle_threads_and_never_a_waiting_one(
    company, database, logs, monkeypatch
):
    monkeypatch.setattr(housekeeping, "BATCH", 2)
    old = await company(*["Stale"] * 5, BIG, "Fresh")
    for user in ("ann", "ann", "ann", "bob", "cy"):
        chat = await (client := old.as_user(user)).ask("Stale")
        vote = {"responseId": chat.response_id, "value": "up", "comment": "Stale"}
        await client.request("POST", "feedback", json=vote)
    waiting = await asking(old)
    database.sql("UPDATE threads SET updated_at = '2020-01-01T00:00:00.000Z'")
    fresh = await old.ask("Go")
    swept, sweep = asyncio.Event(), housekeeping.delete_idle_threads

    async def watched(*given):
        pause = await sweep(*given)
        swept.set()
        return pause

    monkeypatch.setattr("appkit.plugins.agents.delete_idle_threads", watched)
    ann = await company("Done.", retention_days=30, after=old)
    await swept.wait()

    assert await threads(ann) == {waiting.thread_id, fresh.thread_id}
    assert "Stale" not in database.dump()
    assert await ann.as_user("mia").decide(waiting.pending, True)
    assert (await waiting.finish()).text == "Done."


@pytest.mark.parametrize(
    "cut_at", ["INSERT INTO approvals", "DELETE FROM approvals", '"disposition":"ok"']
)
async def test_the_books_catch_up_with_a_commit_that_was_cut_after_its_messages(
    company, impatient, monkeypatch, cut_at
):
    ann = await company(BIG, "Done.", "Done.", thread_store=MemoryThreadStore())
    database, cuts = ann.app.agents.supervisor.ledger.database, [Unavailable("It is away.")]
    write = database.write

    async def cut_once(*statements):  # the user's own store has the messages by now
        if cuts and cut_at in str(statements):
            raise cuts.pop()
        await write(*statements)

    monkeypatch.setattr(database, "write", cut_once)
    chat, mia = await asking(ann), ann.as_user("mia")
    [request] = await mia.approvals()
    await mia.decide(request, True)
    await chat.finish()

    entries = sorted((await audit(ann))["entries"], key=lambda entry: entry["kind"])
    assert [(e["kind"], e["decidedBy"], e.get("output")) for e in entries] == [
        ("call", "mia", "paid 500.0"),
        ("decision", "mia", None),
    ]
    assert (cuts, await mia.approvals()) == ([], [])
