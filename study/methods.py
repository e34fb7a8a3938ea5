"""Writes the tables of docs/dca.md, litcab.md and estimating.md, from study/predictions alone."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from redraw import DOCS, with_tables
from scipy.stats import rankdata

from catto_jax import calibrators, metrics
from catto_jax.confidence import ESTIMATORS
from catto_jax.methods.litcab.baselines import NAMES
from catto_jax.metrics.small_samples import auroc_interval, mean_interval
from catto_jax.runtime import files
from catto_jax.runtime.doubles import in_double_precision

PREDICTIONS = Path(__file__).parent / "predictions"
DCA = {
    "before": "the format alone",
    "dpo": "the paper's DPO",
    "soft_targets": "**soft targets**",
    "calibrated": "soft targets, calibrated",
}
LITCAB = {
    "before": "The model's own",
    "paper": "The authors' layer and loss",
    "after": "**The config**",
} | NAMES

Columns = dict[str, Array]  # A value for each question, in one order. NaN where there is none.
Row = dict[str, str]


def read(folder: str, name: str) -> Columns:
    text = files.read_text(PREDICTIONS / folder / f"{name}.jsonl")
    lines = [json.loads(line) for line in text.strip().split("\n")]
    lines = [line | line.get("scores", {}) for line in lines]
    fields = ("confidence", "correct", "verbalized", *ESTIMATORS)
    return {k: jnp.asarray(np.array([line.get(k) for line in lines], float)) for k in fields}


def where_known(rows: Any, values: Array) -> Any:
    return jax.tree.map(lambda column: column[~jnp.isnan(values)], rows)


def shown(value: Array, ends: Any, form: str) -> str:
    if jnp.isnan(value):
        return "–"
    return f"{value:{form}} ({ends[0]:{form}} to {ends[1]:{form}})".replace("-", "−")


def spearman_interval(stated: np.ndarray, internal: np.ndarray) -> list[float]:
    """As a mean of each row's influence on ρ, which is found by leaving the row out."""

    def rho(kept: np.ndarray) -> float:
        a, b = (rankdata(each[kept]) - (kept.sum() + 1) / 2 for each in (stated, internal))
        return a @ b / (np.sqrt((a @ a) * (b @ b)) or 1)

    count = len(stated)
    whole, without = rho(np.ones(count, bool)), np.array([*map(rho, ~np.eye(count, dtype=bool))])
    # A row at the very ends of both rankings counts for 3, or -3, and it also moves the others.
    bounds = -3 - 2 * whole, 3 - 2 * whole
    ends = mean_interval(whole + (count - 1) * (without.mean() - without), bounds)
    return np.clip(ends, -1, 1).tolist()


def ratio_interval(own: np.ndarray, other: np.ndarray) -> list[float]:
    """Of the ratio of two means of values from 0 to 1, as a mean of each row's influence on it."""
    ratio, scale = own.mean() / other.mean(), other.mean()
    bounds = ratio - ratio / scale, ratio + 1 / scale
    return mean_interval(ratio + (own - ratio * other) / scale, bounds)


def outcomes(columns: Columns) -> Columns:
    return {name: columns[name] for name in ("confidence", "correct")}


def calibration(own: Columns, start: Columns) -> Row:
    """Differences are paired, on the questions to which `own` gives a confidence."""
    is_start = own is start
    own, start = where_known((outcomes(own), outcomes(start)), own["confidence"])
    if len(own["correct"]) < 2:
        return {"n": str(len(own["correct"]))}
    ece = metrics.expected_calibration_error
    row = {
        "n": str(len(own["correct"])),
        "accuracy": f"{own['correct'].mean():.3f}",
        "mean confidence": f"{own['confidence'].mean():.3f}",
        "ECE": f"{ece(**own):.3f}",
        "top Brier": f"{metrics.top_brier_score(**own).mean():.3f}",
        "AUROC": f"{metrics.auroc(**own):.3f}".replace("nan", "–"),
    }
    if is_start:
        return row
    baseline = start["confidence"], start["correct"]
    ends = metrics.calibration_error_interval(jax.random.key(0), **own, baseline=baseline)
    return row | {
        "change in ECE": shown(ece(**own) - ece(**start), ends, "+.3f"),
        "change in AUROC": shown(
            metrics.auroc(**own) - metrics.auroc(**start),
            auroc_interval(jax.device_get([(own["confidence"], own["correct"]), baseline])),
            "+.3f",
        ),
    }


def alignment(own: Columns, start: Columns) -> Row:
    parsed = where_known(own, own["verbalized"])
    stated, internal = parsed["verbalized"], parsed["confidence"]
    found = metrics.confidence_alignment(stated=stated, internal=internal)
    gaps, of_constant = (np.abs(internal - each) for each in (stated, jnp.median(internal)))
    gains = own["correct"] - start["correct"]
    change = shown(gains.mean(), mean_interval(np.asarray(gains), (-1, 1)), "+.3f")
    excess = found.mean_abs_gap / of_constant.mean() - 1
    return {
        "parsed": f"{len(stated) / len(own['correct']):.1%}",
        "accuracy": f"{own['correct'].mean():.3f}",
        "its change": "" if own is start else change,
        "ρ": shown(found.spearman, spearman_interval(*jax.device_get((stated, internal))), ".2f"),
        "σ_ε": f"{100 * found.gap_std:.1f}",
        r"mean \|ε\|": f"{100 * found.mean_abs_gap:.1f}",
        "of the best constant": f"{100 * of_constant.mean():.1f}",
        "against that": shown(excess, np.subtract(ratio_interval(gaps, of_constant), 1), "+.0%"),
    }


def combined(found: Columns) -> Array:
    """As `calibrate` combines scores. Each fifth of the rows is rated by a fit to the others."""
    scores, labels = jnp.stack([found[k] for k in ESTIMATORS], 1), found["correct"].astype(int)
    fold, rated = np.arange(len(labels)) % 5, []
    for each in range(5):
        fitted = calibrators.fit("logistic", scores[fold != each], labels=labels[fold != each])
        rated.append(calibrators.apply(fitted, scores))
    return jnp.stack(rated)[fold, np.arange(len(labels))]


def estimators(name: str) -> dict[str, Row]:
    """On the answers that have a confidence. Changes are paired with `mean_token`."""
    found = read("estimators", name)
    shares = {f"`{k}`": each.as_confidence(found[k]) for k, each in ESTIMATORS.items()}
    if (PREDICTIONS / "estimators" / f"{name}_litcab.jsonl").exists():
        shares["LitCab"] = read("estimators", f"{name}_litcab")["confidence"]
    shares["all eight, combined"] = combined(found)
    shares, correct = where_known((shares, found["correct"]), sum(shares.values()))
    runs = {label: {"confidence": x, "correct": correct} for label, x in shares.items()}
    rows = {label: calibration(own, runs["`mean_token`"]) for label, own in runs.items()}
    return {
        label: {k: x for k, x in rows[label].items() if k != "change in ECE"}
        | {"PRR": f"{metrics.prediction_rejection_ratio(**own):.3f}".replace("-", "−")}
        for label, own in runs.items()
    }


def table(rows: Mapping[str, Row]) -> str:
    heads = list({name: None for row in rows.values() for name in row})
    lines: list[Sequence[str]] = [["", *heads], ["---", *["---:"] * len(heads)]]
    lines += [[label, *(row.get(name, "") for name in heads)] for label, row in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables() -> Iterator[tuple[str, str]]:
    runs = {label: read("dca_sciq", name) for name, label in DCA.items()}
    start = runs[DCA["before"]]
    yield "alignment", table({label: alignment(own, start) for label, own in runs.items()})
    stated = {label: own | {"confidence": own["verbalized"]} for label, own in runs.items()}
    both = {"`C_i`, the format alone": start} | stated
    yield "stated", table({label: calibration(own, start) for label, own in both.items()})
    for folder in sorted(PREDICTIONS.glob("litcab_*")):
        kept = [name for name in LITCAB if (folder / f"{name}.jsonl").exists()]
        methods = {LITCAB[name]: read(folder.name, name) for name in kept}
        start = methods[LITCAB["before"]]
        yield folder.name, table({k: calibration(own, start) for k, own in methods.items()})
    for name in ("sciq", "triviaqa"):
        yield f"estimators_{name}", table(estimators(name))


@in_double_precision()
def pages() -> dict[Path, str]:
    made, paths = dict(tables()), (DOCS / "dca.md", DOCS / "litcab.md", DOCS / "estimating.md")
    return {path: with_tables(path, made) for path in paths}


if __name__ == "__main__":
    for path, text in pages().items():
        files.write_text(path, text)
