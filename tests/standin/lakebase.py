"""Lakebase: a database on the tests' PostgreSQL, whose role logs in with a minted token only."""

import secrets
from datetime import UTC, datetime, timedelta

from aiohttp import web

from tests.standin.workspace import WHO, refuse

ENDPOINT = "projects/shop/branches/main/endpoints/primary"


class LakebaseService:
    def __init__(self, postgres):
        """As on Lakebase, the role may make a schema of its own but cannot create in `public`."""
        self.postgres = postgres
        self.database = postgres.new_database()
        self.role = f"app_{secrets.token_hex(8)}"
        self.minted = []  # each token that was handed out
        self._token = None
        self.sql(
            f"CREATE ROLE {self.role} LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC;"
            f"GRANT CONNECT, CREATE ON DATABASE {self.database} TO {self.role}"
        )

    @property
    def environment(self):
        return {
            "PGHOST": "127.0.0.1",
            "PGPORT": str(self.postgres.port),
            "PGDATABASE": self.database,
            "PGUSER": self.role,
            "PGSSLMODE": "disable",
            "LAKEBASE_ENDPOINT": ENDPOINT,
        }

    def sql(self, statement):
        """Runs as the database's owner."""
        return self.postgres.sql(statement, self.database)

    def expire(self):
        """No token that was handed out opens another connection."""
        self._token = None
        self.sql(f"ALTER ROLE {self.role} PASSWORD NULL")

    def disconnect(self):
        """Drops the role's connections, as scaling to zero does."""
        self.sql(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            f"WHERE usename = '{self.role}'"
        )

    def routes(self):
        return [web.post("/api/2.0/postgres/credentials", self.credentials)]

    async def credentials(self, request):
        if await request.json() != {"endpoint": ENDPOINT}:
            return refuse(404, "NOT_FOUND", "The endpoint was not found.")
        if request[WHO] != "app":
            return refuse(403, "PERMISSION_DENIED", "Only the app has a role in this database.")
        if self._token is None:  # a role has one password, and earlier tokens must stay good
            self._token = secrets.token_hex(16)
            self.sql(f"ALTER ROLE {self.role} PASSWORD '{self._token}'")
        self.minted.append(self._token)
        expiry = f"{datetime.now(UTC) + timedelta(hours=1):%Y-%m-%dT%H:%M:%SZ}"
        return web.json_response({"token": self._token, "expire_time": expiry})
