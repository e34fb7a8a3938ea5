"""How often each 95% interval holds the truth, on simulated rows. See docs/intervals.md."""

import argparse

import jax
import numpy as np
from jaxtyping import Float
from populations import APART, NEAR_TWINS, POPULATIONS, SIZE, Model, Pair
from scipy.special import softmax

from catto_jax import decisions, metrics
from catto_jax.reports.intervals import intervals
from catto_jax.reports.settings import EvaluateSettings
from catto_jax.runtime.doubles import in_double_precision

Trials = Float[np.ndarray, "trials 2"]  # The ends, less the truth.

# Beliefs from the true logits, and the task's costs.
BELIEFS = {
    "calibrated": (lambda true: true, decisions.zero_one_costs),
    "biased": (lambda true: 1.5 * true + np.array([2.5, 0, -1, 0.5]), decisions.zero_one_costs),
    "overconfident ratings": (lambda true: 3 * true, decisions.l1_costs),
    "classes confused": (lambda true: true + 0.9 * np.roll(true, 1, 1), decisions.zero_one_costs),
}


@in_double_precision()
def true_figures(model: Model) -> dict[str, float]:
    confidence, correct, logp, squares = model.predictions.outcomes()
    expected = {"confidence": confidence, "correct": model.chance}
    figures = {
        "accuracy": correct.mean(),
        "mean_confidence": confidence.mean(),
        "brier": np.mean(squares - 2 * np.exp(logp) + 1),
        "top_brier": np.mean((confidence - correct) ** 2),
        "nll": -logp.mean(),
        "auroc": metrics.auroc(confidence=confidence, correct=correct),
        "ece": metrics.expected_calibration_error(**expected),
        "adaptive_ece": metrics.adaptive_calibration_error(**expected),
    }
    return {name: float(value) for name, value in figures.items()}


def evaluate_errors(
    pair: Pair, rows: int, trials: int, seed: int = 0, resamples: int = 1000
) -> dict[str, Trials]:
    """Of each interval of `evaluate --compare_to`, by names such as "ece, difference"."""
    first, second = map(true_figures, pair)
    truths = {"first": first, "second": second}
    truths["difference"] = {name: first[name] - second[name] for name in first}
    random = np.random.default_rng(seed)
    options = EvaluateSettings(predictions="simulated", resamples=resamples)
    errors: dict[str, list[np.ndarray]] = {}
    for drawn in random.integers(SIZE, size=(trials, rows)):
        found = intervals([model.predictions.take(drawn) for model in pair], options)
        for (which, truth), each in zip(truths.items(), found, strict=True):
            for name, ends in each.items():
                errors.setdefault(f"{name}, {which}", []).append(np.subtract(ends, truth[name]))
    return {name: np.array(each) for name, each in errors.items()}


@in_double_precision()
def tce_errors(name: str, rows: int, trials: int, seed: int = 0) -> Trials:
    random, (distorted, kind) = np.random.default_rng(seed), BELIEFS[name]
    true, costs = 1.2 * random.normal(size=(SIZE, 4)), kind(4)
    logits, labels = distorted(true), np.argmax(true + random.gumbel(size=true.shape), axis=1)
    beliefs, calibrated = softmax(logits, axis=1), softmax(true, axis=1)
    truth = decisions.excess_cost(beliefs=beliefs, calibrated=calibrated, costs=costs).mean()
    found = [
        decisions.task_calibration_error(
            jax.random.key(0), logits=logits[drawn], labels=labels[drawn], costs=costs
        )
        for drawn in random.integers(SIZE, size=(trials, rows))
    ]
    return np.array([each.interval - truth for each in found])


def coverage(errors: Trials) -> float:
    return float(np.mean((errors[:, 0] < 1e-9) & (errors[:, 1] > -1e-9)))


def width(errors: Trials) -> float:
    return float(np.mean(errors[:, 1] - errors[:, 0]))


def power(pair: Pair, rows: int, trials: int, seed: int = 0) -> float:
    """How often the paired interval shows that the first model's ECE is the higher."""
    difference = true_figures(pair[0])["ece"] - true_figures(pair[1])["ece"]
    errors = evaluate_errors(pair, rows, trials, seed)["ece, difference"]
    return float(np.mean(errors[:, 0] + difference > 0))


def most_power(pair: Pair, rows: int, miss: float = 0.025) -> float:
    """That of any interval, where both models give the same answers (Neyman and Pearson).

    Were each answer's chance midway between its two confidences, the ECEs would be equal, and the
    interval could lie above 0 in a share `miss` of samples at most. No test tells the population
    from that one better than their likelihood ratio does.
    """
    random = np.random.default_rng(0)
    drawn = random.integers(SIZE, size=(20_000, rows))
    true = pair[0].chance[drawn].clip(1e-9, 1 - 1e-9)
    midway = np.mean([each.predictions.outcomes().confidence for each in pair], axis=0)[drawn]
    midway = midway.clip(1e-9, 1 - 1e-9)
    of_right, of_wrong = np.log(true / midway), np.log((1 - true) / (1 - midway))
    null, actual = (
        np.where(random.random(drawn.shape) < chance, of_right, of_wrong).sum(axis=1)
        for chance in (midway, true)
    )
    return float(np.mean(actual > np.quantile(null, 1 - miss)))


def print_coverage(pairs: dict[str, Pair], rows: int, trials: int, again: int) -> None:
    """The least of many noisy shares is too low, so that population is run again on new rows."""
    found: dict[str, dict[tuple[str, str], Trials]] = {}
    for seed, (name, pair) in enumerate(pairs.items()):
        for key, errors in evaluate_errors(pair, rows, trials, seed).items():
            figure = key.replace(", first", "").replace(", second", "")
            found.setdefault(figure, {})[name, key] = errors
    print(f"figure at {rows} rows | coverage | median width | worst population | its coverage")
    for figure, each in sorted(found.items()):
        shares = {case: coverage(errors) for case, errors in each.items()}
        name, key = min(shares, key=shares.__getitem__)
        resamples = 1000 if "ece" in figure else 1  # No other figure draws any.
        worst = coverage(evaluate_errors(pairs[name], rows, again, len(pairs), resamples)[key])
        mean, typical = np.mean([*shares.values()]), np.median([*map(width, each.values())])
        print(f"{figure} | {mean:.1%} | {typical:.3f} | {name} | {worst:.1%}", flush=True)
    for name in NEAR_TWINS:
        print(f"{name}: {width(found['ece, difference'][name, 'ece, difference']):.3f} wide")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[50, 400])
    parser.add_argument("--trials", type=int, default=150, help="for each population")
    parser.add_argument("--again", type=int, default=1000, help="trials for the worst one")
    parser.add_argument("--tce_trials", type=int, default=50)
    given = parser.parse_args()
    pairs = {name: make(np.random.default_rng([1, 2])) for name, make in POPULATIONS.items()}
    for name in APART:
        found, most = power(pairs[name], 150, 3 * given.trials), most_power(pairs[name], 150)
        print(f"{name}: found in {found:.0%} at 150 rows, of at most {most:.0%}")
    for rows in given.rows:
        print_coverage(pairs, rows, given.trials, given.again)
        for name in BELIEFS if given.tce_trials else ():
            errors = tce_errors(name, rows, given.tce_trials)
            print(f"TCE, {name}: covers {coverage(errors):.0%}, {width(errors):.3f} wide")


if __name__ == "__main__":
    main()
