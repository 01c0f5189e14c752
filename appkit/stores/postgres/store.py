"""Threads in PostgreSQL, in a schema of our own."""

import re
from typing import Self

from appkit.core.errors import ConfigError
from appkit.core.settings import env
from appkit.stores.postgres.database import Pool, describe
from appkit.stores.postgres.schema import HAS_MARK, MARK, migrate
from appkit.stores.sql import SqlThreadStore
from appkit.workspace.postgres import PostgresAddress


class PostgresThreadStore(SqlThreadStore):
    def __init__(self, url: str | None = None) -> None:
        """Without `url`, it uses the Lakebase database that is attached to the app."""
        self._url = url
        self.pool = Pool()
        super().__init__(self.pool)

    async def __aenter__(self) -> Self:
        address = PostgresAddress(self._url) if self._url else PostgresAddress.lakebase()
        if address is None:
            raise ConfigError(
                "PostgresThreadStore needs a URL, or an attached Lakebase (PGHOST and PGDATABASE)."
            )
        schema = self._schema()
        try:
            await self.pool.open(address, schema)
            async with self.pool.transaction() as transaction:
                await migrate(transaction.connection, schema)
        except Exception as error:
            await self.pool.close()
            if isinstance(error, ConfigError):
                raise
            setting = "APPKIT_DATABASE_URL" if self._url else "the attached Lakebase (PGHOST)"
            raise ConfigError(
                f"Cannot keep threads in PostgreSQL: {describe(error)}. Check {setting}, and that "
                f"the role owns the schema {schema} or may create it."
            ) from None
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.pool.close()

    async def is_at(self, address: PostgresAddress) -> bool:
        """Whether `address` leads to this database, or to a replica or a copy of it."""
        [[mark]] = await self.pool.fetch(MARK)
        other = Pool()
        await other.open(address, "pg_catalog")
        try:
            [[found]] = await other.fetch(HAS_MARK, mark)
        finally:
            await other.close()
        return bool(found)

    def _schema(self) -> str:
        """On Lakebase a schema is its creator's alone, so apps and developers get one each."""
        app = None if self._url else env("DATABRICKS_APP_NAME")
        return f"appkit_{re.sub('[^a-z0-9]', '_', app.lower())}" if app else "appkit"
