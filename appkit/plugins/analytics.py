"""The plugin that lets agents query a SQL warehouse, as the user."""

from dataclasses import dataclass, replace
from typing import Any

from appkit.core.caller import Caller
from appkit.core.files import Recipe
from appkit.core.plugin import Plugin
from appkit.core.results.spreadsheet import Batches
from appkit.core.settings import env
from appkit.core.tools import Tool, ToolContext, tool
from appkit.errors import ConfigError
from appkit.plugins.sql import require_read_only
from appkit.workspace import exports, statements
from appkit.workspace.client import Workspace
from appkit.workspace.tables import MAX_ROWS, table_result

WAREHOUSE_VARIABLE = "DATABRICKS_WAREHOUSE_ID"
MAX_BYTES = 4 << 20  # of rows to fetch


@dataclass(kw_only=True, eq=False)
class Analytics(Plugin):
    warehouse_id: str | None = None

    name = "analytics"

    async def setup(self, app: Any) -> None:
        self._served = app is not None
        self._warehouse = self.warehouse_id or env(WAREHOUSE_VARIABLE) or ""
        if not self._warehouse:
            raise ConfigError(
                f"Analytics() has no warehouse. Set {WAREHOUSE_VARIABLE}, or pass warehouse_id."
            )

    async def shutdown(self) -> None:
        if self._served:  # a standalone run would wait for the cancels of all the others
            await statements.finish_cancels()

    def get_agent_tools(self) -> list[Tool]:
        own = super().get_agent_tools()
        return [replace(t, export=self._export) if t.name == "query" else t for t in own]

    @tool(effect="read", requires_user_context=True, auto_inheritable=True)
    async def query(self, query: str, ctx: ToolContext) -> dict[str, Any]:
        """Run one read-only Databricks SQL statement on the SQL warehouse, as the user.

        Long results are cut, so aggregate and filter in SQL.

        Args:
            query: A SELECT, WITH, SHOW, DESCRIBE or EXPLAIN. Name tables as catalog.schema.table.
        """
        await require_read_only(query, "databricks", ctx.user_id)
        table = await statements.execute(
            ctx.workspace,
            self._warehouse,
            query,
            row_limit=MAX_ROWS,
            byte_limit=MAX_BYTES,
        )
        return await table_result(table, {"query": query})

    def _export(self, recipe: Recipe, caller: Caller) -> Batches:
        """The query is run again, as the user who downloads."""
        return exports.query(Workspace(caller=caller), self._warehouse, recipe["query"])
