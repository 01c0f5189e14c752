"""The plugin that draws a chart of an earlier result, so that no model retypes the numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.pacing import off_loop
from appkit.core.definition import check_type
from appkit.core.files import File
from appkit.core.messages import Message
from appkit.core.plugin import Plugin
from appkit.core.results.conversion import Result
from appkit.core.tools import Tool, ToolContext, tool
from appkit.errors import ConfigError
from appkit.plugins.charts.data import (
    Chart,
    ChartKind,
    ChartRequest,
    chart_of,
    earlier_table,
    own_table,
)

NO_FONT = (
    "The server has no font for some of its characters, which are drawn as boxes. Tell the user."
)


def is_installed() -> bool:
    return find_spec("matplotlib") is not None


@dataclass(kw_only=True, eq=False)
class Charts(Plugin):
    """`fonts` are files to try before the machine's own, for scripts such as Chinese."""

    fonts: Sequence[str | Path] = ()

    name = "charts"
    _root = Path()  # where the paths of fonts start

    def __post_init__(self) -> None:
        self.fonts = [self.fonts] if isinstance(self.fonts, str | Path) else self.fonts

    async def setup(self, app: Any) -> None:
        self._root = app.settings.root if app else Path()
        await in_thread(self._check)

    def get_agent_tools(self) -> list[Tool]:
        return [replace(self.draw, takes_result_ids=True)]

    @tool(effect="read", requires_user_context=False)
    async def draw(
        self,
        ctx: ToolContext,
        result: str,
        kind: ChartKind,
        x: str,
        y: Sequence[str] = (),
        by: str = "",
        stacked: bool = False,
        title: str = "",
        x_label: str = "",
        y_label: str = "",
    ) -> Result:
        """Draw a chart of the rows in an earlier tool result, and show it to the user.

        It does not aggregate: except for scatter and histogram, query one row for each x first.

        Args:
            result: The id that the earlier result begins with, such as r1a2b3c4d.
            x: The column of categories, dates or numbers. For a histogram, the one to count.
            y: The columns of numbers. Leave it out for a histogram.
            by: A column that splits the rows into one series for each of its values.
            stacked: Whether several series of bars are stacked. Areas always are.
            title: What the chart shows, in the user's language.
            x_label: In place of the name of x.
            y_label: In place of the name of y. Give the unit.
        """
        request = ChartRequest(kind, x, [*dict.fromkeys(y)], by, stacked, title, x_label, y_label)
        return await off_loop(self._draw, request, result, ctx.earlier_results())

    def png(
        self, table: object, kind: ChartKind, x: str, y: str | Sequence[str] = (), **options: Any
    ) -> bytes:
        """The same chart, for a tool of your own to attach. It blocks.

        `table` is a list of records or a data frame, and `options` are those of `charts.draw`.
        """
        check_type("kind", kind, ChartKind)
        self._check()
        request = ChartRequest(kind, x, [y] if isinstance(y, str) else y, **options)
        return self._picture(chart_of(request, own_table(table)))[0]

    @property
    def _fonts(self) -> list[Path]:
        return [self._root / font for font in self.fonts]

    def _check(self) -> None:
        if not is_installed():
            raise ConfigError('Charts() needs an extra: pip install ".[charts]" in a clone.')
        if missing := [font for font in self._fonts if not font.is_file()]:
            raise ConfigError(f"Charts(fonts=...): there is no file {missing[0]}.")

    def _picture(self, chart: Chart) -> tuple[bytes, bool]:
        from appkit.plugins.charts.drawing import draw

        return draw(chart, self._fonts)

    def _draw(self, request: ChartRequest, result_id: str, results: Sequence[Message]) -> Result:
        chart = chart_of(request, earlier_table(request, result_id, results))
        png, has_all_glyphs = self._picture(chart)
        told = [f"The user now sees a {request.kind} chart. Do not link to it.", *chart.notes]
        text = " ".join(told if has_all_glyphs else [*told, NO_FONT])
        return Result(text, [File.of(f"{_stem(chart)}.png", png)])


def _stem(chart: Chart) -> str:
    return "-".join(re.findall(r"\w+", chart.title.lower()))[:60] or "chart"
