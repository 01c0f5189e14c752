"""The tables, and how a database is brought up to date. Never edit a version that is released.

A process of the version before may still be running during a deploy, so each migration leaves that
version's statements working.
"""

from typing import Literal

from appkit.errors import ConfigError

Engine = Literal["sqlite", "postgres"]

VERSION_TABLE = "CREATE TABLE IF NOT EXISTS schema_version (version INTEGER PRIMARY KEY)"
CURRENT_VERSION = "SELECT COALESCE(MAX(version), 0) FROM schema_version"
MAX_VALUES = 12  # of one statement in a write
UNMET = "AK001"  # the SQLSTATE with which PostgreSQL refuses a `must`


def _steps(table: str) -> str:
    """A step is the JSON array of messages that were written together."""
    return f"""CREATE TABLE {table} (
        thread_id TEXT NOT NULL REFERENCES threads ON DELETE CASCADE,
        position INTEGER NOT NULL,
        messages TEXT NOT NULL,
        PRIMARY KEY (thread_id, position))"""


_THREADS = [
    """CREATE TABLE threads (
        id TEXT PRIMARY KEY,
        user_id TEXT NOT NULL,
        title TEXT NOT NULL,
        created_at TEXT NOT NULL,
        updated_at TEXT NOT NULL,
        steps INTEGER NOT NULL)""",
    "CREATE INDEX threads_by_user ON threads (user_id, updated_at, id)",
    _steps("steps"),
]

_RUNS_VIEW = """CREATE VIEW runs AS SELECT *, expires_at > now() AS alive, EXISTS (
        SELECT FROM leases ahead WHERE ahead.user_id = leases.user_id
        AND ahead.thread_id = leases.thread_id AND ahead.place < leases.place) AS waiting
    FROM leases"""

_POSTGRES_1 = [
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
    _RUNS_VIEW,
    """CREATE TABLE journal (
        run_id TEXT NOT NULL,
        upto INTEGER NOT NULL,
        user_id TEXT NOT NULL,
        events TEXT NOT NULL,
        ended_at TIMESTAMPTZ,
        epilogue BOOLEAN NOT NULL DEFAULT false,
        PRIMARY KEY (run_id, upto))""",
    "CREATE INDEX journal_by_end ON journal (ended_at) WHERE ended_at IS NOT NULL",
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
]

# SQLite had no ledger in version 1. These are the tables as PostgreSQL had them.
_SQLITE_2 = [
    """CREATE TABLE ledger (
        place INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        instance TEXT NOT NULL,
        user_id TEXT NOT NULL,
        thread_id TEXT NOT NULL,
        response_id TEXT NOT NULL,
        agent TEXT NOT NULL,
        resumable BOOLEAN NOT NULL,
        expires_at REAL)""",
    "CREATE INDEX leases_by_thread ON ledger (user_id, thread_id)",
    """CREATE TABLE journal (
        run_id TEXT NOT NULL,
        upto INTEGER NOT NULL,
        user_id TEXT NOT NULL,
        events TEXT NOT NULL,
        ended_at REAL,
        PRIMARY KEY (run_id, upto))""",
    "CREATE INDEX journal_by_end ON journal (ended_at) WHERE ended_at IS NOT NULL",
    """CREATE TABLE requests (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        instance TEXT NOT NULL,
        run_id TEXT NOT NULL,
        action TEXT NOT NULL,
        approval_id TEXT,
        taken BOOLEAN NOT NULL DEFAULT false,
        verdict BOOLEAN,
        asked_at REAL NOT NULL)""",
]

_BOTH_2 = [
    _steps("asides"),  # apart from `steps`, where version 1 would take them for conversation
    "ALTER TABLE ledger ADD state TEXT NOT NULL DEFAULT 'running'",
    "ALTER TABLE ledger ADD durable BOOLEAN NOT NULL DEFAULT false",
    "ALTER TABLE ledger ADD mark TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE ledger ADD deaths INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE ledger ADD slots INTEGER NOT NULL DEFAULT 1",
    "ALTER TABLE ledger ADD wake_at BIGINT NOT NULL DEFAULT 0",
    "CREATE INDEX ledger_by_wake ON ledger (wake_at)",
    "ALTER TABLE journal ADD thread_id TEXT",
    "ALTER TABLE requests ADD ticket TEXT",
    "ALTER TABLE requests ADD sender TEXT",
    "ALTER TABLE requests ADD reason TEXT",
    "ALTER TABLE requests ADD args TEXT",
    "ALTER TABLE requests ADD refusal TEXT",
    """CREATE TABLE idempotency_keys (
        user_id TEXT NOT NULL,
        key_hash TEXT NOT NULL,
        body_hash TEXT NOT NULL,
        run_id TEXT NOT NULL,
        thread_id TEXT NOT NULL,
        agent TEXT NOT NULL,
        expires_at BIGINT NOT NULL,
        PRIMARY KEY (user_id, key_hash))""",
    "CREATE TABLE stored_bytes (user_id TEXT PRIMARY KEY, bytes BIGINT NOT NULL)",
    "CREATE INDEX idempotency_keys_by_end ON idempotency_keys (expires_at)",
    # An open request for approval has a row for each principal who may decide it.
    """CREATE TABLE approvals (
        run_id TEXT NOT NULL,
        id TEXT NOT NULL,
        principal TEXT NOT NULL,
        user_id TEXT NOT NULL,
        expires_at BIGINT NOT NULL,
        bytes INTEGER NOT NULL,
        request TEXT NOT NULL,
        PRIMARY KEY (run_id, id, principal))""",
    "CREATE INDEX approvals_by_principal ON approvals (principal, id)",
    """CREATE TABLE audit (
        id TEXT PRIMARY KEY,
        at TEXT NOT NULL,
        call_id TEXT NOT NULL,
        bytes INTEGER NOT NULL,
        entry TEXT NOT NULL)""",
    "CREATE INDEX audit_by_time ON audit (at, id)",
    # Arguments may take megabytes, so a call's entries share one copy, which is never rewritten.
    """CREATE TABLE audit_arguments (
        call_id TEXT PRIMARY KEY,
        bytes INTEGER NOT NULL,
        arguments TEXT NOT NULL)""",
    """CREATE TABLE usage (
        user_id TEXT NOT NULL,
        day TEXT NOT NULL,
        agent TEXT NOT NULL,
        runs BIGINT NOT NULL,
        input_tokens BIGINT NOT NULL,
        output_tokens BIGINT NOT NULL,
        PRIMARY KEY (user_id, day, agent))""",
    "CREATE INDEX usage_by_day ON usage (day)",
    """CREATE TABLE feedback (
        user_id TEXT NOT NULL,
        thread_id TEXT NOT NULL,
        response_id TEXT NOT NULL,
        vote TEXT NOT NULL,
        assessment_id TEXT,
        PRIMARY KEY (user_id, thread_id, response_id))""",
    """CREATE TABLE memories (
        user_id TEXT NOT NULL,
        id TEXT NOT NULL,
        text TEXT NOT NULL,
        created_at TEXT NOT NULL,
        PRIMARY KEY (user_id, id))""",
    """CREATE TABLE files (
        id TEXT PRIMARY KEY,
        user_id TEXT NOT NULL,
        name TEXT NOT NULL,
        media_type TEXT NOT NULL,
        size BIGINT,
        recipe TEXT,
        weight BIGINT NOT NULL DEFAULT 0,
        whole BOOLEAN NOT NULL DEFAULT false,
        expires_at BIGINT)""",
    "CREATE INDEX files_by_user ON files (user_id)",
    "CREATE INDEX files_by_end ON files (expires_at) WHERE expires_at IS NOT NULL",
    # A branch shares the files of the thread that it came from.
    """CREATE TABLE thread_files (
        user_id TEXT NOT NULL,
        thread_id TEXT NOT NULL,
        file_id TEXT NOT NULL REFERENCES files ON DELETE CASCADE,
        PRIMARY KEY (user_id, thread_id, file_id))""",
    "CREATE INDEX thread_files_by_file ON thread_files (file_id)",
]


def _errands(time_type: str) -> list[str]:
    table = f"""CREATE TABLE errands (
        id TEXT PRIMARY KEY,
        kind TEXT NOT NULL,
        user_id TEXT NOT NULL,
        thread_id TEXT NOT NULL,
        since BIGINT NOT NULL,
        version INTEGER NOT NULL DEFAULT 0,
        deaths INTEGER NOT NULL DEFAULT 0,
        wake_at BIGINT NOT NULL DEFAULT 0,
        instance TEXT NOT NULL DEFAULT '',
        expires_at {time_type},
        details TEXT NOT NULL,
        content TEXT)"""
    return [table, "CREATE INDEX errands_by_wake ON errands (wake_at)"]


_CHUNKS = """CREATE TABLE file_chunks (
    file_id TEXT NOT NULL REFERENCES files ON DELETE CASCADE,
    position INTEGER NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (file_id, position))"""

# A checkpoint flushes each table to disk in one go, and all commits wait behind that. With all
# files in a single table, that takes as long as writing the whole of `shared_buffers`.
_PARTS = 32
# `Postgres.reclaim` vacuums them. Autovacuum steps in only once a part has 500 MB of dead rows.
_LATE_AUTOVACUUM = """toast.autovacuum_vacuum_threshold = 250000,
    toast.autovacuum_vacuum_insert_threshold = -1"""
_POSTGRES_CHUNKS = [
    f"{_CHUNKS} PARTITION BY HASH (file_id)",
    "ALTER TABLE file_chunks ALTER data SET STORAGE EXTERNAL",  # most files are compressed already
    *(
        f"""CREATE TABLE file_chunks_{part} PARTITION OF file_chunks
        FOR VALUES WITH (MODULUS {_PARTS}, REMAINDER {part}) WITH ({_LATE_AUTOVACUUM})"""
        for part in range(_PARTS)
    ),
]

_POSTGRES_2 = [
    # Running instances lock these in any order, so step back before that can be a deadlock.
    """DO $$ BEGIN
        SET LOCAL lock_timeout = 200;
        LOOP BEGIN
            LOCK runs, leases, journal, requests, threads;
            RETURN;
        EXCEPTION WHEN lock_not_available THEN PERFORM pg_sleep(0.05);
        END; END LOOP;
    END $$""",
    "DROP VIEW runs",
    "ALTER TABLE leases RENAME TO ledger",
    *_BOTH_2,
    *_errands("TIMESTAMPTZ"),
    *_POSTGRES_CHUNKS,
    # Version 1 holds threads through these views. It would end a run that we can take up again,
    # and wait for ever behind one that is waiting, so it sees neither.
    """CREATE VIEW leases AS
        SELECT id, instance, user_id, thread_id, response_id, agent, resumable, expires_at, place
        FROM ledger WHERE instance <> '' AND (expires_at > now() OR NOT durable)""",
    _RUNS_VIEW,
    # A transaction in one round trip. Each row is a statement, whether it must find a row, and
    # its values. One value of them all may be bytes, which follows the others as `data`.
    f"""CREATE FUNCTION transact(statements TEXT[][], data BYTEA)
    RETURNS VOID LANGUAGE plpgsql AS $$
    DECLARE
        s TEXT[];
        touched BIGINT;
        number INTEGER := 0;
    BEGIN
        FOREACH s SLICE 1 IN ARRAY statements LOOP
            EXECUTE s[1] USING {", ".join(f"s[{3 + n}]" for n in range(MAX_VALUES))}, data;
            GET DIAGNOSTICS touched = ROW_COUNT;
            IF touched = 0 AND s[2]::boolean THEN
                RAISE USING ERRCODE = '{UNMET}', MESSAGE = number;
            END IF;
            number := number + 1;
        END LOOP;
    END $$""",
]

# Entry N takes the schema from version N to N + 1.
MIGRATIONS: list[dict[Engine, list[str]]] = [
    {"sqlite": _THREADS, "postgres": _THREADS + _POSTGRES_1},
    {"sqlite": [*_SQLITE_2, *_BOTH_2, *_errands("REAL"), _CHUNKS], "postgres": _POSTGRES_2},
]


def check_version(version: int) -> None:
    if version > len(MIGRATIONS):
        raise ConfigError(
            f"The thread database has schema version {version}, and this appkit knows up to "
            f"{len(MIGRATIONS)}. Upgrade appkit, or point APPKIT_DATABASE_URL elsewhere."
        )


def upgrade(engine: Engine, version: int) -> list[str]:
    """The statements that bring a database from `version` up to date."""
    check_version(version)
    return [
        sql
        for number, migration in enumerate(MIGRATIONS[version:], version + 1)
        for sql in (*migration[engine], f"INSERT INTO schema_version VALUES ({number})")
    ]
