"""What a reference and a few labels are worth. See docs/calibrating.md.

Given two files of labelled predictions of the same questions, it measures that pair. Given none,
it measures simulated pairs. Three rows in ten are for fitting, and the labels are drawn from those,
many times. The figures are means over the draws, on the other rows. With --coverage it counts how
often the interval of `few_labels` holds the temperature at which mean confidence equals accuracy.
"""

import argparse

import numpy as np
from jaxtyping import Float, Int

from catto_jax import calibrators, metrics
from catto_jax.calibrators.label_free import temperature_for
from catto_jax.predictions.arrays import NO_LABEL
from catto_jax.predictions.reading import read_matched
from catto_jax.runtime.doubles import in_double_precision

Logits = Float[np.ndarray, "n options"]
Pair = tuple[Logits, Logits, Int[np.ndarray, " n"]]  # The model, the reference and the labels.

METHODS = [("daca", 0), ("label_free", 0), ("few_labels", 30)]
METHODS += [("temperature", count) for count in (20, 30, 100)]
# The model's skill and the reference's, the share of noise that they have in common, and the factor
# by which the reference's logits are too large.
SIMULATED = {
    "as accurate": (1.6, 1.6, 0.6, 1),
    "weaker": (2.9, 2.2, 0.3, 1),
    "much weaker": (1.6, 0.8, 0.6, 1),
    "stronger": (1.3, 1.8, 0.6, 1),
    "overconfident": (1.6, 1.6, 0.6, 2),
}


def simulate(skill: float, theirs: float, shared: float, excess: float) -> Pair:
    """Each model sees the right option raised under Gaussian noise, by more on easy questions."""
    rng, count = np.random.RandomState(0), 6000
    labels, noise = rng.randint(4, size=count), rng.normal(size=(count, 4))
    ease = rng.normal(size=(count, 1))

    def true_logits(skill: float) -> Logits:
        lift = skill * np.exp(0.6 * ease + 0.35 * rng.normal(size=ease.shape) - 0.25)
        own = shared**0.5 * noise + (1 - shared) ** 0.5 * rng.normal(size=noise.shape)
        return lift * (lift * np.eye(4)[labels] + own)

    return 3 * true_logits(skill), excess * true_logits(theirs), labels


def measure(name: str, pair: Pair, draws: int) -> None:
    fitting = np.arange(len(pair[2])) % 10 < 3
    (own, reference, known), (test, base, labels) = (
        [each[part] for each in pair] for part in (fitting, ~fitting)
    )
    correct = test.argmax(axis=1) == labels

    def figures(method: str, count: int, seed: int) -> list[float]:
        drawn = np.random.RandomState(seed).permutation(len(own)) < count
        if method == "temperature":
            fit = calibrators.fit(method, own[drawn], labels=known[drawn])
        else:
            some = np.where(drawn, known, NO_LABEL)
            fit = calibrators.fit(method, own, labels=some, reference=reference)
        probs = np.exp(calibrators.apply(fit, test))
        ece = metrics.expected_calibration_error(confidence=probs.max(axis=1), correct=correct)
        brier = metrics.brier_score(probs=probs, labels=labels).mean()
        return [fit.params["temperature"], probs.max(axis=1).mean(), ece, brier]

    theirs = np.mean(base.argmax(axis=1) == labels)
    print(f"{name}: accuracy {correct.mean():.4f}, the reference's {theirs:.4f}")
    print("method | labels | τ | mean confidence | ECE | Brier | ECE's standard error")
    for method, count in METHODS:
        found = np.array([figures(method, count, seed) for seed in range(draws if count else 1)])
        error = found[:, 2].std() / max(len(found) - 1, 1) ** 0.5
        print(method, count, *map("{:.4f}".format, [*found.mean(axis=0), error]), sep=" | ")


def coverage(name: str, pair: Pair, draws: int) -> None:
    """The pair is the population. Each draw is of 500 rows, of which the first are labelled."""
    truth = temperature_for(pair[0], np.mean(pair[0].argmax(axis=1) == pair[2]))

    def covers(count: int, seed: int) -> bool:
        rows = np.random.RandomState([count, seed]).randint(len(pair[2]), size=500)
        own, reference, labels = (each[rows] for each in pair)
        labels[count:] = NO_LABEL
        ends = calibrators.fit("few_labels", own, labels=labels, reference=reference).params
        return bool(ends["temperature_low"] <= truth <= ends["temperature_high"])

    shares = {n: np.mean([covers(n, seed) for seed in range(draws)]) for n in (30, 50, 400)}
    print(name, *(f"{n} labels: {share:.1%}" for n, share in shares.items()), sep=" | ", flush=True)


@in_double_precision()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", metavar="PREDICTIONS REFERENCE")
    parser.add_argument("--columns", default="")
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--coverage", action="store_true")
    args = parser.parse_args()
    run = coverage if args.coverage else measure
    if not args.files:
        for name, settings in SIMULATED.items():
            run(name, simulate(*settings), args.draws)
    elif len(args.files) == 2:
        rows, base = read_matched(args.files[0], args.files[1], args.columns)
        run(args.files[0], (rows.values, base.values, rows.labels), args.draws)
    else:
        parser.error("give two files, or none")


if __name__ == "__main__":
    main()
