"""What `calibrate --method=auto` does to a model's Brier score. See docs/calibrating.md.

Each figure is the change on 5,000 new rows, as a mean over draws of the labelled rows. In brackets
is the change that the true temperature gives.
"""

import argparse

import numpy as np
from scipy import special

from catto_jax import calibrators
from catto_jax.calibrators.fitting import brier_scores
from catto_jax.runtime.doubles import in_double_precision

# The number of options and the spread of the true logits. One option means a confidence alone.
MODELS = [(1, 1.5), (2, 0.5), (2, 1.5), (4, 1.3), (10, 2.5)]
TEMPERATURES = (1, 2, 3)


def draw(
    rng: np.random.RandomState, count: int, options: int, spread: float, too_sure: float
) -> tuple[np.ndarray, np.ndarray]:
    true = rng.normal(size=(count, options)) * spread
    if options == 1:
        return special.expit(too_sure * true[:, 0]), (true[:, 0] > rng.logistic(size=count)) * 1
    return too_sure * true, (true + rng.gumbel(size=true.shape)).argmax(axis=1)


def measure(options: int, spread: float, too_sure: float, labels: int, draws: int) -> str:
    rng = np.random.RandomState(1)
    new = draw(rng, 5000, options, spread, too_sure)
    true = calibrators.Calibrator("temperature", {"temperature": np.float64(too_sure)})
    fits = [
        calibrators.choose(*draw(rng, labels, options, spread, too_sure)).calibrator
        for _ in range(draws)
    ]
    before, best, *after = (
        float(brier_scores(each, *new).mean())
        for each in (calibrators.Calibrator("none", {}), true, *fits)
    )
    return f"{np.mean(after) - before:+.4f} ({best - before:+.3f})"


@in_double_precision()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, default=30)
    parser.add_argument("--draws", type=int, default=500)
    args = parser.parse_args()
    print("options", "spread", *(f"τ = {each}" for each in TEMPERATURES), sep=" | ")
    for model in MODELS:
        found = (measure(*model, each, args.labels, args.draws) for each in TEMPERATURES)
        print(*model, *found, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
