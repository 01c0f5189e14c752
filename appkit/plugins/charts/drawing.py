"""A chart as a PNG that is fit for a report. Import it off the event loop.

It uses neither pyplot nor `rcParams`, which belong to the whole process, so a tool of the user's
that draws at the same time is not affected.
"""
# mypy: allow-untyped-calls

import math
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any
from unicodedata import east_asian_width

import numpy
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, fontManager, get_font
from matplotlib.ft2font import FT2Font
from matplotlib.patches import Patch
from matplotlib.text import Text
from matplotlib.ticker import Formatter, MaxNLocator

from appkit.core.results.conversion import matplotlib_lock, png_of
from appkit.plugins.charts.data import Chart

WIDTH, HEIGHT = 9, 5  # inches
INK, FAINT, GRID = "#1f2937", "#5b6472", "#e5e7eb"
COLOURS = (
    *("#2563b8", "#e8862a", "#2a9d78", "#cc4452", "#8660c4", "#56b4d8"),
    *("#d4b02a", "#8a5a3c", "#dd7fb4", "#6b7685", "#7fae3a", "#1b3a5c"),
)
ROW_CHARS = 96  # that fit side by side under the chart
MAX_NAMED_TIMES = 12  # more bars than this stand on an axis of time
MAX_VALUE_LABELS = 16
MAX_MARKERS = 40
MAX_BAR_WIDTHS = 500  # along the axis, at which a bar is about two pixels wide
DEFAULT_FONT = "DejaVu Sans"  # matplotlib's own, with Latin, Greek, Cyrillic, Arabic and Hebrew

_UNITS = (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")
_STEPS = [1, 2, 5, 10]


def draw(chart: Chart, fonts: Sequence[Path]) -> tuple[bytes, bool]:
    """The picture, and whether the fonts had all of its characters."""
    texts = [chart.title, chart.x_label, chart.y_label, *chart.notes]
    for series in chart.series:
        texts += [series.name, *(series.x if chart.scale == "category" else ())]
    with matplotlib_lock.held():
        families, missing = _families_for("".join(_line(t, 200) for t in {*texts}), fonts)
        figure = _Drawing(chart, missing).figure
        for text in figure.findobj(Text):  # a price such as $5 is no formula
            is_bold = text.get_fontweight() == "bold"
            text.set(
                fontfamily=families[:1] if is_bold else families, parse_math=False, usetex=False
            )
        return png_of(figure), not missing


class _Drawing:
    def __init__(self, chart: Chart, missing: set[str]) -> None:
        self._chart, self._boxes = chart, dict.fromkeys(map(ord, missing), "□")
        places = [*dict.fromkeys(x for series in chart.series for x in series.x)]
        is_bar = chart.kind == "bar"
        self._names: list[str] = []  # of the places along x, if they stand at even steps
        if chart.scale == "category":
            self._names = [self._text(place, 48) for place in places]
        elif is_bar and chart.scale == "time" and len(places) <= MAX_NAMED_TIMES:
            self._names = _time_names(places)
        self._positions = {place: i for i, place in enumerate(places)} if self._names else {}
        words = (word for name in self._names for word in name.split())
        self._room = max(ROW_CHARS // max(len(self._names), 1) - 1, 1)  # for each name
        self._is_crowded = max(map(_width, words), default=0) > self._room or any(
            _width(name) > 2 * self._room for name in self._names
        )
        self._sideways = is_bar and self._is_crowded
        bars = len(places) * (1 if chart.stacked else max(len(chart.series) * 0.6, 1))
        height = min(max(1.6 + 0.28 * bars, 3.5), 18) if self._sideways else HEIGHT

        self.figure = Figure((WIDTH, height), facecolor="white", layout="constrained")
        self._axes: Axes = self.figure.add_subplot(facecolor="white")
        getattr(self, f"_{chart.kind}")()
        self._scales()
        self._frame()

    def _bar(self) -> None:
        chart, axes = self._chart, self._axes
        places = self._along(chart.series[0].x)
        width = 0.76 * (numpy.diff(places).min() if len(places) > 1 else 1)
        count = 1 if chart.stacked else len(chart.series)
        # A bar that is thinner than a pixel would not be drawn at all, but its outline is.
        outline = 0.8 if numpy.ptp(places) > MAX_BAR_WIDTHS * width / count else 0
        is_few = self._sideways or len(places) * count <= MAX_VALUE_LABELS
        has_labels = is_few and self._names and count == len(chart.series) <= 2
        bar: Any = axes.barh if self._sideways else axes.bar
        for i, (series, base) in enumerate(zip(chart.series, self._bases(), strict=True)):
            shift = 0 if chart.stacked else (i - (count - 1) / 2) * width / count
            bars = bar(places + shift, numpy.nan_to_num(series.y), width / count, base)
            for each, value in zip(bars, numpy.nan_to_num(series.y), strict=True):
                each.set(color=COLOURS[i], linewidth=outline if value else 0, in_layout=False)
            if has_labels:
                labels = [
                    _value_text(y) if count == 1 or not math.isnan(y) else "" for y in series.y
                ]
                axes.bar_label(bars, labels, padding=3, fontsize=8.5, color=INK)
        axes.margins(*((0.13, 0.01) if self._sideways else (0.02, 0.08)))
        if self._names and len(places) < 3:  # or a bar would fill the chart
            (axes.set_ylim if self._sideways else axes.set_xlim)(-1, len(places))

    def _line(self) -> None:
        for series, colour in zip(self._chart.series, COLOURS, strict=False):
            known = numpy.pad(~numpy.isnan(series.y), 1)
            alone = known[1:-1] & ~known[:-2] & ~known[2:]  # a point that no line would show
            marked = alone if len(series.x) > MAX_MARKERS else None
            style: Any = {"lw": 2 if len(series.x) < 200 else 1.2, "markevery": marked}
            self._axes.plot(self._along(series.x), series.y, "o-", c=colour, ms=4, **style)

    def _area(self) -> None:
        series, axes = self._chart.series, self._axes
        places = self._along(series[0].x)
        if len(series) == 1:
            self._fill(places, 0, series[0].y, COLOURS[0], 0.25)
            axes.plot(places, series[0].y, "o" if len(places) == 1 else "-", c=COLOURS[0], lw=1.8)
        else:
            # Gains are stacked upwards and losses downwards, so that no area crosses another.
            values = numpy.nan_to_num([each.y for each in series])
            for parts in values.clip(min=0), values.clip(max=0):
                for part, top, colour in zip(parts, parts.cumsum(axis=0), COLOURS, strict=False):
                    if part.any():
                        self._fill(places, top - part, top, colour, 0.9)
                    if part.any() and len(places) == 1:
                        axes.plot(places, top, "o", c=colour)
        axes.margins(x=0)

    def _fill(self, places: Any, base: Any, top: Any, colour: str, alpha: float) -> None:
        area = self._axes.fill_between(places, base, top, color=colour, linewidth=0, alpha=alpha)
        area.sticky_edges.y.append(0)

    def _scatter(self) -> None:
        is_dense = sum(len(series.x) for series in self._chart.series) > 300
        for series, colour in zip(self._chart.series, COLOURS, strict=False):
            size, alpha = (16, 0.55) if is_dense else (36, 0.8)
            self._axes.scatter(self._along(series.x), series.y, size, colour, alpha=alpha, lw=0)

    def _histogram(self) -> None:
        groups = [series.x for series in self._chart.series]
        edges = _edges(numpy.concatenate(groups))
        colours = COLOURS[: len(groups)]
        self._axes.hist(groups, edges, stacked=True, color=colours, ec="white", linewidth=0.6)

    def _along(self, places: Sequence[Any]) -> Any:
        if self._names:
            return numpy.array([self._positions[place] for place in places], float)
        return date2num(places) if self._chart.scale == "time" else numpy.array(places)

    def _bases(self) -> list[Any]:
        """Where the bars of each series start. Negative values are stacked downwards."""
        above = below = numpy.zeros(len(self._chart.series[0].x))
        bases = []
        for series in self._chart.series:
            values = numpy.nan_to_num(series.y)
            is_down = (values < 0) | ((values == 0) & (values.max() <= 0))
            bases.append(numpy.where(is_down, below, above))
            if self._chart.stacked:
                above, below = above + values.clip(min=0), below + values.clip(max=0)
        return bases

    def _scales(self) -> None:
        chart, axes = self._chart, self._axes
        along, across = (axes.yaxis, axes.xaxis) if self._sideways else (axes.xaxis, axes.yaxis)
        _number_axis(across, values := [y for series in chart.series for y in series.y])
        if self._sideways:
            along.set_ticks(range(len(self._names)), self._names)
            axes.invert_yaxis()
        elif self._is_crowded:
            names = [self._text(name, 24) for name in self._names]
            along.set_ticks(range(len(names)), names, rotation=60, ha="right")
            for label in along.get_ticklabels():
                label.set_rotation_mode("anchor")
        elif self._names:
            names = [textwrap.fill(name, self._room) for name in self._names]
            along.set_ticks(range(len(names)), names)
        else:
            set_axis = _time_axis if chart.scale == "time" else _number_axis
            set_axis(along, [x for series in chart.series for x in series.x])
        along.set_label_text(self._text(chart.x_label, 36 if self._sideways else 90))
        across.set_label_text(self._text(chart.y_label, 50))
        across.grid(True, color=GRID, linewidth=0.8)
        along.grid(chart.kind == "scatter")
        along.set_tick_params(grid_color=GRID)
        if any(y < 0 for y in values):
            (axes.axvline if self._sideways else axes.axhline)(0, color=FAINT, linewidth=0.8)

    def _frame(self) -> None:
        chart, axes, figure = self._chart, self._axes, self.figure
        axes.set_axisbelow(True)
        axes.spines[:].set(visible=False, color="#c4c9d1")
        axes.spines["left" if self._sideways else "bottom"].set_visible(True)
        axes.tick_params(length=0, pad=6, labelsize=9, labelcolor=FAINT)
        for axis in axes.xaxis, axes.yaxis:
            axis.label.set(fontsize=10, color=FAINT)
            axis.labelpad = 8
            axis.get_offset_text().set(fontsize=9, color=FAINT)
        figure.get_layout_engine().set(w_pad=0.15, h_pad=0.1)  # type: ignore[union-attr, call-arg]
        title = self._text(chart.title, 140)
        title = textwrap.fill(title, 72 * len(title) // _width(title) if title else 1)
        weight = "bold" if _can_be_bold(title) else "normal"
        figure.suptitle(title, x=0.017, ha="left", fontsize=13, fontweight=weight, color=INK)
        if chart.notes:
            notes = "\n".join(self._text(note, 120) for note in chart.notes)
            figure.supxlabel(notes, x=0.017, ha="left", fontsize=9, color="#a04a08")
        if len(chart.series) > 1 or chart.by:
            names = [self._text(series.name, 28) for series in chart.series]
            keys = [Patch(color=colour) for colour in COLOURS[: len(names)]]
            look = {"frameon": False, "fontsize": 9, "labelcolor": INK, "handlelength": 0.8}
            axes.legend(keys, names, loc="upper left", bbox_to_anchor=(1.01, 1), **look)

    def _text(self, text: str, width: int) -> str:
        return _line(text, width).translate(self._boxes)


def _edges(values: Any) -> Any:
    """Bins at round numbers. Whole numbers that are few get one each."""
    low, high = values.min(), values.max()
    if low == high or (high - low <= 40 and (values == values.round()).all()):
        half = max(0.5, abs(low) / 1e9)
        return numpy.linspace(low - half, high + half, round(high - low) + 2)
    count = min(max(2 * round(len(values) ** 0.5), 10), 50)
    edges = numpy.array(MaxNLocator(count, steps=_STEPS).tick_values(low, high))
    edges[0], edges[-1] = min(edges[0], low), max(edges[-1], high)  # rounding may have cut them off
    return edges


def _line(text: str, width: int) -> str:
    """On one line of at most `width`. The end stays too, for long names often differ only there."""
    text = " ".join("".join(c if c.isprintable() else " " for c in text[:1000]).split())
    if _width(text) <= width:
        return text
    chars = width * len(text) // _width(text) - 1
    return f"{text[: chars - chars // 4]}…{text[-(chars // 4) :]}"


def _width(text: str) -> int:
    return sum(2 if east_asian_width(character) in "WF" else 1 for character in text)


class _CompactFormatter(Formatter):
    """1.2M, with as many digits as tell the ticks apart."""

    def format_ticks(self, values: list[float]) -> list[str]:
        if len(values) < 2:
            return [f"{value:,g}" for value in values]
        step = abs(values[1] - values[0])
        size, unit = _unit(max(map(abs, values)), step * 100)
        if not 1e-6 < step / size < 1e4:
            return [f"{value:.12g}" for value in values]
        digits = max(0, -math.floor(math.log10(step / size) + 1e-9))
        return [f"{v / size:,.{digits}f}{unit}" if abs(v) > step / 1e6 else "0" for v in values]


def _value_text(value: float) -> str:
    """A bar's own label, such as 0.125, 1,204 or 12.3K."""
    if math.isnan(value):
        return "null"
    rounded = float(f"{value:.3g}")
    size, unit = _unit(abs(rounded), abs(rounded))
    if unit and abs(rounded) < 1e15:
        return f"{rounded / size:g}{unit}"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"


def _number_axis(axis: Axis, values: Sequence[float]) -> None:
    is_whole = all(float(value).is_integer() for value in values if not math.isnan(value))
    axis.set_major_locator(MaxNLocator(8, steps=_STEPS, integer=is_whole, min_n_ticks=1))
    are_years = is_whole and all(1800 <= value <= 2200 for value in values)
    axis.set_major_formatter(
        "{x:.0f}" if are_years and isinstance(axis, XAxis) else _CompactFormatter()
    )


def _time_axis(axis: Axis, times: Sequence[datetime]) -> None:
    days = sorted({*times})
    span = days[-1] - days[0]
    if len(days) == 1 or (span.days < 7 and not any(time.hour or time.minute for time in days)):
        axis.set_ticks(date2num(days), _time_names(days))  # or there would be ticks for hours
        return
    locator = AutoDateLocator(minticks=3, maxticks=13)
    firsts = ["", "%Y", "%b", "%b %d", "%H:%M", "%H:%M"]  # where a larger unit begins
    corners = ["", "%Y", "%b %Y", "%b %d %Y", "%b %d %Y", "%b %d %Y %H:%M"]
    axis.set_major_locator(locator)
    axis.set_major_formatter(
        ConciseDateFormatter(locator, zero_formats=firsts, offset_formats=corners)
    )


def _time_names(times: Sequence[datetime]) -> list[str]:
    """Labels that are only as precise as the times need: years, months, days or minutes."""
    if any(time.second or time.microsecond for time in times):
        return [str(time) for time in times]
    if any(time.hour or time.minute for time in times):
        return [f"{time:%b} {time.day} {time:%Y %H:%M}" for time in times]
    if any(time.day > 1 for time in times):
        return [f"{time:%b} {time.day} {time:%Y}" for time in times]
    is_yearly = len(times) > 1 and all(time.month == 1 for time in times)
    return [f"{time:%Y}" if is_yearly else f"{time:%b %Y}" for time in times]


def _unit(largest: float, at_most: float) -> tuple[float, str]:
    fitting = (unit for unit in _UNITS if unit[0] <= min(largest, at_most) and largest >= 1e4)
    return next(fitting, (1, ""))


def _families_for(text: str, given: Sequence[Path]) -> tuple[list[str], set[str]]:
    """The families to try in turn, and the characters that none of them has."""
    families, missing = [DEFAULT_FONT], set(text) - {"\n"}
    machine = sorted(fontManager.ttflist, key=lambda font: ("Sans" not in font.name, font.name))
    regular = (font.name for font in machine if (font.style, font.weight) == ("normal", 400))
    real = (name for name in regular if "Last Resort" not in name)  # which has only boxes
    for family in dict.fromkeys([DEFAULT_FONT, *map(_registered, given), *real]):
        if not missing:
            break
        if found := _covered(missing, family):
            families += [family] if family != DEFAULT_FONT else []
            missing -= found
    return families, missing


def _can_be_bold(text: str) -> bool:
    """Whether the default font's bold face has all these characters. It has fewer."""
    return _covered(characters := set(text) - {"\n"}, DEFAULT_FONT, "bold") == characters


@cache
def _registered(file: Path) -> str:
    fontManager.addfont(file)
    return FT2Font(str(file)).family_name


def _covered(characters: set[str], family: str, weight: str = "normal") -> set[str]:
    with suppress(OSError, RuntimeError, ValueError):  # such as one that has been uninstalled
        face = FontProperties(family=[family], weight=weight)
        font = get_font(fontManager.findfont(face, fallback_to_default=False))
        return {character for character in characters if font.get_char_index(ord(character))}
    return set()
