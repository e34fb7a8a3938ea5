"""What is said of stated confidence beside internal confidence."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from catto_jax import metrics
from catto_jax.predictions.arrays import outcomes_of_answers
from catto_jax.reports import plots, sections
from catto_jax.reports.summary import Summary, figures, summarize, with_undefined
from catto_jax.runtime.doubles import in_double_precision

Lines = Sequence[Mapping[str, Any]]

_COLLAPSED, _FEW_PARSED = 0.8, 0.95
_CONFIDENCES = ("verbalized", "confidence")
_HEADINGS = {
    "n": "n",
    "parsed": "Share parsed",
    "accuracy": "Accuracy",
    "spearman": "Spearman's ρ",
    "gap_std": "σ_ε",
    "mean_abs_gap": "Mean |ε|",
    "gap_standard_error": "σ_M",
    "constant_abs_gap": "Mean |ε| of the best constant",
}


@in_double_precision()
def summarize_stated(lines: Lines) -> Summary:
    """DCA's figures, with ε in points; and how well each confidence fits correctness."""
    answered = [line for line in lines if "skipped" not in line]
    stated, internal = _confidences(lines)
    summary: Summary = {"n": len(answered), "parsed": len(stated) / len(answered)}
    if graded := [line["correct"] for line in answered if "correct" in line]:
        summary["accuracy"] = float(np.mean(graded))
    if len(stated) < 2:
        names = (*metrics.Alignment._fields, "constant_abs_gap")
        return with_undefined(summary, dict.fromkeys(names, "fewer than two answers were parsed"))
    found = metrics.confidence_alignment(
        stated=jnp.asarray(100 * stated), internal=jnp.asarray(100 * internal)
    )
    summary |= {name: float(value) for name, value in found._asdict().items()}
    summary["constant_abs_gap"] = float(100 * np.abs(internal - np.median(internal)).mean())
    summary |= {name: figures(each) for name, each in _calibration(lines).items()}
    constant = {"spearman": "one of the confidences is constant"}
    return with_undefined(summary, constant if math.isnan(summary["spearman"]) else {})


def warnings(when: str, lines: Lines) -> Iterator[str]:
    stated, answered = _confidences(lines)[0], sum("skipped" not in line for line in lines)
    if len(stated) < _FEW_PARSED * answered:
        yield (
            f"{when.capitalize()} training, {answered - len(stated)} of {answered} responses could "
            "not be read. They are left out of the figures of ε."
        )
    for value, count in collections.Counter(stated.tolist()).most_common(1):
        if count > max(_COLLAPSED * len(stated), 1):
            yield (
                f"{when.capitalize()} training, stated confidence has collapsed: {count} of "
                f"{len(stated)} responses say {value:.0%}. A constant can lower mean |ε| and still "
                "tell nothing."
            )


def sections_of(
    lines: Mapping[str, Lines], summaries: Mapping[str, Summary], history: plots.History
) -> Iterator[sections.Section]:
    pairs = {when: _confidences(each) for when, each in lines.items()}
    scatters = {f"Confidences, {k}": plots.stated_against_internal(*v) for k, v in pairs.items()}
    gaps = {f"ε, {k}": plots.gap_histogram(v[0] - v[1]) for k, v in pairs.items()}
    note = "ε is the stated confidence C_v less the answer's probability C_i, in points."
    yield (
        "Alignment on held-out questions",
        [sections.table(summaries, _HEADINGS), note, scatters | gaps],
    )
    fits = {f"{k}, {when}": v for when in lines for k, v in _calibration(lines[when]).items()}
    if fits:
        yield sections.evaluation_section("is either confidence right?", fits)
    yield sections.training_section({"": history})


def before_and_after(before: Lines, after: Lines) -> Figure:
    figure = plots.stated_against_internal(*_confidences(after))
    axes, (stated, internal) = figure.axes[0], _confidences(before)
    axes.collections[0].set_label("after")
    grey: dict[str, Any] = {"color": "#888888", "marker": "x", "lw": 0.6, "clip_on": False}
    axes.scatter(100 * internal, 100 * stated, 9, label="before", zorder=0.9, **grey)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize="small")
    return figure


def _with_both(lines: Lines) -> Lines:
    return [line for line in lines if all(line.get(name) is not None for name in _CONFIDENCES)]


def _confidences(lines: Lines) -> tuple[np.ndarray, np.ndarray]:
    stated, internal = ([line[name] for line in _with_both(lines)] for name in _CONFIDENCES)
    return np.array(stated, float), np.array(internal, float)


def _calibration(lines: Lines) -> dict[str, Summary]:
    read = [line for line in _with_both(lines) if "correct" in line]
    said = [{**line, "confidence": line["verbalized"]} for line in read]
    both: dict[str, Lines] = {"stated": said, "internal": read} if read else {}
    return {name: summarize(outcomes_of_answers(each)) for name, each in both.items()}
