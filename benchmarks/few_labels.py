"""What a few labels are worth, with and without a reference. See docs/calibrating.md.

Both files hold labelled predictions of the same questions. Three rows in ten are for fitting, and
the labels are drawn from those, many times. The figures are means over the draws, on the others.
"""

import argparse

import numpy as np

from catto_jax import calibrators, metrics
from catto_jax.predictions.arrays import NO_LABEL, match
from catto_jax.predictions.reading import read_predictions
from catto_jax.runtime.doubles import in_double_precision

CASES = [*(("temperature", count) for count in (20, 30, 100)), ("few_labels", 30)]


@in_double_precision()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("predictions")
    parser.add_argument("reference")
    parser.add_argument("--columns", default="")
    parser.add_argument("--draws", type=int, default=100)
    args = parser.parse_args()
    rows, base = (read_predictions(x, args.columns) for x in (args.predictions, args.reference))
    rows, base = match(rows, base)
    fitting = np.arange(len(rows)) % 10 < 3
    own, reference, test = rows.take(fitting), base.values[fitting], rows.take(~fitting)
    truth, correct = np.eye(test.values.shape[1])[test.labels], test.outcomes()[1]

    def figures(method: str, count: int, seed: int) -> list[float]:
        known = np.random.RandomState(seed).permutation(len(own)) < count
        if method == "temperature":
            fit = calibrators.fit(method, own.values[known], labels=own.labels[known])
        else:
            labels = np.where(known, own.labels, NO_LABEL)
            fit = calibrators.fit(method, own.values, labels=labels, reference=reference)
        probs = np.exp(calibrators.apply(fit, test.values))
        ece = metrics.expected_calibration_error(confidence=probs.max(axis=1), correct=correct)
        return [probs.max(axis=1).mean(), float(ece), np.square(probs - truth).sum(axis=1).mean()]

    print(f"accuracy {correct.mean():.4f}; mean confidence, ECE and Brier, ± a standard error")
    for method, count in CASES:
        found = np.array([figures(method, count, seed) for seed in range(args.draws)])
        errors = found.std(axis=0, ddof=1) / args.draws**0.5
        print(method, count, *map("{:.4f} ± {:.4f}".format, found.mean(axis=0), errors), sep=" | ")


if __name__ == "__main__":
    main()
