"""Votes on answers: stored with them, and copied to their traces."""

import asyncio

import pytest

from appkit import create_agent
from appkit.client import ApiError
from appkit.stores import errands
from appkit.testing import ScriptedModel
from tests.standin.mlflow import IN_CATALOG, Mlflow
from tests.support.postgres import eventually
from tests.support.redaction import CARD, Redact


@pytest.fixture
def services():
    return [Mlflow()]


async def vote(client, chat, value, **more):
    body = {"responseId": chat.response_id, "value": value, **more}
    return await client.request("POST", "feedback", json=body)


async def test_a_vote_is_kept_with_its_answer_until_it_is_changed(company):
    ann = await company("One", "Two", hooks=[Redact()])
    first = await ann.ask("Go")
    await ann.ask("More", thread_id=first.thread_id)

    async def stored():
        return [m.get("feedback") for m in (await ann.thread(first.thread_id))["messages"]]

    await vote(ann, first, "down", comment=f"Not {CARD}")
    assert await stored() == [None, {"value": "down", "comment": "Not [card]"}, None, None]
    await vote(ann, first, "up")
    assert (await stored())[1]["value"] == "up"
    await vote(ann, first, None)
    assert await stored() == [None] * 4


async def test_only_an_answer_of_one_s_own_takes_a_vote(company):
    chat = await (ann := await company("One")).ask("Go")

    with pytest.raises(ApiError, match="HTTP 404"):
        await vote(ann.as_user("bob"), chat, "up")
    for value, more, field in [("great", {}, "value"), ("up", {"comment": "x" * 10**5}, "comment")]:
        with pytest.raises(ApiError, match=f"HTTP 400: .*{field}"):
            await vote(ann, chat, value, **more)
    with pytest.raises(ApiError, match=r"HTTP 400: .*value"):
        await ann.request("POST", "feedback", json={"responseId": chat.response_id})


async def test_a_real_mlflow_has_the_last_vote_alone(serve, experiment):
    ann = (await serve(create_agent(instructions="", model=ScriptedModel("One")))).as_user("ann")
    chat = await ann.ask("Go")

    async def settles_on(*expected):
        while True:  # MLflow has no event for it
            found = (await experiment.trace(chat.trace_id)).info.assessments
            seen = [(a.name, a.value, a.rationale or "", a.source.source_id) for a in found]
            assert len(seen) <= 1
            if seen == [*expected]:
                return
            await asyncio.sleep(0.05)

    await vote(ann, chat, "up", comment="Good")  # perhaps before MLflow has the trace
    await settles_on(("user_feedback", True, "Good", "ann"))
    for value in ("down", "up", "down"):
        await vote(ann, chat, value)
    await settles_on(("user_feedback", False, "", "ann"))
    await vote(ann, chat, None)
    await settles_on()


async def test_so_has_an_experiment_in_unity_catalog(serve, workspace, services, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", IN_CATALOG)
    monkeypatch.setenv("DATABRICKS_WAREHOUSE_ID", "w1")
    [mlflow], client = (
        services,
        await serve(create_agent(instructions="", model=ScriptedModel("One", "Two"))),
    )
    await client.ask("The first trace finds out where the experiment keeps them")
    await mlflow.until(lambda: mlflow.infos)
    chat = await client.ask("Go")

    def votes():
        return [each.feedback.value.bool_value for each in mlflow.assessments[chat.trace_id]]

    for value, expected in [("up", [True]), ("down", [False]), (None, [])]:
        await vote(client, chat, value)
        await mlflow.until(lambda: votes() == expected)  # noqa: B023
    assert mlflow.warehouses == {"w1"}


@pytest.fixture
async def traced(company, workspace, services, monkeypatch):
    """Ann's client, and an answer of hers whose trace MLflow has."""
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", IN_CATALOG)
    [mlflow], ann = services, await company("One", "Two")
    await ann.ask("The first trace finds out where the experiment keeps them")
    await mlflow.until(lambda: mlflow.infos)
    chat = await ann.ask("Go")
    await mlflow.whole(chat.trace_id)
    yield mlflow, ann, chat
    mlflow.answering.set()


def copies(mlflow, chat):
    return [each.feedback.value.bool_value for each in mlflow.assessments[chat.trace_id]]


async def nothing_left_in(database):
    async def is_empty():
        return await asyncio.to_thread(database.sql, "SELECT count(*) FROM errands") == "0"

    await eventually(is_empty)


async def test_a_vote_outlasts_an_outage_and_a_restart(traced, company, database):
    mlflow, ann, chat = traced
    mlflow.outage = True
    await vote(ann, chat, "up")
    await mlflow.missed.wait()

    await company(after=ann)
    mlflow.outage = False

    await mlflow.until(lambda: copies(mlflow, chat))
    await nothing_left_in(database)
    assert copies(mlflow, chat) == [True]


@pytest.mark.parametrize(("last", "expected"), [("down", [False]), (None, [])])
@pytest.mark.parametrize("stops", [False, True])
async def test_the_last_vote_wins_over_one_that_another_instance_is_copying(
    traced, company, database, stops, last, expected
):
    mlflow, ann, chat = traced
    mlflow.answering.clear()
    await vote(ann, chat, "up")
    await mlflow.until(lambda: copies(mlflow, chat))

    await vote(await company(after=ann if stops else None), chat, last)
    mlflow.answering.set()

    await mlflow.until(lambda: copies(mlflow, chat) == expected)
    await nothing_left_in(database)
    assert copies(mlflow, chat) == expected


async def test_a_vote_whose_copy_was_deleted_in_mlflow_is_copied_anew(traced, database):
    mlflow, ann, chat = traced
    await vote(ann, chat, "up")
    await nothing_left_in(database)
    mlflow.assessments[chat.trace_id].clear()

    await vote(ann, chat, "down")

    await nothing_left_in(database)
    assert copies(mlflow, chat) == [False]


async def test_a_vote_that_mlflow_never_takes_is_given_up(traced, database, logs, monkeypatch):
    monkeypatch.setattr(errands, "PATIENCE_MS", 0)
    mlflow, ann, chat = traced
    mlflow.outage = True

    await vote(ann, chat, "up")

    await nothing_left_in(database)
    assert [e["kind"] for e in logs if e["event"] == "gave up an errand"] == ["vote"]
    assert (await ann.thread(chat.thread_id))["messages"][-1]["feedback"] == {"value": "up"}


async def test_a_real_mlflow_gets_no_second_copy_if_the_first_went_unrecorded(
    company, experiment, database
):
    chat = await (ann := await company("One")).ask("Go")
    await experiment.trace(chat.trace_id)
    await vote(ann, chat, "up")
    await nothing_left_in(database)
    database.sql("UPDATE feedback SET assessment_id = NULL")  # as after a crash

    await vote(ann, chat, "down")

    await nothing_left_in(database)
    found = (await experiment.trace(chat.trace_id)).info.assessments
    assert [each.value for each in found] == [False]


async def test_one_users_votes_hold_up_nobody_elses(company, workspace, services, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", IN_CATALOG)
    [mlflow], ann = services, await company(*["Yes"] * (errands.MAX_AT_ONCE + 2))
    await ann.ask("The first trace finds out where the experiment keeps them")
    await mlflow.until(lambda: mlflow.infos)
    voters = [*[ann] * errands.MAX_AT_ONCE, ann.as_user("bob")]
    chats = [await voter.ask("Go") for voter in voters]
    for chat in chats:
        await mlflow.whole(chat.trace_id)
    mlflow.answering.clear()

    for voter, chat in zip(voters, chats, strict=True):
        await vote(voter, chat, "up")

    try:
        await asyncio.wait_for(mlflow.until(lambda: copies(mlflow, chats[-1])), 20)
    finally:
        mlflow.answering.set()
    await mlflow.until(lambda: all(copies(mlflow, chat) for chat in chats))
