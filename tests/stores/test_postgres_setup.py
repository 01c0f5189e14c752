"""Choosing PostgreSQL, logging in to Lakebase, and keeping the threads from `lakebase.query`."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from msgspec.structs import replace

from appkit import ConfigError, Lakebase, PostgresThreadStore, create_agent
from appkit.testing import ScriptedModel
from tests.standin.lakebase import LakebaseService
from tests.support.chats import lines

AGENT = create_agent(instructions="Be brief.")
EXPOSED = {"i_understand_runs_as_service_principal": True}


@pytest.fixture
def start(serve):
    def start(url=None, **options):
        model = ScriptedModel(*["Hi"] * 5)
        return serve(AGENT, model=model, settings={"database_url": url}, **options)

    return start


async def test_instances_that_start_together_migrate_once(postgres):
    name = postgres.new_database()
    stores = [PostgresThreadStore(postgres.url(name)) for _ in range(5)]

    async with AsyncExitStack() as stack:
        await asyncio.gather(*map(stack.enter_async_context, stores))

    assert postgres.sql("TABLE appkit.schema_version", name) == "1\n2"
    assert postgres.sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'", name) == "0"


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("postgresql://nobody:hunter2@127.0.0.1:{port}/postgres", "failed.*user and password"),
        ("postgresql://me:hunter2@127.0.0.1:1/postgres", "host and port.*server is running"),
        ("postgresql://me:hunter2/x#y@127.0.0.1:{port}/postgres", "percent-encode"),
        ("postgresql://postgres@127.0.0.1:{port}/postgres?keepalives=1", '"keepalives". Take it'),
        (
            "postgres://postgres:hunter2@127.0.0.1:{port}/missing",
            '"missing" does not exist. Create',
        ),
        ("postgresql://127.0.0.1:hunter2/postgres", "is not like postgresql://user"),
        ("mysql://me:hunter2@127.0.0.1/db", "must start with sqlite:/// or postgresql://"),
    ],
)
async def test_a_bad_url_is_explained_without_its_password(start, postgres, url, problem):
    with pytest.raises(ConfigError, match=problem) as raised:
        await start(url.format(port=postgres.port))

    assert "APPKIT_DATABASE_URL" in str(raised.value)
    assert "hunter2" not in str(raised.value)


async def test_a_database_that_cannot_hold_all_text_is_refused(start, postgres):
    postgres.sql("CREATE DATABASE latin ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")

    with pytest.raises(ConfigError, match="encoded as LATIN1"):
        await start(postgres.url("latin"))


async def test_runs_write_through_the_methods_of_a_subclass(start, database_url):
    class Redacting(PostgresThreadStore):
        async def add_messages(self, thread_id, user_id, messages):
            hidden = [replace(message, content="***") for message in messages]
            return await super().add_messages(thread_id, user_id, hidden)

    client = await start(thread_store=Redacting(database_url))

    chat = await client.ask("Hello")

    assert await lines(client, chat.thread_id) == ["user: Hello", "assistant: *** (completed)"]


async def test_databricks_apps_without_a_database_gives_both_ways_out(start, monkeypatch):
    monkeypatch.setenv("DATABRICKS_APP_NAME", "shop")

    with pytest.raises(ConfigError, match=r"Attach a Lakebase.*APPKIT_DATABASE_URL=sqlite"):
        await start()


class TestLakebase:
    @pytest.fixture
    def services(self, postgres):
        return [LakebaseService(postgres)]

    @pytest.fixture(autouse=True)
    def lakebase(self, services, workspace, monkeypatch):
        for name, value in services[0].environment.items():
            monkeypatch.setenv(name, value)
        return services[0]

    async def test_it_needs_no_setting_and_each_app_has_a_schema(
        self, start, lakebase, monkeypatch
    ):
        await (await start()).ask("From a laptop")
        monkeypatch.setenv("DATABRICKS_APP_NAME", "my-shop")
        await (await start()).as_user("ann").ask("From the app")

        assert lakebase.sql("SELECT title FROM appkit.threads") == "From a laptop"
        assert lakebase.sql("SELECT title FROM appkit_my_shop.threads") == "From the app"

    async def test_it_recovers_from_scaling_to_zero_with_a_new_token(self, start, lakebase):
        client = await start()
        first = await client.ask("One")
        assert len(lakebase.minted) == 1

        await asyncio.to_thread(lakebase.expire)
        await asyncio.to_thread(lakebase.disconnect)

        assert (await client.ask("Two", thread_id=first.thread_id)).status == "completed"
        assert len(set(lakebase.minted)) == 2

    async def test_a_schema_that_an_administrator_made_is_enough(self, start, lakebase):
        lakebase.sql(f"REVOKE CREATE ON DATABASE {lakebase.database} FROM {lakebase.role}")
        with pytest.raises(ConfigError, match=r"permission denied.*owns the schema appkit "):
            await start()

        lakebase.sql(f"CREATE SCHEMA appkit AUTHORIZATION {lakebase.role}")

        assert (await (await start()).ask("Hi")).status == "completed"

    @pytest.mark.parametrize("by_url", [False, True])
    async def test_a_query_tool_on_the_threads_database_stops_start_up(
        self, start, lakebase, postgres, by_url
    ):
        url = postgres.url(lakebase.database) if by_url else None

        with pytest.raises(ConfigError, match=r"expose_as_agent_tool.*APPKIT_DATABASE_URL"):
            await start(url, plugins=[Lakebase(expose_as_agent_tool=EXPOSED)])

    async def test_a_query_tool_that_is_off_or_elsewhere_does_not(self, start, database_url):
        off = await start(plugins=[Lakebase()])
        elsewhere = await start(database_url, plugins=[Lakebase(expose_as_agent_tool=EXPOSED)])

        assert [(await client.ask("Hi")).text for client in (off, elsewhere)] == ["Hi", "Hi"]
