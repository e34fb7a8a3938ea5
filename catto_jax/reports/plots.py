"""The report's figures."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from catto_jax.runtime import files

History = Sequence[Mapping[str, Any]]  # The lines of a metrics.jsonl.

# Okabe and Ito's colours and Tol's wine, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255")


def confidence_histogram(counts: Mapping[str, Sequence[int]]) -> Figure:
    """Equal-width bins, with one stacked layer for each kind of row."""
    figure = Figure(figsize=(3.1, 2.4), layout="constrained")
    axes, below = plain(figure.subplots()), np.zeros(())
    for colour, (name, layer) in zip(COLOURS, counts.items(), strict=False):
        width = 1 / len(layer)
        centres = (np.arange(len(layer)) + 0.5) * width
        axes.bar(centres, layer, 0.9 * width, below, color=colour, label=name)
        below = below + np.asarray(layer)
    axes.set(xlim=(0, 1), ylim=(0, 1.05 * below.max()), xlabel="confidence", ylabel="count")
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize="small")
    return figure


def intervals(summaries: Mapping[str, Mapping[str, Any]], key: str) -> Figure:
    """One figure of each summary, as a dot on its interval."""
    figure = Figure(figsize=(6.0, 0.8 + 0.28 * len(summaries)), layout="constrained")
    axes, places = plain(figure.subplots()), range(len(summaries))
    low, high = zip(*(each["intervals"][key] for each in summaries.values()), strict=True)
    axes.hlines(places, low, high, color=COLOURS[0], lw=1.3)
    axes.scatter([each[key] for each in summaries.values()], places, 20, COLOURS[0], zorder=3)
    axes.set_yticks(places, list(summaries))
    axes.invert_yaxis()
    axes.set_xlabel(key)
    return figure


def stated_against_internal(stated: np.ndarray, internal: np.ndarray) -> Figure:
    figure = Figure(figsize=(3.1, 3.1), layout="constrained")
    axes = plain(figure.subplots())
    axes.plot([0, 100], [0, 100], color="#888888", lw=1, ls="--")
    axes.scatter(
        100 * internal,
        100 * stated,
        9,
        COLOURS[0],
        alpha=0.35,
        lw=0,
        clip_on=False,
        rasterized=True,
    )
    axes.set(xlim=(0, 100), ylim=(0, 100), xlabel="internal, $C_i$ (%)", ylabel="stated, $C_v$ (%)")
    return figure


def gap_histogram(gaps: np.ndarray) -> Figure:
    figure = Figure(figsize=(3.1, 2.4), layout="constrained")
    axes = plain(figure.subplots())
    axes.hist(100 * gaps, np.linspace(-100, 100, 41).tolist(), color=COLOURS[0], rwidth=0.9)
    axes.set(xlim=(-100, 100), xlabel="$ε = C_v − C_i$ (points)", ylabel="count")
    return figure


def save(figure: Figure, stem: Path) -> None:
    """As PDF and PNG. The PDF's fonts are TrueType, since publishers refuse Type 3."""
    for kind in ("pdf", "png"):
        with files.staged(stem.with_suffix(f".{kind}")) as path, rc_context({"pdf.fonttype": 42}):
            figure.savefig(path, format=kind, dpi=300)


def data_uri(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def plain(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)
    return axes
