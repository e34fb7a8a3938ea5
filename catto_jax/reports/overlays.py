"""Figures that draw several models or settings together, beside their baselines."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from catto_jax.reports.plots import COLOURS, plain

Bins = Mapping[str, Sequence[float]]  # A summary's "reliability".
Estimate = tuple[float, float | None]  # A mean, and the spread of several seeds.
Curve = Mapping[str, Sequence[float]]  # "step" and "value".

MOST_NAMED = 15  # Of more lines, all have one colour and none is in the legend.
DOTS = "Dots below the diagonal are overconfident. A dot's area grows with its share of the rows."

_MARKERS = "os^"
_DASHES = ("-", "--", ":")
_BASELINE_DASHES = ((0, (5, 2)), (0, (5, 2, 1, 2)), (0, (8, 2)), (0, (5, 2, 1, 2, 1, 2)))
_LOG_RATIO = 50  # Of the largest value to the smallest, from which an axis is logarithmic.
_PANELS_IN_A_ROW = 3


class Panel(NamedTuple):
    """One measure against a flag."""

    lines: Mapping[str, Mapping[Any, Estimate]]  # By label, then by the flag's value.
    starts: Mapping[str, float]  # The starting models' values, by label.
    guesses: Mapping[str, float]  # Likewise, those of even guessing.


def against_flag(panels: Mapping[str, Panel], flag: str) -> Figure:
    """Numbers lie to scale. Other values are spaced evenly, and not joined."""
    labels = list(dict.fromkeys(label for panel in panels.values() for label in panel.lines))
    lines = (line for panel in panels.values() for line in panel.lines.values())
    values = list(dict.fromkeys(value for line in lines for value in line))
    numeric = not any(isinstance(value, str) for value in values)
    figure, grid = _panels(len(panels), 2.7 if numeric else 3.3)
    for axes, (name, panel) in zip(grid, panels.items(), strict=True):
        for label, line in panel.lines.items():
            drawn = [(x if numeric else values.index(x), y[0], y[1] or 0) for x, y in line.items()]
            style = _style(label, labels)
            style |= {"ls": "-" if numeric else "", "lw": 1.2, "ms": 4, "capsize": 2}
            axes.errorbar(*zip(*sorted(drawn), strict=True), **style)
        for i, (label, level) in enumerate(panel.starts.items()):
            axes.axhline(level, lw=1.2, **_start_style(label, i))
        for label, level in panel.guesses.items():
            axes.axhline(level, color="#888888", lw=1.4, ls=":", label=_literal(label))
        axes.set(xlabel=_literal(flag), ylabel=_literal(name))
        if numeric:
            _to_scale(axes, sorted(values))
        else:
            texts = [_literal(str(value)[-30:]) for value in values]
            axes.set_xticks(range(len(values)), texts, rotation=35, ha="right")
            axes.set_xlim(-0.4, len(values) - 0.6)
    return _with_legend(figure)


def reliability(
    panels: Mapping[str, Mapping[str, Bins]], starts: Mapping[str, Bins] | None = None
) -> Figure:
    """By title, then by label. A dot's area grows with its bin's share of the rows."""
    labels = list(dict.fromkeys(label for lines in panels.values() for label in lines))
    figure, grid = _panels(len(panels), 3.4)
    for axes, (title, lines) in zip(grid, panels.items(), strict=True):
        axes.plot([0, 1], [0, 1], color="#888888", lw=1, ls=":", label="Perfect calibration")
        for label, bins in lines.items():
            _draw_bins(axes, bins, _style(label, labels))
        for i, (label, bins) in enumerate((starts or {}).items()):
            _draw_bins(axes, bins, _start_style(label, i) | {"marker": "D"})
        axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="Confidence", ylabel="Accuracy")
        axes.set_title(_literal(title), fontsize="medium")
    return _with_legend(figure)


def curves(panels: Mapping[str, Mapping[str, Curve]]) -> Figure:
    """By the measure's name, then by label."""
    labels = list(dict.fromkeys(label for lines in panels.values() for label in lines))
    figure, grid = _panels(len(panels), 2.7)
    for axes, (name, lines) in zip(grid, panels.items(), strict=True):
        for label, curve in lines.items():
            style = _style(label, labels)
            style["ls"] = _DASHES[_MARKERS.index(style["marker"])]
            style["marker"] = "." if len(curve["step"]) < 30 else ""
            axes.plot(curve["step"], curve["value"], lw=1.2, **style)
        axes.set(xlabel="Update", ylabel=_literal(name))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return _with_legend(figure)


def run_curves(history: Sequence[Mapping[str, Any]]) -> Figure:
    """The loss and its terms; and the chosen tokens' confidence and accuracy."""

    def curve(key: str) -> Curve:
        lines = [line for line in history if key in line]
        return {"step": [line["step"] for line in lines], "value": [line[key] for line in lines]}

    losses = dict.fromkeys(key for line in history for key in line if key.endswith("loss"))
    tokens = {"confidence": curve("confidence"), "accuracy": curve("token_accuracy")}
    return curves({"Loss": {key: curve(key) for key in losses}, "Chosen tokens": tokens})


def _panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, _PANELS_IN_A_ROW)
    rows = -(-count // columns)
    figure = Figure(figsize=(max(3.6 * columns, 4.4), height * rows), layout="constrained")
    return figure, [plain(figure.add_subplot(rows, columns, i + 1)) for i in range(count)]


def _style(label: str, labels: Sequence[str]) -> dict[str, Any]:
    if len(labels) > MOST_NAMED:
        return {"color": COLOURS[0], "marker": _MARKERS[0], "alpha": 0.4}
    turn, colour = divmod(labels.index(label), len(COLOURS))
    return {"color": COLOURS[colour], "marker": _MARKERS[turn], "label": _literal(label)}


def _start_style(label: str, index: int) -> dict[str, Any]:
    dashes = _BASELINE_DASHES[index % len(_BASELINE_DASHES)]
    return {"color": "black", "ls": dashes, "label": _literal(label)}


def _draw_bins(axes: Axes, bins: Bins, style: Mapping[str, Any]) -> None:
    counts, confidence, accuracy = (np.array(bins[k]) for k in ("counts", "confidence", "accuracy"))
    filled = counts > 0
    points, area = (confidence[filled], accuracy[filled]), 6 + 140 * counts[filled] / counts.sum()
    axes.plot(*points, lw=1, ms=3, clip_on=False, **style)
    dots = {key: style[key] for key in ("color", "marker")}
    axes.scatter(*points, area, alpha=0.6, lw=0, zorder=3, clip_on=False, **dots)


def _to_scale(axes: Axes, values: Sequence[float]) -> None:
    """Linear, unless the values span powers of ten. Then 0 lies one such step before the rest."""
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


def _with_legend(figure: Figure) -> Figure:
    """Below the panels, which keep their size."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        widest = 0.7 + 0.075 * max(map(len, entries))  # In inches.
        columns = max(int(figure.get_figwidth() / widest), 1)
        figure.set_figwidth(max(figure.get_figwidth(), widest))
        figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(entries) // columns))
        where: dict[str, Any] = {"loc": "outside lower center", "ncols": columns}
        figure.legend(entries.values(), entries, frameon=False, fontsize="small", **where)
    return figure


def _literal(text: str) -> str:
    """matplotlib reads a formula between dollar signs, and hides a label that begins with `_`."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")
