"""The report's figures."""

import base64
import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

History = Sequence[Mapping[str, float]]  # The lines of a metrics.jsonl.

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
_MOST_POINTS = 500


def curve(runs: Mapping[str, History], metric: str) -> Figure:
    """One metric against the update. A long run is drawn as means over equal spans."""
    figure = Figure(figsize=(4.2, 2.6), layout="constrained")
    axes = _plain(figure.subplots())
    for i, (name, history) in enumerate(runs.items()):
        points = np.array([(line["step"], line[metric]) for line in history])
        spans = np.array_split(points, min(len(points), _MOST_POINTS))
        steps, values = np.array([span.mean(axis=0) for span in spans]).T
        marker = "." if len(steps) < 30 else ""
        axes.plot(
            steps, values, color=_COLOURS[i % len(_COLOURS)], lw=1.3, marker=marker, label=name
        )
    axes.set_xlabel("update")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if len(runs) > 1:
        axes.legend(frameon=False, fontsize="small")
    return figure


def reliability_diagram(bins: Mapping[str, Sequence[float]]) -> Figure:
    """Accuracy against mean confidence for each bin, above the bins' counts."""
    counts, confidence, accuracy = (np.array(bins[k]) for k in ("counts", "confidence", "accuracy"))
    width, filled = 1 / len(counts), counts > 0
    centres = (np.arange(len(counts)) + 0.5) * width

    figure = Figure(figsize=(3.1, 3.7), layout="constrained")
    top, bottom = map(_plain, figure.subplots(2, sharex=True, height_ratios=(3.2, 1)))
    top.plot([0, 1], [0, 1], color="#888888", lw=1, ls="--")
    top.vlines(confidence[filled], confidence[filled], accuracy[filled], color=_COLOURS[1], lw=1)
    area = 12 + 130 * counts[filled] / counts.sum()
    top.scatter(confidence[filled], accuracy[filled], area, _COLOURS[0], zorder=3, clip_on=False)
    top.set(xlim=(0, 1), ylim=(0, 1), ylabel="accuracy")
    bottom.bar(centres, counts, 0.9 * width, color="#9db8cc")
    bottom.set(xlabel="confidence", ylabel="count")
    bottom.yaxis.set_major_locator(MaxNLocator(2, integer=True))
    return figure


def data_uri(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _plain(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)
    return axes
