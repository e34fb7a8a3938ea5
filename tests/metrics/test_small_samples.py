import numpy as np
import pytest
from scipy import stats

from catto_jax.data.readers.storage import InMemory
from catto_jax.methods.task_calibration.deciders import _with_intervals
from catto_jax.metrics import small_samples
from catto_jax.predictions.reading import read_predictions
from catto_jax.reports.intervals import intervals
from catto_jax.reports.settings import EvaluateSettings

OF_EIGHT = 1.959964**2 / (8 + 1.959964**2)  # Wilson's upper end for 0 of 8.
UNSEEN = stats.beta.ppf(0.975, 2 / 3, 8)  # The most weight of two thirds of a row, beside 8.


def wilson(hits, count):
    return list(stats.binomtest(hits, count).proportion_ci(method="wilson"))


def eight(right, sure=2.0, step=0.0):
    """The right rows come first. With a step, they are the surest."""
    rows = [{"logits": [sure - step * i, 0], "label": "AB"[i >= right]} for i in range(8)]
    return read_predictions(InMemory("rows", rows), "")


def ends(*sets):
    return intervals(sets * (3 - len(sets)), EvaluateSettings(predictions="rows"))


@pytest.mark.parametrize("right", [0, 4, 8])
def test_accuracy_has_wilsons_interval(right):
    assert ends(eight(right))[0]["accuracy"] == pytest.approx(wilson(right, 8))


@pytest.mark.parametrize("count", [50, 400])
def test_a_proportion_is_covered_whatever_it_is(count):
    hits, shares = np.arange(count + 1), np.linspace(0.0002, 0.9998, 5000)[:, None]
    low, high = small_samples.wilson_interval(hits / count, count)
    chances = stats.binom.pmf(hits, count, shares) * ((low <= shares) & (shares <= high))
    assert chances.sum(axis=1).min() >= 0.92


@pytest.mark.parametrize("spread", [0, 0.02, 0.3])
def test_a_means_ends_are_the_bayesian_bootstraps_with_a_row_at_the_bound(spread):
    random = np.random.default_rng(0)
    values = 0.1 + spread * random.random(60) ** 3
    weights = random.dirichlet([*np.ones(60), 2 / 3], 50_000)
    low = np.quantile(weights @ np.append(values, 0), 0.025)
    high = np.quantile(weights @ np.append(values, 1), 0.975)
    assert small_samples.mean_interval(values, (0, 1)) == pytest.approx([low, high], abs=0.001)


def test_on_many_rows_aurocs_interval_is_delongs():
    random = np.random.default_rng(0)
    correct = (random.random(3000) < 0.6).astype(float)
    confidence = (correct + random.normal(size=3000)).round(1)  # With ties.
    wins = (np.sign(confidence[correct == 1, None] - confidence[correct == 0]) + 1) / 2
    variance = sum(wins.mean(axis=1 - i).var() / wins.shape[i] for i in (0, 1))
    wanted = wins.mean() + np.array([-1.96, 1.96]) * variance**0.5
    found = small_samples.auroc_interval([(confidence, correct)])
    assert found == pytest.approx(wanted, abs=0.001)


def test_equal_rows_leave_room_for_other_kinds():
    own, _, difference = ends(eight(0))
    assert own.keys() == difference.keys() and "auroc" not in own
    assert min(high - low for low, high in own.values()) > 0.3
    assert difference["accuracy"] == pytest.approx([-UNSEEN, UNSEEN], abs=0.01)


def test_a_set_against_itself_differs_in_ece_by_nothing():
    difference = ends(eight(4, step=0.1))[2]
    assert difference["ece"] == difference["adaptive_ece"] == [0, 0]


def test_a_perfect_ranking_of_few_rows_proves_little():
    own, _, difference = ends(eight(4, step=0.1))
    assert own["auroc"][0] < 0.5 and own["auroc"][1] == 1
    assert difference["auroc"][1] > 0.4


def test_rows_without_a_confidence_count_in_accuracys_interval_alone():
    rows = [{"confidence": 0.9 - i / 20, "correct": i % 3 > 0} for i in range(8)]
    empty = [{"confidence": None, "correct": False, "no_confidence": "empty"}] * 4
    found, without = (ends(read_predictions(InMemory("r", x), ""))[0] for x in (rows + empty, rows))
    assert found.pop("accuracy") == pytest.approx(wilson(5, 12))
    assert found == {name: each for name, each in without.items() if name != "accuracy"}


def test_decisions_that_lost_nothing_may_yet_lose(catto, file, tmp_path):
    rows = file([{"probs": [0.9, 0.1], "label": 0}] * 8)
    result = catto("decide", predictions=rows, task_loss="zero_one", output=tmp_path / "o.jsonl")
    assert result["intervals"]["loss"] == pytest.approx(wilson(0, 8))


def test_deciders_that_never_differed_may_yet_differ():
    losses = dict.fromkeys(("constant", "greedy", "mbr"), np.zeros(8))
    found = _with_intervals(losses, np.array([[0, 4], [4, 0]]), 1)["mbr"]["intervals"]
    assert found["loss"] == pytest.approx([0, 4 * OF_EIGHT])
    assert found["against_greedy"] == pytest.approx([-4 * UNSEEN, 4 * UNSEEN], abs=0.04)
    assert found["against_mbr"] == [0, 0]


def test_the_best_constant_is_covered_where_all_are_as_good():
    costs, covered = 1 - np.eye(4), []
    for labels in np.random.default_rng(0).integers(4, size=(600, 50)):
        losses = {"constant": costs[labels, np.bincount(labels).argmax()]}
        low, high = _with_intervals(losses, costs, 1)["constant"]["intervals"]["loss"]
        covered.append(low <= 0.75 <= high)
    assert np.mean(covered) >= 0.94
