"""How well TCE and ECE predict what task calibration gains on other rows. See docs/deciding.md.

A case is one file of labelled predictions, one of its groups, and one loss. Its rows are halved at
random, several times. TCE, ECE and the calibrator come from one half, and the gain from the other.
"""

import argparse
import json
from collections.abc import Iterator

import jax
import numpy as np
import scipy.stats
from jaxtyping import Array, Float

from catto_jax import calibrators, decisions, metrics
from catto_jax.methods.task_calibration.beliefs import of_predictions
from catto_jax.predictions.arrays import Predictions
from catto_jax.predictions.reading import read_predictions
from catto_jax.runtime.doubles import in_double_precision

RISKS = (0.25, 0.5, 0.75)


def cases(rows: Predictions, splits: int) -> Iterator[tuple[str, Float[np.ndarray, "splits 3"]]]:
    """For each loss and split: TCE, ECE and the gain, in loss a decision."""
    losses = {"zero_one": decisions.zero_one_costs(rows.values.shape[1])}
    losses |= {f"abstain at {risk}": decisions.abstention_costs(risk) for risk in RISKS}
    for name, costs in losses.items():
        yield name, np.array([halves(rows, name != "zero_one", costs, n) for n in range(splits)])


def halves(rows: Predictions, abstains: bool, costs: Array, seed: int) -> list[float]:
    probs, labels = map(np.asarray, of_predictions(rows, abstains))
    logits, first = np.log(probs), np.random.RandomState(seed).permutation(len(rows)) % 2 == 0
    tce = decisions.task_calibration_error(
        jax.random.key(seed), logits=logits[first], labels=labels[first], costs=costs, resamples=0
    )
    confidence, correct, *_ = rows.outcomes().take(first)
    ece = metrics.expected_calibration_error(confidence=confidence, correct=correct)
    calibrator = calibrators.fit("dirichlet", logits[first], labels=labels[first])
    before, after = (
        costs[labels[~first], decisions.mbr(beliefs=np.exp(each), costs=costs)].mean()
        for each in (logits[~first], calibrators.apply(calibrator, logits[~first]))
    )
    return [float(tce.estimate), float(ece), float(before - after)]


@in_double_precision()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--columns", default="")
    parser.add_argument("--by", default="", help="the field whose values make the groups")
    parser.add_argument(
        "--rows", type=int, default=500, help="of a group; smaller ones are left out"
    )
    parser.add_argument("--splits", type=int, default=3)
    args = parser.parse_args()
    named = {}
    for file in args.files:
        rows = read_predictions(file, args.columns, by=args.by)
        for group in dict.fromkeys(rows.groups):
            if len(own := np.flatnonzero(rows.groups == group)[: args.rows]) == args.rows:
                found = cases(rows.take(own), args.splits)
                named |= {f"{file}, {group}, {loss}": each for loss, each in found}
    by_split = np.stack([*named.values()], axis=1)
    result = {"tce, ece, gain": {name: each.mean(axis=0).tolist() for name, each in named.items()}}
    for column, name in enumerate(("tce", "ece")):
        # Within a split, so that no row serves on both sides of a correlation.
        pairs = [(split[:, column], split[:, 2]) for split in by_split]
        for measure in (scipy.stats.pearsonr, scipy.stats.spearmanr):
            result[f"{name}, {measure.__name__}"] = [measure(*pair)[0] for pair in pairs]
    print(json.dumps(result))


if __name__ == "__main__":
    main()
