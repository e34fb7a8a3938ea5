"""Figures that draw several models or recipes together, beside their baselines.

Each is narrow enough to read in one column of a paper. Figures that are given the same `labels`
give each of them the same colour and marker.
"""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from catto_jax.metrics.small_samples import wilson_interval
from catto_jax.reports.labels import short_values
from catto_jax.reports.plots import COLOURS, History, plain

Bins = Mapping[str, Sequence[float]]  # A summary's "reliability".
Curve = Mapping[str, Sequence[float]]  # "step" and "value".

DOTS = "Dots below the diagonal are overconfident. A dot's area grows with its share of the rows."

_MARKERS = "os^"
_MOST_NAMED = len(COLOURS) * len(_MARKERS)  # Of more, all look alike and none is in the legend.
_DASHES = ("-", "--", ":")
_BASELINE_DASHES = ((0, (5, 2)), (0, (5, 2, 1, 2)), (0, (8, 2)), (0, (5, 2, 1, 2, 1, 2)))
_MOST_COUNTS = 15  # Of bins, that fit over a reliability diagram.
_GREY = "#888888"
_LOG_RATIO = 50  # Of the largest value to the smallest, from which an axis is logarithmic.
_WIDTH = 4.6  # In inches. Shrunk to a column of 3.3, text of 10 points has 7.
_CHARACTERS = 48  # That fit across a figure, beside an axis or a legend's marker.


class Point(NamedTuple):
    label: str
    x: Any
    y: float
    low: float = np.nan
    high: float = np.nan
    line: str = ""  # Where x is a number, the points that share this are joined.


class Panel(NamedTuple):
    """One measure's points, and its levels by label."""

    points: Sequence[Point]
    starts: Mapping[str, float] = {}  # Of the starting models.
    guesses: Mapping[str, float] = {}  # Of even guessing.


def against(panels: Mapping[str, Panel], axis: str, labels: Sequence[str]) -> Figure:
    """By the measure's name. Numbers lie to scale. Other values are spaced evenly, and not joined.

    Where there are too many labels to tell apart, each line has a colour in their place.
    """
    points = [point for panel in panels.values() for point in panel.points]
    values = _distinct(point.x for point in points)
    numeric = not any(isinstance(value, str | bool) for value in values)
    by_line = len(labels) > _MOST_NAMED
    labels = _distinct(point.line for point in points) if by_line else labels
    figure, grid = _panels(len(panels), columns=1, height=1.6, sharex=True)

    def place(point: Point) -> float:
        """Points at one name stand side by side."""
        beside = _distinct(each.label for each in points if each.x == point.x)
        shift = (beside.index(point.label) - (len(beside) - 1) / 2) * min(0.12, 0.7 / len(beside))
        return point.x if numeric else values.index(point.x) + shift

    for axes, (name, panel) in zip(grid, panels.items(), strict=True):
        for line in _distinct(point.line for point in panel.points if numeric):
            joined = sorted((point.x, point.y) for point in panel.points if point.line == line)
            colour = _style(line, labels)["color"] if by_line else "#bbbbbb"
            axes.plot(*zip(*joined, strict=True), color=colour, lw=1.2)
        for point in panel.points:
            style, x = _style(point.line if by_line else point.label, labels), place(point)
            axes.vlines(x, point.low, point.high, color=style["color"], lw=1.4, zorder=3)
            axes.plot(x, point.y, ls="", ms=6, zorder=4, **style)
        for i, (label, level) in enumerate(panel.starts.items()):
            axes.axhline(level, lw=1.2, **_start_style(label, i))
        for label, level in panel.guesses.items():
            axes.axhline(level, color=_GREY, lw=1.4, ls=":", label=_literal(label))
        axes.set_ylabel(_literal(name, 18))
        axes.margins(y=0.12)
    grid[-1].set_xlabel(_literal(axis))
    (_to_scale if numeric else _by_name)(grid[-1], values)
    figure.align_ylabels()
    return _with_legend(figure, labels, 0.5)


def reliability(
    panels: Mapping[str, Mapping[str, Bins]],
    starts: Mapping[str, Bins] = {},
    labels: Sequence[str] = (),
    width: float = _WIDTH,
) -> Figure:
    """By title, then by label. A dot's area grows with its bin's share of the rows."""
    labels = labels or _distinct(label for lines in panels.values() for label in lines)
    columns = min(len(panels), 2)
    figure, grid = _panels(len(panels), columns, 0.9 * width / columns, width)
    for i, (axes, (title, lines)) in enumerate(zip(grid, panels.items(), strict=True)):
        axes.plot([0, 1], [0, 1], color=_GREY, lw=1, ls=":", label="Perfect calibration")
        for label, bins in lines.items():
            if len(panels) == len(lines) == 1 and not starts:
                _draw_uncertainty(axes, bins, _style(label, labels)["color"])
            _draw_bins(axes, bins, _style(label, labels), 30 * width / columns)
        for number, (label, bins) in enumerate(starts.items()):
            _draw_bins(
                axes, bins, _start_style(label, number) | {"marker": "D"}, 30 * width / columns
            )
        axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="Confidence")
        axes.set_ylabel("" if i % columns else "Accuracy")
        axes.set_title(_literal(title, _CHARACTERS // columns), fontsize="medium")
    return _with_legend(figure, labels)


def curves(
    panels: Mapping[str, Mapping[str, Curve]], labels: Sequence[str] = (), width: float = _WIDTH
) -> Figure:
    """By the measure's name, then by label."""
    labels = labels or _distinct(label for lines in panels.values() for label in lines)
    columns = min(len(panels), 2)
    figure, grid = _panels(len(panels), columns, width * (0.6 if columns == 1 else 0.4), width)
    for axes, (name, lines) in zip(grid, panels.items(), strict=True):
        for label, curve in ((label, curve) for label, curve in lines.items() if curve):
            style = _style(label, labels)
            style["ls"] = _DASHES[_MARKERS.index(style.pop("marker"))]
            style["marker"] = "." if len(curve["step"]) < 30 else ""
            axes.plot(curve["step"], curve["value"], lw=1.2, **style)
        axes.set_xlabel("Update")
        axes.set_title(_literal(name, _CHARACTERS // 2), fontsize="medium")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    return _with_legend(figure, labels)


def risk_coverage(lines: Mapping[str, Curve]) -> Figure:
    """The error rate among the most confident answers, against their share."""
    figure, (axes,) = _panels(1, 1, height=2.6)
    for label, line in lines.items():
        style: dict[str, Any] = _style(label, [*lines]) | {"marker": ""}
        axes.plot(line["coverage"], line["risk"], lw=1.3, **style)
    axes.set(xlim=(0, 1), ylim=(0, None), xlabel="Coverage", ylabel="Risk (error rate)")
    return _with_legend(figure, [*lines])


def curve_of(history: History, key: str, most_points: int = 500) -> Curve:
    """A long run's is of means over equal spans. It is empty if the key was never logged."""
    points = [(line["step"], line[key]) for line in history if line.get(key) is not None]
    if not points:
        return {}
    spans: list[np.ndarray] = np.array_split(np.array(points), min(len(points), most_points))
    steps, values = np.array([span.mean(axis=0) for span in spans]).T
    return {"step": steps.tolist(), "value": values.tolist()}


def run_curves(history: History) -> Figure:
    """The loss and its terms; and the chosen tokens' confidence and accuracy."""
    losses = {key: key for line in history for key in line if key.endswith("loss")}
    tokens = {"confidence": "confidence", "accuracy": "token_accuracy"}
    panels = {
        title: {label: curve_of(history, key) for label, key in keys.items()}
        for title, keys in (("Loss", losses), ("Chosen tokens", tokens))
    }
    return curves(panels, width=7.2)


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def _panels(
    count: int, columns: int, height: float, width: float = _WIDTH, sharex: bool = False
) -> tuple[Figure, list[Axes]]:
    """`height` is that of a row."""
    rows = -(-count // columns)
    figure = Figure(figsize=(width, height * rows), layout="constrained")
    grid = figure.subplots(rows, columns, sharex=sharex, squeeze=False).ravel()
    for unused in grid[count:]:
        unused.remove()
    return figure, [plain(axes) for axes in grid[:count]]


def _style(label: str, labels: Sequence[str]) -> dict[str, Any]:
    if len(labels) > _MOST_NAMED:
        return {"color": COLOURS[0], "marker": _MARKERS[0], "alpha": 0.4}
    turn, colour = divmod(labels.index(label), len(COLOURS))
    return {"color": COLOURS[colour], "marker": _MARKERS[turn], "label": _literal(label)}


def _start_style(label: str, index: int) -> dict[str, Any]:
    dashes = _BASELINE_DASHES[index % len(_BASELINE_DASHES)]
    return {"color": "black", "ls": dashes, "label": _literal(label)}


def _draw_bins(axes: Axes, bins: Bins, style: Mapping[str, Any], most_area: float) -> None:
    counts, confidence, accuracy = _filled(bins)
    axes.plot(confidence, accuracy, lw=1, ms=3, clip_on=False, **style)
    area = 6 + most_area * counts / counts.sum()
    dots = {key: style[key] for key in ("color", "marker")}
    axes.scatter(confidence, accuracy, area, alpha=0.6, lw=0, zorder=3, clip_on=False, **dots)


def _draw_uncertainty(axes: Axes, bins: Bins, colour: str) -> None:
    """Each bin's 95% interval and its count, for which a single line leaves room."""
    counts, confidence, accuracy = _filled(bins)
    axes.vlines(confidence, *wilson_interval(accuracy, counts), color=colour, lw=1, alpha=0.7)
    if (size := len(bins["counts"])) <= _MOST_COUNTS:
        texts = [f"{n:.0f}" if n < 10_000 else f"{n / 1000:.0f}k" for n in bins["counts"]]
        top = axes.secondary_xaxis("top", xlabel="Rows in each bin")
        top.set_xticks((np.arange(size) + 0.5) / size, texts, fontsize=65 / max(size, 10))


def _filled(bins: Bins) -> np.ndarray:
    """The counts, confidences and accuracies of the bins that hold a row."""
    table = np.array([bins[key] for key in ("counts", "confidence", "accuracy")])
    return table[:, table[0] > 0]


def _to_scale(axes: Axes, values: Sequence[float]) -> None:
    """Linear, unless the values span powers of ten. Then 0 lies one such step before the rest."""
    values = sorted(values)
    positive = [value for value in values if value > 0]
    if len(values) > 2 and values[0] >= 0 and positive[-1] >= _LOG_RATIO * positive[0]:
        if values[0]:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=positive[0], linscale=0.9)
            axes.set_xlim(-0.2 * positive[0], 1.5 * positive[-1])
        axes.set_xlabel(f"{axes.get_xlabel()}, log scale")
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=isinstance(values[0], int)))
    places = axes.xaxis.get_transform().transform(np.array(values, float))
    if np.diff(places).min() > np.ptp(places) / 8:  # There is room to label each value.
        axes.set_xticks(values, [f"{value:g}" for value in values])


def _by_name(axes: Axes, values: Sequence[Any]) -> None:
    """Names that do not fit side by side are slanted, and the figure grows to hold them."""
    texts = [text or "not set" for text in short_values(values).values()]
    how: dict[str, Any] = {}
    if (longest := max(map(len, texts))) >= _CHARACTERS // len(texts):
        how = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
        figure: Any = axes.figure
        figure.set_figheight(figure.get_figheight() + 0.04 * min(longest, 24))
    axes.set_xticks(range(len(texts)), [_literal(text, 24) for text in texts], **how)
    axes.set_xlim(-0.5, len(texts) - 0.5)


def _with_legend(figure: Figure, labels: Sequence[str], more_height: float = 0) -> Figure:
    """Below the panels, which keep their size. The `labels` come first, in their order."""
    drawn: dict[str, Any] = {
        text: handle
        for axes in figure.axes
        for handle, text in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    texts = _distinct([*filter(drawn.__contains__, map(_literal, labels)), *drawn])
    if texts:
        widest = max(len(line) for text in texts for line in text.split("\n"))
        columns = max(int(figure.get_figwidth() / (0.6 + 0.075 * widest)), 1)  # In inches.
        lines = sum(text.count("\n") + 1 for text in texts)
        more_height += 0.21 * -(-lines // columns)
        where: dict[str, Any] = {"loc": "outside lower center", "ncols": columns}
        figure.legend(
            [drawn[text] for text in texts], texts, frameon=False, columnspacing=1, **where
        )
    figure.set_figheight(figure.get_figheight() + more_height)
    return figure


def _literal(text: str, width: int = _CHARACTERS) -> str:
    """matplotlib reads a formula between dollar signs, and hides a label that begins with `_`."""
    text = textwrap.fill(text.replace(" = ", "\xa0=\xa0"), width).replace("\xa0", " ")  # Unbroken.
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")
