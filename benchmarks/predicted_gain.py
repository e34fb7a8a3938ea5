"""How well TCE and ECE predict what task calibration gains on other rows. See docs/deciding.md.

Each folder is one that `catto compare` wrote. Its questions are halved at random, several times.
TCE, ECE and the calibrator come from one half, and the gain from the other.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

from catto_jax import calibrators, decisions, metrics
from catto_jax.predictions.calibrator_files import inputs
from catto_jax.predictions.reading import read_predictions
from catto_jax.tasks.catalogue import find_task


def halves(folder: Path, task: str, splits: int) -> np.ndarray:
    """For each split: TCE, ECE and the gain, in loss a decision."""
    rows, costs = read_predictions(str(folder / "beliefs.jsonl"), ""), find_task(task).costs()
    values = np.asarray(inputs(rows))
    logits = np.log(np.stack([1 - values, values], 1)) if values.ndim == 1 else values
    _, questions = np.unique([id_.split("/")[0] for id_ in rows.ids], return_inverse=True)

    def of_split(seed: int) -> list[float]:
        places = np.random.RandomState(seed).permutation(questions.max() + 1)[questions]
        first = places < (questions.max() + 1) // 2
        own = {"logits": jnp.asarray(logits[first]), "labels": jnp.asarray(rows.labels[first])}
        tce = decisions.task_calibration_error(
            jax.random.key(seed), **own, costs=costs, groups=places[first], resamples=0
        )
        ece = metrics.expected_calibration_error(
            confidence=np.exp(logits[first].max(axis=1)),
            correct=logits[first].argmax(axis=1) == rows.labels[first],
        )
        calibrator = calibrators.fit("dirichlet", own["logits"], labels=own["labels"])
        before, after = (
            costs[rows.labels[~first], decisions.mbr(beliefs=jnp.exp(each), costs=costs)].mean()
            for each in (logits[~first], calibrators.apply(calibrator, logits[~first]))
        )
        return [float(tce.estimate), float(ece), before - after]

    return np.array([of_split(seed) for seed in range(splits)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="TASK=FOLDER")
    parser.add_argument("--splits", type=int, default=5)
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    named = [run.split("=", 1) for run in args.runs]
    found = np.stack([halves(Path(folder), task, args.splits) for task, folder in named])
    result = {"tce, ece, gain": dict(zip(args.runs, found.mean(axis=1).tolist(), strict=True))}
    for column, name in enumerate(("tce", "ece")):
        # Within a split, so that no row serves on both sides of a correlation.
        pairs = [(split[:, column], split[:, 2]) for split in found.swapaxes(0, 1)]
        for measure in (scipy.stats.pearsonr, scipy.stats.spearmanr):
            result[f"{name}, {measure.__name__}"] = [measure(*pair)[0] for pair in pairs]
    print(json.dumps(result))


if __name__ == "__main__":
    main()
