"""One self-contained HTML page."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from catto_jax import files
from catto_jax.reports import plots
from catto_jax.reports.summary import Summary

_CURVES = {
    "loss": "Loss",
    "dpo_loss": "DPO loss",
    "calibration_loss": "Calibration term, before its weight",
    "rewards/margins": "Reward margin",
    "logps/chosen": "Log-probability of the chosen response",
    "grad_norm": "Gradient norm",
}
_COLUMNS = {
    "n": "n",
    "accuracy": "Accuracy",
    "mean_confidence": "Mean confidence",
    "ece": "ECE",
    "brier": "Brier",
    "nll": "NLL",
    "dpo_loss": "DPO loss",
    "rewards/accuracies": "Preference accuracy",
}


def write_report(
    path: Path,
    *,
    title: str,
    notes: Sequence[str],
    evaluations: Mapping[str, Mapping[str, Summary]],
    runs: Mapping[str, plots.History],
    flags: str = "",
) -> None:
    """Writes the page.

    Args:
        path: Where.
        title: The heading.
        notes: Paragraphs under it.
        evaluations: By evaluation set, the summaries to show side by side.
        runs: The curves to draw together, by name.
        flags: The flag file that repeats the run.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("catto_jax.reports", ""), autoescape=True, trim_blocks=True
    )
    environment.filters["diagram"] = lambda bins: plots.data_uri(plots.reliability_diagram(bins))
    curves = {
        caption: plots.data_uri(plots.curve(runs, metric))
        for metric, caption in (_CURVES.items() if runs else ())
    }
    page = environment.get_template("page.html").render(
        title=title,
        notes=notes,
        evaluations=evaluations,
        columns=_COLUMNS,
        curves=curves,
        flags=flags,
    )
    files.write_text(path, page)
