"""What a report says: its tables, its figures and the notes that explain them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from matplotlib.figure import Figure

from catto_jax.reports import overlays, plots
from catto_jax.reports.overlays import curve_of
from catto_jax.reports.plots import History
from catto_jax.reports.summary import Summary
from catto_jax.reports.tables import ABSENT, Cell, Table

_TERMS = {
    "dpo_loss": "DPO loss",
    "ipo_loss": "IPO loss",
    "hinge_loss": "Hinge loss",
    "robust_loss": "Robust DPO loss",
    "sigmoid_norm_loss": "DPO loss per token",
    "apo_zero_loss": "APO-zero loss",
    "simpo_loss": "SimPO loss",
    "calibration_loss": "Calibration term",
    "sft_loss": "SFT term",
    "kl_loss": "KL term",
    "rcft_loss": "RCFT term",
}
_CURVES = {
    "rewards/margins": "Reward margin",
    "logps/chosen": "Log-probability of the chosen response",
    "grad_norm": "Gradient norm",
}
_TOKEN_FIGURES = {"confidence": "confidence", "token_accuracy": "accuracy", "z": "z"}
_MAIN = {
    "n": "n",
    "no_confidence": "No confidence",
    "ungraded": "Ungraded",
    "accuracy": "Accuracy",
    "mean_confidence": "Mean confidence",
    "ece": "ECE",
    "ece_noise_floor": "ECE's noise floor",
    "brier": "Brier",
    "top_brier": "Top Brier",
    "nll": "NLL",
    "bas": "BAS",
    "rewards/accuracies": "Preference accuracy",
}
_FURTHER = {
    "rms_ce": "RMS calibration error",
    "mce": "MCE",
    "adaptive_ece": "Adaptive ECE",
    "smooth_ece": "Smooth ECE",
    "classwise_ece": "Class-wise ECE",
    "auroc": "AUROC",
    "aurc": "AURC",
}
_HEADINGS = _MAIN | _FURTHER | {"abstention": "The abstention threshold"}
_COUNTS = ("n", "no_confidence", "ungraded", "replies", "unread", "cut")


class Shaded(NamedTuple):
    """A text in pieces, each with a confidence or none; and its claims, each with a verdict."""

    pieces: list[tuple[str, float | None]]
    claims: list[tuple[str, float | None, str]]


Block = str | Table | Shaded | Mapping[str, Figure]  # The last: figures by caption.
Section = tuple[str, list[Block]]


def evaluation_section(name: str, summaries: Mapping[str, Summary]) -> Section:
    return f"Evaluation: {name}", list(_evaluation(summaries))


def training_section(runs: Mapping[str, History]) -> Section:
    """A curve for the loss, for each term that ran, and for a few other figures."""
    logged = dict.fromkeys(key for history in runs.values() for line in history for key in line)
    captions = {"loss": "Loss"} | term_headings(logged)
    captions |= {key: caption for key, caption in _CURVES.items() if key in logged}
    labels = {name: name if len(runs) > 1 else "" for name in runs}  # One needs no legend.
    curves = {
        caption: overlays.curves({"": {labels[n]: curve_of(runs[n], key) for n in runs}}, width=4)
        for key, caption in captions.items()
    }
    return "Training", [curves, "Each term is shown before its weight.", *_diagnostics(runs)]


def _diagnostics(runs: Mapping[str, History]) -> Iterator[Block]:
    """For each run, a figure of each kind, with a line for each quantity."""

    def figures(caption: str, names: Mapping[str, str], log: bool = False) -> dict[str, Figure]:
        found = {}
        for label, history in runs.items():
            if lines := {n: curve for key, n in names.items() if (curve := curve_of(history, key))}:
                title = f"{caption}: {label}" if len(runs) > 1 else caption
                found[title] = overlays.curves({"": lines}, width=4)
                if log and any(any(curve["value"]) for curve in lines.values()):
                    found[title].axes[0].set_yscale("log")
        return found

    def of_terms(group: str) -> dict[str, str]:
        keys = (key for history in runs.values() for line in history for key in line)
        return {key: key.removeprefix(group) for key in keys if key.startswith(group)}

    if tokens := figures("Confidence and accuracy", _TOKEN_FIGURES):
        yield tokens
        yield (
            "Means over the chosen answers' tokens, before each update. A calibrated model's "
            "confidence follows its accuracy. CATTO's term pulls confidence towards z instead."
        )
    if norms := figures("Each term's gradient norm", of_terms("grad_norms/"), log=True):
        yield norms | figures("Cosine with the preference term", of_terms("grad_cosines/"))
        yield (
            "Each gradient includes its term's weight, so the largest steers the update. At a "
            "cosine of 1 a term does the preference term's work, and at −1 it undoes it."
        )


def term_headings(keys: Iterable[str]) -> dict[str, str]:
    """For those of the keys that are a term's. The calibration term's two sides count as one."""
    sides = ("calibration_chosen_loss", "calibration_rejected_loss")
    return {
        key: _TERMS.get(key, f"Term “{key.removesuffix('_loss')}”")
        for key in keys
        if key.endswith("_loss") and key not in sides
    }


def difference_section(label: str, difference: Summary) -> Section:
    note = "Both are measured on the same rows. An interval that holds 0 shows no difference."
    signed = table({label: difference}, _HEADINGS, sign="+")
    return "Paired comparison", [signed, note] if "intervals" in difference else [signed]


def breakdown_section(field: str, by_label: Mapping[str, Mapping[str, Summary]]) -> Section:
    first, *others = by_label.values()
    rows = {
        f"{group or '(empty)'}{f', {label}' if others else ''}": groups[group]
        for group in first
        for label, groups in by_label.items()
    }
    return f"By {field}", [table(rows, _MAIN)]


def all_figures(summaries: Mapping[str, Summary]) -> dict[str, dict[str, Figure]]:
    """By kind, then by label. Risk–coverage curves share one figure."""

    def each(kind: str) -> dict[str, Summary]:
        return {label: summary[kind] for label, summary in summaries.items() if kind in summary}

    curves = each("risk_coverage")
    return {
        "reliability": {k: plots.reliability_diagram(v) for k, v in each("reliability").items()},
        "histogram": {k: plots.confidence_histogram(v) for k, v in each("histogram").items()},
        "risk_coverage": {"": plots.risk_coverage(curves)} if curves else {},
    }


def _evaluation(summaries: Mapping[str, Summary]) -> Iterator[Block]:
    first = next(iter(summaries.values()))
    # The top Brier score stands in for the whole one, which a confidence alone cannot give.
    has_brier = all(each.get("brier") is not None for each in summaries.values())
    yield table(summaries, [key for key in _MAIN if key != ("top_brier" if has_brier else "brier")])
    if terms := term_headings(key for each in summaries.values() for key in each):
        yield table(summaries, terms)
    further = ["top_brier" if has_brier else "brier", *_FURTHER, *(k for k in first if "@" in k)]
    if "auroc" in first and (more := table(summaries, further)).header[1:]:
        yield more
    if first.get("ece") is not None:
        yield _explanation(has_brier, "intervals" in first)
    if any(each.get("no_confidence") for each in summaries.values()):
        yield (
            "A reply has no confidence if it is empty, or if the server gave no true "
            "log-probability for it. It counts in n and in accuracy, and in no other figure."
        )
    yield from _left_out(summaries)
    yield from _replies(summaries)
    if "pairs" in first:
        yield (
            "This set holds pairs. Accuracy, confidence, ECE, Brier and NLL are those of the "
            "next-token predictions on the chosen responses, and n counts their tokens. Preference "
            "accuracy is the share of pairs with a positive reward margin; while the model equals "
            "its reference, every margin is zero."
        )
    drawn = all_figures(summaries)
    if drawn["reliability"]:
        yield {f"Reliability: {label}": figure for label, figure in drawn["reliability"].items()}
        yield (
            "A calibrated model's dots lie on the dashed line; a dot below it is overconfident. "
            "The lines through the dots are 95% Wilson intervals."
        )
    if drawn["histogram"]:
        shown = {f"Confidence: {label}": figure for label, figure in drawn["histogram"].items()}
        yield shown | dict(
            zip(["Risk against coverage"], drawn["risk_coverage"].values(), strict=False)
        )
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


def _explanation(has_brier: bool, has_intervals: bool) -> str:
    text = "Lower is better for ECE, Brier and NLL."
    if not has_brier:
        text = (
            "Lower is better for ECE and for Top Brier, the mean squared gap between an answer's "
            "confidence and whether it is right."
        )
    text += (
        " The noise floor is the ECE that a perfectly calibrated model would score on this many "
        "rows."
    )
    return f"{text} Small figures are 95% intervals." if has_intervals else text


def _left_out(summaries: Mapping[str, Summary]) -> Iterator[str]:
    """The figures that cannot be had, by reason."""
    names: dict[str, dict[str, None]] = {}
    for summary in summaries.values():
        for key, reason in summary.get("undefined", {}).items():
            names.setdefault(reason, {})[_HEADINGS.get(key, key)] = None
    for reason, headings in names.items():
        yield f"No value for {', '.join(headings)}: {reason}."


def _replies(summaries: Mapping[str, Summary]) -> Iterator[Block]:
    """Of generated answers."""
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
    if counted := {label: each for label, each in summaries.items() if "replies" in each}:
        yield table(counted, {"replies": "Replies", "unread": "Unread", "cut": "Cut"})
        yield (
            "In an unread reply no answer was found, and it counts as wrong. A cut reply met the "
            "limit on new tokens, and was graded as it stood."
        )


def table(summaries: Mapping[str, Summary], keys: Iterable[str], sign: str = "") -> Table:
    """A row for each summary, and a column for each key with a value in any.

    Where `keys` is a mapping, it gives the headings.
    """
    headings = _HEADINGS | (dict(keys) if isinstance(keys, Mapping) else {})
    shown = [key for key in keys if any(each.get(key) is not None for each in summaries.values())]

    def cell(summary: Summary, key: str) -> Cell:
        if (value := summary.get(key)) is None:
            return Cell(ABSENT)
        ends = summary.get("intervals", {}).get(key, ())
        text = f"{value:,}" if key in _COUNTS else f"{value:{sign}.3f}"
        return Cell(text, " to ".join(f"{end:{sign}.3f}" for end in ends))

    rows = [[Cell(label), *(cell(each, key) for key in shown)] for label, each in summaries.items()]
    return Table(["", *(headings.get(key, key) for key in shown)], rows, 1)
