"""Files that users send: what is refused, who can fetch them, and when they go."""

import asyncio
import random
from io import BytesIO

import aiohttp
import pytest

from appkit import Limits, MemoryThreadStore, ToolContext, create_agent, tool
from appkit.client import ApiError
from appkit.core.files import CHUNK_BYTES, MAX_FILE_BYTES
from appkit.stores import files, sqlite, timing
from appkit.testing import ScriptedModel, call
from tests.support import sample_files
from tests.support.postgres import eventually
from tests.support.restarts import shut_down

CSV = "sales.csv", b"city,euros\nOslo,4711\n"
LARGE = "blob.bin", b"\0" + random.Random(1).randbytes(12 * CHUNK_BYTES)
TABLES = "files", "file_chunks", "thread_files"


@tool
async def receipt(ctx: ToolContext) -> str:
    ctx.attach("receipt.txt", b"paid 4711")
    return "done"


@pytest.fixture
def start(serve):
    def app(*replies, ephemeral=False, url=None, **options):
        model = ScriptedModel(*replies, *["OK"] * 5)
        agent = create_agent(instructions="", model=model, tools=[receipt], ephemeral=ephemeral)
        return serve(agent, settings=url and {"database_url": url}, **options)

    return app


@pytest.fixture
def rows(database):
    """The number of rows in each of `TABLES`."""

    def count():
        return [int(database.sql(f"SELECT count(*) FROM {table}")) for table in TABLES]

    return lambda: asyncio.to_thread(count)


@pytest.fixture
def swept(monkeypatch):
    """Is set when a file has been deleted."""
    event, delete = asyncio.Event(), files.FileStore._delete

    async def watched(*arguments):
        await delete(*arguments)
        event.set()

    monkeypatch.setattr(files.FileStore, "_delete", watched)
    return event


async def fetch(client, file):
    return b"".join([chunk async for chunk in client.download(file.id)])


def form(name, data, kind=None, field="file"):
    fields = aiohttp.FormData(quote_fields=False)
    fields.add_field(field, BytesIO(data), filename=name, content_type=kind)
    return fields


def gone():
    return pytest.raises(ApiError, match=r"HTTP 404: The file .* was not found")


@pytest.mark.parametrize("own_store", [False, True])
async def test_a_file_outlives_its_instance_and_goes_with_its_thread(
    start, database, rows, own_store
):
    options = {"url": database.url} | ({"thread_store": MemoryThreadStore()} if own_store else {})
    first = await start(**options)
    sizes = 1, CHUNK_BYTES, CHUNK_BYTES + 1, len(LARGE[1])
    sent = {await first.upload(("a.bin", LARGE[1][:size])): LARGE[1][:size] for size in sizes}
    await shut_down(first)

    client = await start(call("receipt"), **options)
    chat = await client.ask(files=[*sent])
    thread = await client.thread(chat.thread_id)

    assert thread["title"] == "a.bin, a.bin, a.bin, a.bin"
    assert [file["size"] for file in thread["messages"][0]["files"]] == [*sizes]
    assert {file: await fetch(client, file) for file in sent} == sent
    assert [await file.read() for file in chat.files] == [b"paid 4711"]
    assert await rows() == [5, 18, 5]

    await client.request("DELETE", f"threads/{chat.thread_id}")

    assert await rows() == [0, 0, 0]
    with gone():
        await fetch(client, chat.files[0])


async def test_only_the_owner_can_fetch_attach_or_delete_a_file(start):
    client = await start()
    ann, bob = client.as_user("ann"), client.as_user("bob")
    file = await ann.upload(CSV)

    for attempt in (
        fetch(bob, file),
        bob.ask(files=[file]),
        bob.request("DELETE", f"files/{file.id}"),
    ):
        with gone():
            await attempt
    assert await fetch(ann, file) == CSV[1]


async def test_an_upload_can_be_withdrawn_until_it_is_sent(start):
    client = await start()
    kept, dropped = await client.upload(CSV), await client.upload(CSV)
    await client.ask("Hi", files=[kept])

    assert await client.request("DELETE", f"files/{dropped.id}") == {"deleted": True}
    with gone():
        await fetch(client, dropped)
    with pytest.raises(ApiError, match=r"HTTP 409: 'sales.csv' is part of a thread"):
        await client.request("DELETE", f"files/{kept.id}")


async def test_an_upload_that_is_never_sent_expires(start, database, rows, swept, monkeypatch):
    monkeypatch.setattr(timing, "UNSENT_SECONDS", 1.5)
    first = await start(url=database.url)
    await first.ask("Hi", files=[sent := await first.upload(CSV)])
    unsent = await first.upload(CSV)
    await shut_down(first)
    client = await start(url=database.url)

    await swept.wait()

    assert await rows() == [1, 1, 1]
    assert await fetch(client, sent) == CSV[1]
    with gone():
        await client.ask("Hi", files=[unsent])


async def test_a_branch_keeps_the_files_of_the_thread_that_it_left(start, database, rows):
    client = await start(url=database.url)
    chat = await client.ask("Hi", files=[file := await client.upload(CSV)])
    await client.ask("Go on.", thread_id=chat.thread_id)
    body = {"input": "Or else?", "previous_response_id": chat.response_id}
    branch = (await client.request("POST", "responses", json=body))["id"].split("_")[1]

    await client.request("DELETE", f"threads/{chat.thread_id}")
    assert await fetch(client, file) == CSV[1]

    await client.request("DELETE", f"threads/{branch}")
    assert await rows() == [0, 0, 0]


async def branch_from(client, chat):
    body = {"input": "Or else?", "previous_response_id": chat.response_id}
    await client.request("POST", "responses", json=body)


@pytest.mark.parametrize("method", ["create", "add_messages"])
async def test_a_thread_in_a_users_own_store_shares_a_file_from_the_moment_that_it_names_it(
    start, database, method
):
    store, has_stored, has_died = MemoryThreadStore(), asyncio.Event(), asyncio.Event()
    client = await start(url=database.url, thread_store=store)
    chat = await client.ask("Hi", files=[file := await client.upload(CSV)])
    await client.ask("Go on.", thread_id=chat.thread_id)
    other, write = await client.ask("Hi"), getattr(store, method)

    async def last_before_a_crash(*arguments):
        stored = await write(*arguments)
        has_stored.set()
        await has_died.wait()
        return stored

    setattr(store, method, last_before_a_crash)
    sharing = asyncio.create_task(
        branch_from(client, chat)
        if method == "create"
        else client.ask(files=[file], thread_id=other.thread_id)
    )
    await has_stored.wait()
    await client.request("DELETE", f"threads/{chat.thread_id}")
    has_died.set()
    await sharing

    assert await fetch(client, file) == CSV[1]


async def test_a_branch_that_a_users_own_store_refused_keeps_no_file(start, database, rows):
    client = await start(url=database.url, thread_store=(store := MemoryThreadStore()))
    chat = await client.ask("Hi", files=[CSV])
    await client.ask("Go on.", thread_id=chat.thread_id)

    async def refuse(thread):
        raise ConnectionError

    store.create = refuse
    with pytest.raises(ApiError):
        await branch_from(client, chat)
    await client.request("DELETE", f"threads/{chat.thread_id}")

    assert await rows() == [0, 0, 0]


async def test_files_go_with_their_user(start, database, rows):
    client = await start(url=database.url, admins=["boss"])
    ann = client.as_user("ann")
    await ann.ask("Hi", files=[CSV])
    await ann.upload(CSV)
    others = await client.upload(CSV)

    await client.as_user("boss").request("DELETE", "users/ann")

    assert await rows() == [1, 1, 0]
    assert await fetch(client, others) == CSV[1]


async def test_files_go_with_a_thread_that_is_too_old(start, database, rows, swept):
    first = await start(url=database.url)
    await first.ask("Hi", files=[CSV])
    await shut_down(first)
    await asyncio.to_thread(
        database.sql, "UPDATE threads SET updated_at = '2001-01-01T00:00:00.000Z'"
    )

    await start(url=database.url, retention_days=30)
    await swept.wait()

    assert await rows() == [0, 0, 0]


async def test_files_count_towards_the_cap_on_all_instances_together(start, database, rows):
    limits = Limits(max_stored_bytes_per_user=int(len(LARGE[1]) * 1.5))
    one, other = [await start(url=database.url, limits=limits) for _ in range(2)]
    chat = await one.ask("Hi", files=[LARGE])

    with pytest.raises(ApiError, match=r"HTTP 413: Your threads have reached .* files included"):
        await other.upload(LARGE)
    assert await rows() == [1, 13, 1]
    await other.as_user("ann").upload(LARGE)

    await one.request("DELETE", f"threads/{chat.thread_id}")
    await other.upload(LARGE)


async def test_a_thread_that_went_behind_our_back_frees_its_files_at_the_cap(start):
    limits = Limits(max_stored_bytes_per_user=int(len(LARGE[1]) * 1.5))
    client = await start(thread_store=(store := MemoryThreadStore()), limits=limits)
    chat = await client.ask("Hi", files=[old := await client.upload(LARGE)])
    await store.delete(chat.thread_id, "local")

    assert await fetch(client, await client.upload(LARGE)) == LARGE[1]
    with gone():
        await fetch(client, old)


async def test_an_ephemeral_run_leaves_no_file_in_any_table(start, database, rows):
    client = await start(call("receipt"), ephemeral=True, url=database.url)

    chat = await client.ask("Hi", files=[CSV])

    assert await rows() == [0, 0, 0]
    assert await chat.files[0].read() == b"paid 4711"
    with gone():
        await fetch(client.as_user("bob"), chat.files[0])


async def test_the_user_with_most_in_memory_gives_way(start, monkeypatch):
    monkeypatch.setattr(files, "MAX_LENT_BYTES", 3500)
    client = await start(*[call("receipt"), "OK"] * 4, ephemeral=True)
    made = [(await client.as_user(user).ask("Hi")).files[0] for user in ("ann", *["bob"] * 3)]

    assert await made[0].read() == await made[3].read() == b"paid 4711"
    with gone():
        await made[1].read()


async def test_a_file_that_is_only_in_memory_can_be_withdrawn(start):
    client = await start(call("receipt"), ephemeral=True)
    [file] = (await client.ask("Hi")).files

    await client.request("DELETE", f"files/{file.id}")

    with gone():
        await file.read()


async def test_a_file_does_not_expire_from_a_thread_that_never_came_to_hold_it(
    start, database, swept, monkeypatch
):
    class Interrupted(MemoryThreadStore):
        async def create(self, thread):
            await super().create(thread)
            raise ConnectionError

    client = await start(url=database.url, thread_store=Interrupted())
    sent, unsent = await client.upload(CSV), await client.upload(CSV)
    with pytest.raises(ApiError):
        await client.ask(files=[sent])

    later = files.now_ms() + round(timing.UNSENT_SECONDS * 1000)
    monkeypatch.setattr(files, "now_ms", lambda: later)
    client.app.agents.supervisor.ledger.files.sweeping.within(0)
    await swept.wait()

    assert await fetch(client, sent) == CSV[1]
    with gone():
        await fetch(client, unsent)


async def test_a_file_that_is_sent_while_its_thread_is_deleted_goes_with_it(start, database, rows):
    class Slow(MemoryThreadStore):
        async def delete(self, thread_id, user_id):
            await client.ask(files=[CSV], thread_id=thread_id)
            return await super().delete(thread_id, user_id)

    client = await start(url=database.url, thread_store=Slow())

    await client.request("DELETE", f"threads/{(await client.ask('Hi')).thread_id}")

    assert await rows() == [0, 0, 0]


async def test_large_files_take_turns_at_the_database_and_small_ones_pass_them(start, monkeypatch):
    client = await start(call("receipt"))
    large, database = await client.upload(LARGE), client.app.agents.supervisor.ledger.database
    waiting, is_full, free = [], asyncio.Event(), asyncio.Event()

    def held(method, is_large):
        async def perform(*arguments):
            if is_large(arguments):
                waiting.append(method.__name__)
                if len(waiting) == 2:
                    is_full.set()
                await free.wait()
            return await method(*arguments)

        monkeypatch.setattr(database, method.__name__, perform)

    held(database.read, lambda given: "file_chunks" in given[0] and large.id in given)
    held(database.write_large, lambda given: len(repr(given)) > CHUNK_BYTES)
    transfers = asyncio.gather(
        *(fetch(client, large) for _ in range(3)), *(client.upload(LARGE) for _ in range(3))
    )
    await is_full.wait()

    [small] = (await client.ask("Hi")).files
    assert await small.read() == b"paid 4711"
    assert sorted(waiting) == ["read", "write_large"]
    free.set()
    await transfers


async def test_requests_for_files_ask_two_at_a_time_unless_the_database_hangs(start, monkeypatch):
    client = await start()
    file, database = await client.upload(CSV), client.app.agents.supervisor.ledger.database
    store, read = client.app.agents.supervisor.ledger.files, database.read
    asking, most, all_ask = 0, 0, asyncio.Barrier(9)

    async def counted(sql, *values):
        nonlocal asking, most
        asking += file.id in values
        most = max(most, asking)
        found = await read(sql, *values)
        asking -= file.id in values
        return found

    async def hanging(sql, *values):
        if file.id in values:
            await all_ask.wait()
        return await read(sql, *values)

    monkeypatch.setattr(database, "read", counted)
    await asyncio.gather(*(store.get("someone", file.id) for _ in range(9)))
    assert most == 2

    monkeypatch.setattr(database, "read", hanging)
    monkeypatch.setattr(files, "SMALL_WAIT_SECONDS", 0.01)
    async with asyncio.timeout(10):
        await asyncio.gather(*(store.get("someone", file.id) for _ in range(9)))


async def test_postgresql_vacuums_what_a_deleted_file_took(start, database_url, monkeypatch):
    monkeypatch.setattr(files, "RECLAIM_SECONDS", 0)
    client = await start(url=database_url)
    database = client.app.agents.supervisor.ledger.database
    # Only a vacuum counts a table's pages, and it finds them all visible once no dead row is left.
    pages = """SELECT sum(bytes.relallvisible), sum(bytes.reltuples) FROM pg_class part
        JOIN pg_class bytes ON bytes.oid = part.reltoastrelid AND bytes.relpages > 0
        WHERE part.relname LIKE 'file_chunks_%'"""

    async def is_free():
        [[free_pages, rows]] = await database.read(pages)
        return rows == 0 and free_pages * 8192 > len(LARGE[1])

    file = await client.upload(LARGE)
    assert not await is_free()

    await client.request("DELETE", f"files/{file.id}")

    await asyncio.wait_for(eventually(is_free), 20)


async def test_a_large_file_does_not_pile_up_in_sqlites_log_for_another_commit_to_copy(
    start, tmp_path
):
    client = await start(url=f"sqlite:///{tmp_path}/threads.db")

    file = await client.upload(("a.bin", LARGE[1] * 2))
    await client.request("DELETE", f"files/{file.id}")

    assert (tmp_path / "threads.db-wal").stat().st_size < 3 * sqlite.CHECKPOINT_BYTES


REFUSED = {
    "empty.txt": (lambda: b"", 400, "is empty"),
    "huge.bin": (lambda: bytes(MAX_FILE_BYTES + 1), 413, "is over the limit of 25 MiB"),
    "page.png": (lambda: b"<html><script>alert(1)</script>", 400, "is not a PNG, JPEG"),
    "page.pdf": (lambda: b"<html>", 400, "is not a PDF"),
    "sheet.csv": (sample_files.workbook, 400, "is not text"),
    "cut.png": (lambda: sample_files.noise(64, 64)[:5000], 400, "is damaged"),
    "large.png": (lambda: sample_files.noise(2000, 1500)[:-5000], 400, "is damaged"),
    "cut.pdf": (lambda: sample_files.pdf("Hi")[:100], 400, "is damaged"),
    "locked.pdf": (lambda: sample_files.pdf("Hi", password="x"), 400, "is locked with a password"),
    "bomb.png": (sample_files.png_bomb, 413, "has 40,000 by 40,000 pixels"),
    "bomb.pdf": (
        lambda: sample_files.pdf(sample_files.deflated(b" ", 4000)),
        413,
        "takes far more memory",
    ),
    "bomb.xlsx": (lambda: sample_files.workbook(2_000_000_000), 413, "unpacks to over 1 GiB"),
    "bomb.xlsm": (lambda: sample_files.workbook(2_000_000_000), 413, "unpacks to over 1 GiB"),
    "bomb.tgz": (lambda: sample_files.deflated(b"\0", 4000, 31), 413, "unpacks to over 1 GiB"),
}


@pytest.mark.parametrize("name", REFUSED)
async def test_a_bad_file_is_refused_and_leaves_nothing(start, http, name):
    client, (make, status, why) = await start(), REFUSED[name]

    reply = await http.post(client.url / "api/agents/files", data=form(name, make()))

    assert (reply.status, f"'{name}' {why}" in (text := await reply.text())) == (status, True), text
    ledger = client.app.agents.supervisor.ledger
    left = "SELECT (SELECT count(*) FROM files), COALESCE(sum(bytes), 0) FROM stored_bytes"
    assert await ledger.database.read(left) == [(0, 0)]


@pytest.mark.filterwarnings("ignore::aiohttp.BadContentDispositionParam")
async def test_a_name_that_is_given_twice_is_no_fault_of_the_server(start, http):
    head = b'Content-Disposition: form-data; name="file"; filename*=a; filename*0="a.txt"'
    data, as_x = b"--x\r\n%b\r\n\r\nHi\r\n--x--\r\n" % head, "multipart/form-data; boundary=x"

    url = (await start()).url / "api/agents/files"
    reply = await http.post(url, data=data, headers={"Content-Type": as_x})

    assert reply.status in (200, 400)  # newer Pythons can read it


@pytest.mark.filterwarnings("ignore::aiohttp.BadContentDispositionParam")
async def test_a_bad_form_is_refused(start, http):
    client = await start()
    url, two = client.url / "api/agents/files", form(*CSV)
    two.add_field("file", CSV[1], filename=CSV[0])
    cut = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.txt"\r\n\r\nthe sta'
    as_x = {"headers": {"Content-Type": "multipart/form-data; boundary=x"}}
    encoded = cut.replace(b"\r\n\r\n", b"\r\nContent-Transfer-Encoding: base64\r\n\r\n")
    charset = cut.replace(b'"file"', b'"_charset_"') + b"rt" * 50

    for status, why, options in [
        (415, "as multipart/form-data", {"data": CSV[1]}),
        (400, "in the field `file`", {"data": form(*CSV, field="upload")}),
        (400, "write -F file=@NAME", {"data": cut.replace(b'; filename="a.txt"', b""), **as_x}),
        (400, "each file in a request of its own", {"data": two}),
        (400, "ends early", {"data": cut, **as_x}),
        (400, "no transfer encoding", {"data": encoded + b"\r\n--x--\r\n", **as_x}),
        (400, "malformed", {"data": charset + b"\r\n--x--\r\n", **as_x}),
        (400, "malformed", {"data": cut, "headers": {"Content-Type": "multipart/form-data"}}),
        (403, "another site", {"data": form(*CSV), "headers": {"Sec-Fetch-Site": "same-site"}}),
    ]:
        reply = await http.post(url, **options)
        assert (reply.status, why in (text := await reply.text())) == (status, True), text
    with pytest.raises(ApiError, match=r"HTTP 400: attachments: .* length <= 10"):
        await client.ask("Hi", files=[await client.upload(CSV)] * 11)


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("files", "multipart/form-data"),
        ("chat", "Application/JSON"),
        ("responses", "application/json"),
    ],
)
async def test_a_type_with_a_broken_parameter_is_no_crash(start, http, path, kind):
    url, headers = (await start()).url / "api/agents" / path, {"Content-Type": f"{kind}; bo*"}

    assert (await http.post(url, data=b"{", headers=headers)).status == 400


async def test_an_upload_that_breaks_off_leaves_nothing(start, http, swept):
    client = await start()

    async def body():
        yield b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.bin"\r\n\r\n'
        for _ in range(5):  # more than the sockets hold, so a part is stored by the end
            yield LARGE[1]
        raise OSError

    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    with pytest.raises(aiohttp.ClientError):
        await http.post(client.url / "api/agents/files", data=body(), headers=headers)
    await swept.wait()

    database = client.app.agents.supervisor.ledger.database
    assert await database.read("SELECT count(*) FROM file_chunks") == [(0,)]


@pytest.mark.parametrize(
    ("name", "data", "declared", "stored", "served"),
    [
        ("a.csv", b"a,b", "application/vnd.ms-excel", "text/csv", "text/csv"),
        ("a.sql", b"SELECT 1", "application/octet-stream", "text/plain", "text/plain"),
        ("a.txt", b"one stray \0 byte", "text/plain", "text/plain", "text/plain"),
        ("hive.txt", b"a\x01b\x02c\n" * 9, "text/plain", "text/plain", "text/plain"),
        ("a.jpg", sample_files.png(), "image/jpeg", "image/png", "image/png"),
        ("a.html", b"<script>", "text/html", "text/html", "application/octet-stream"),
        ("a.svg", b"<svg onload=x>", "image/svg+xml", "image/svg+xml", "application/octet-stream"),
        ("a.js", b"alert(1)", "text/javascript", "text/javascript", "application/octet-stream"),
    ],
)
async def test_no_download_can_run_as_a_page(start, http, name, data, declared, stored, served):
    url = (await start()).url / "api/agents/files"

    file = await (await http.post(url, data=form(name, data, declared))).json()
    reply = await http.get(url / file["id"])

    assert file == {"id": file["id"], "name": name, "mediaType": stored, "size": len(data)}
    assert (reply.headers["Content-Type"], await reply.read()) == (served, data)
    assert reply.content_disposition.type == "attachment"
    assert reply.headers["X-Content-Type-Options"] == "nosniff"
    assert "sandbox" in reply.headers["Content-Security-Policy"]


@pytest.mark.filterwarnings("ignore::aiohttp.BadContentDispositionHeader")
@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("Umsa\u0308tze 2026; 東京.csv", "Umsätze 2026; 東京.csv"),
        ("a;b;c.csv", "a;b;c.csv"),
        ("../../etc/passwd", "passwd"),
        ("C:\\Users\\ann\\a.txt", "a.txt"),
        ('say "hi".txt', 'say "hi".txt'),
        ("photo\u202egnp.exe", "photognp.exe"),
        ("..", "file"),
        ("x" * 300 + ".txt", "x" * 179 + "…" + "x" * 16 + ".txt"),
    ],
)
async def test_a_name_is_kept_as_one_plain_line(start, http, given, kept):
    url = (await start()).url / "api/agents/files"

    file = await (await http.post(url, data=form(given, b"text"))).json()

    assert file["name"] == (await http.get(url / file["id"])).content_disposition.filename == kept
