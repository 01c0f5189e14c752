"""What we keep in PostgreSQL beside the threads, and how a database is brought up to date."""

from typing import TYPE_CHECKING

from appkit.core.errors import ConfigError
from appkit.stores.sql import CURRENT_VERSION, VERSION_TABLE, upgrade

if TYPE_CHECKING:
    from appkit.stores.postgres.database import Connection

# By schema version. A change here needs a new entry in `sql.MIGRATIONS`, if only an empty one.
LEDGER = {
    1: [
        # A row for each live run. The lowest `place` on a thread holds it, and the others wait.
        """CREATE TABLE leases (
            id TEXT PRIMARY KEY,
            instance TEXT NOT NULL,
            user_id TEXT NOT NULL,
            thread_id TEXT NOT NULL,
            response_id TEXT NOT NULL,
            agent TEXT NOT NULL,
            resumable BOOLEAN NOT NULL,
            expires_at TIMESTAMPTZ NOT NULL,
            place BIGINT GENERATED ALWAYS AS IDENTITY)""",
        "CREATE INDEX leases_by_thread ON leases (user_id, thread_id)",
        """CREATE VIEW runs AS SELECT *, expires_at > now() AS alive, EXISTS (
                SELECT FROM leases ahead WHERE ahead.user_id = leases.user_id
                AND ahead.thread_id = leases.thread_id AND ahead.place < leases.place) AS waiting
            FROM leases""",
        # `events` is a JSON array that ends with the run's event number `upto`, counting from 1.
        # Batches may overlap, so writing one again is harmless. The last has `ended_at`.
        """CREATE TABLE journal (
            run_id TEXT NOT NULL,
            upto INTEGER NOT NULL,
            user_id TEXT NOT NULL,
            events TEXT NOT NULL,
            ended_at TIMESTAMPTZ,
            epilogue BOOLEAN NOT NULL DEFAULT false,
            PRIMARY KEY (run_id, upto))""",
        "CREATE INDEX journal_by_end ON journal (ended_at) WHERE ended_at IS NOT NULL",
        # What one instance asks of another's run: to stop, or to settle an approval.
        """CREATE TABLE requests (
            id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            instance TEXT NOT NULL,
            run_id TEXT NOT NULL,
            action TEXT NOT NULL,
            approval_id TEXT,
            taken BOOLEAN NOT NULL DEFAULT false,
            verdict BOOLEAN,
            asked_at TIMESTAMPTZ NOT NULL DEFAULT now())""",
        "CREATE INDEX requests_open ON requests (instance) WHERE verdict IS NULL",
        # A function, so that the user's lock is never held while we wait for a client.
        """CREATE FUNCTION claim(
            new_id TEXT, holder TEXT, who TEXT, thread TEXT, response TEXT, agent TEXT,
            resumable BOOLEAN, interrupts BOOLEAN, slots INTEGER, seconds FLOAT8
        ) RETURNS TEXT LANGUAGE plpgsql AS $$
        DECLARE
            busy BOOLEAN;
            others BIGINT;
        BEGIN
            -- The run's first write makes this durable, or finds that it was lost.
            SET LOCAL synchronous_commit = off;
            PERFORM pg_advisory_xact_lock(hashtextextended(who, 0));
            SELECT COALESCE(bool_or(thread_id = thread), false),
                count(DISTINCT thread_id) FILTER (WHERE thread_id <> thread AND expires_at > now())
            INTO busy, others FROM leases WHERE user_id = who;
            IF busy AND NOT interrupts THEN RETURN 'moved'; END IF;
            IF others >= slots THEN RETURN 'full'; END IF;
            IF busy THEN
                INSERT INTO requests (instance, run_id, action) SELECT instance, id, 'interrupted'
                FROM leases WHERE user_id = who AND thread_id = thread;
            END IF;
            INSERT INTO leases VALUES (new_id, holder, who, thread, response, agent, resumable,
                now() + make_interval(secs => seconds));
            RETURN CASE WHEN busy THEN 'waiting' ELSE 'held' END;
        END $$""",
        # A transaction in one round trip. Each row is a statement and up to five values, all text.
        """CREATE FUNCTION execute_all(statements TEXT[][]) RETURNS BIGINT[] LANGUAGE plpgsql AS $$
        DECLARE
            s TEXT[];
            changed BIGINT;
            counts BIGINT[];
        BEGIN
            FOREACH s SLICE 1 IN ARRAY statements LOOP
                EXECUTE s[1] USING s[2], s[3], s[4], s[5], s[6];
                GET DIAGNOSTICS changed = ROW_COUNT;
                counts := counts || changed;
            END LOOP;
            RETURN counts;
        END $$""",
        # Any role can read a comment, so this tells the database from others under any address.
        """DO $$ BEGIN
            EXECUTE format('COMMENT ON TABLE threads IS %L', 'appkit ' || gen_random_uuid());
        END $$""",
    ],
}
MARK = "SELECT obj_description('threads'::regclass, 'pg_class')"
HAS_MARK = "SELECT EXISTS (SELECT FROM pg_description WHERE description = $1)"


async def migrate(connection: "Connection", schema: str) -> None:
    """Call it in a transaction."""
    encoding = await connection.fetchval("SHOW server_encoding")
    if encoding != "UTF8":
        raise ConfigError(f"The thread database is encoded as {encoding}. Create one in UTF8.")
    await connection.execute("SELECT pg_advisory_xact_lock(hashtext($1), 0)", schema)
    # IF NOT EXISTS would need the right to create it, even where an administrator already has.
    if not await connection.fetchval("SELECT true FROM pg_namespace WHERE nspname = $1", schema):
        await connection.execute(f"CREATE SCHEMA {schema}")
    await connection.execute(VERSION_TABLE)
    for sql in upgrade(await connection.fetchval(CURRENT_VERSION), LEDGER):
        await connection.execute(sql)
