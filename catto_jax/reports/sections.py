"""What a report says: its tables, its figures and the notes that explain them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from matplotlib.figure import Figure

from catto_jax.reports import columns, overlays, plots
from catto_jax.reports.columns import COUNTS, FURTHER, MAIN, OF_PAIRS, Row, heading
from catto_jax.reports.overlays import curve_of
from catto_jax.reports.plots import History
from catto_jax.reports.summary import Summary, flat
from catto_jax.reports.tables import Table

_CURVES = ("rewards/margins", "logps/chosen", "grad_norm")
_TOKEN_FIGURES = {
    "confidence": "confidence",
    "ref_confidence": "reference's confidence",
    "token_accuracy": "accuracy",
    "ref_token_accuracy": "reference's accuracy",
    "z": "z",
}
_ENTROPIES = {"entropy": "entropy", "ref_entropy": "reference's entropy"}


class Shaded(NamedTuple):
    """A text in pieces, each with a confidence or none; and its claims, each with a verdict."""

    pieces: list[tuple[str, float | None]]
    claims: list[tuple[str, float | None, str]]


Block = str | Table | Shaded | Mapping[str, Figure]  # The last: figures by caption.
Section = tuple[str, list[Block]]


def evaluation_section(name: str, summaries: Mapping[str, Summary]) -> Section:
    return f"Evaluation: {name}", list(_evaluation(summaries))


def training_section(runs: Mapping[str, History]) -> Section:
    return "Training", list(_training(runs))


def _training(runs: Mapping[str, History]) -> Iterator[Block]:
    """A curve for the loss, for each term that ran, and for a few other figures."""
    logged = dict.fromkeys(key for history in runs.values() for line in history for key in line)
    labels = {name: name if len(runs) > 1 else "" for name in runs}  # One needs no legend.

    def of_runs(key: str) -> Figure:
        return overlays.curves({"": {labels[n]: curve_of(runs[n], key) for n in runs}}, width=4)

    def of_each_run(caption: str, names: Mapping[str, str], log: bool = False) -> dict[str, Figure]:
        """With a line for each of the `names`."""
        found = {}
        for label, history in runs.items():
            if lines := {n: curve for key, n in names.items() if (curve := curve_of(history, key))}:
                title = f"{caption}: {label}" if len(runs) > 1 else caption
                found[title] = overlays.curves({"": lines}, width=4)
                if log and any(any(curve["value"]) for curve in lines.values()):
                    found[title].axes[0].set_yscale("log")
        return found

    def of_terms(group: str) -> dict[str, str]:
        return {key: key.removeprefix(group) for key in logged if key.startswith(group)}

    keys = ("loss", *columns.terms(logged), *_CURVES)
    yield {heading(key): of_runs(key) for key in keys if key in logged}
    yield "Each term is shown before its weight."
    if tokens := of_each_run("Confidence and accuracy", _TOKEN_FIGURES):
        yield tokens | of_each_run("Entropy", _ENTROPIES)
        yield (
            "Means over the chosen answers' tokens, before each update. A calibrated model's "
            "confidence follows its accuracy. CATTO's term pulls confidence towards z instead."
        )
    if norms := of_each_run("Each term's gradient norm", of_terms("grad_norms/"), log=True):
        yield norms | of_each_run("Cosine with the preference term", of_terms("grad_cosines/"))
        yield (
            "Each gradient includes its term's weight, so the largest steers the update. At a "
            "cosine of 1 a term does the preference term's work, and at −1 it undoes it."
        )


def difference_section(label: str, difference: Summary) -> Section:
    note = "Both are measured on the same rows. An interval that holds 0 shows no difference."
    notes = [note] if "intervals" in difference else []
    row = Row([label], flat(difference), signed=True)
    return "Paired comparison", [columns.table([""], [[row]], MAIN | FURTHER, notes)]


def estimators_section(estimators: Mapping[str, Summary]) -> Section:
    baseline = next(name for name, each in estimators.items() if "auroc_gain" not in each)
    headings = {"auroc": "AUROC", "auroc_gain": "Its gain", "prr": "PRR", "prr_gain": "Its gain"}
    rows = [Row([name, each.get("cost", "")], flat(each)) for name, each in estimators.items()]
    note = f"Gains are over {baseline}, on the same rows. An interval that holds 0 shows none."
    return "Estimators", [columns.table(["", "Needs"], [rows], headings, [note])]


def breakdown_section(field: str, by_label: Mapping[str, Mapping[str, Summary]]) -> Section:
    first, *others = by_label.values()
    rows = {
        f"{group or '(empty)'}{f', {label}' if others else ''}": groups[group]
        for group in first
        for label, groups in by_label.items()
    }
    return f"By {field}", [table(rows, COUNTS | MAIN)]


def all_figures(summaries: Mapping[str, Summary]) -> dict[str, dict[str, Figure]]:
    """By kind, then by label. Risk–coverage curves share one figure."""

    def each(kind: str) -> dict[str, Summary]:
        return {label: summary[kind] for label, summary in summaries.items() if kind in summary}

    bins, curves = each("reliability"), each("risk_coverage")
    return {
        "reliability": {
            k: overlays.reliability({"": {k: bins[k]}}, labels=[*bins], width=3.3) for k in bins
        },
        "histogram": {k: plots.confidence_histogram(v) for k, v in each("histogram").items()},
        "risk_coverage": {"": overlays.risk_coverage(curves)} if curves else {},
    }


def _evaluation(summaries: Mapping[str, Summary]) -> Iterator[Block]:
    first = next(iter(summaries.values()))
    # The top Brier score stands in for the whole one, which a confidence alone cannot give.
    has_brier = all(each.get("brier") is not None for each in summaries.values())
    lesser = "top_brier" if has_brier else "brier"
    yield table(summaries, [key for key in COUNTS | MAIN if key != lesser])
    terms = columns.terms(key for each in summaries.values() for key in each)
    if (of_training := table(summaries, [*OF_PAIRS, *terms])).header[1:]:
        yield of_training
    further = [lesser, *FURTHER, *(key for key in first if "@" in key)]
    if "auroc" in first and (more := table(summaries, further)).header[1:]:
        yield more
    yield from _left_out(summaries)
    yield from _picks(summaries)
    drawn = all_figures(summaries)
    if drawn["reliability"]:
        yield {f"Reliability: {label}": figure for label, figure in drawn["reliability"].items()}
        yield f"{overlays.DOTS} The upright lines are 95% Wilson intervals."
    if drawn["histogram"]:
        shown = {f"Confidence: {label}": figure for label, figure in drawn["histogram"].items()}
        risks = drawn["risk_coverage"]
        yield shown | ({"Risk against coverage": risks[""]} if risks else {})
    for label, summary in summaries.items():
        if rule := summary.get("abstention"):
            yield f"Abstention, {label}: {_abstention(rule)}"


def _abstention(rule: Summary) -> str:
    rows = "these rows"
    if "fitted_rows_left_out" in rule:
        rows = f"the {rule['n']:,} rows that the calibrator was not fitted on"
    text = (
        f"answering only above a confidence of {rule['threshold']} keeps {rule['coverage']:.1%} of "
        f"{rows}, {rule['accuracy']:.1%} of them right."
    )
    if "no_guarantee" in rule:
        return f"{text} There is no guarantee for new rows, since {rule['no_guarantee']}."
    return (
        f"{text} On new rows like these, accuracy is at least {rule['target_accuracy']:.1%}, with "
        f"{1 - rule['failure_rate']:.1%} confidence."
    )


def _left_out(summaries: Mapping[str, Summary]) -> Iterator[str]:
    """The figures that cannot be had, by reason."""
    names: dict[str, dict[str, None]] = {}
    for summary in summaries.values():
        for key, reason in summary.get("undefined", {}).items():
            names.setdefault(reason, {})[heading(key)] = None
    for reason, headings in names.items():
        yield f"No value for {', '.join(headings)}: {reason}."


def _picks(summaries: Mapping[str, Summary]) -> Iterator[Block]:
    """Of answers that were sampled."""
    picks = {
        label: each["accuracy_of"] | {"intervals": each.get("accuracy_of_intervals", {})}
        for label, each in summaries.items()
        if "accuracy_of" in each
    }
    if picks:
        counts = {summaries[label].get("num_samples", "k") for label in picks}
        k = counts.pop() if len(counts) == 1 else "k"
        headings = {
            "one_sample": "One sample",
            "greedy": "Greedy",
            "majority_vote": f"Majority vote of {k}",
            "confidence_at_k": f"Confidence@{k}",
            "best_of_k": f"Best of {k}",
        }
        yield table(picks, headings)
        yield (
            f"The accuracy of each way to answer. Confidence@{k} takes the most confident of {k} "
            "samples, and the other figures on this page are of that answer. No way to pick a "
            f"sample can beat the best of {k}."
        )


def table(summaries: Mapping[str, Summary], keys: Iterable[str]) -> Table:
    """A row for each summary. Where `keys` is a mapping, it gives the headings."""
    return columns.table([""], [[Row([k], flat(each)) for k, each in summaries.items()]], keys)
