import numpy as np
import pytest
from scipy import stats

from catto_jax.data.readers.storage import InMemory
from catto_jax.methods.task_calibration.deciders import _with_intervals
from catto_jax.metrics import small_samples
from catto_jax.options import EvaluateOptions
from catto_jax.predictions.reading import read_predictions
from catto_jax.reports.intervals import intervals

OF_EIGHT = 1.959964**2 / (8 + 1.959964**2)  # Wilson's upper end for 0 of 8.


def wilson(hits, count):
    return list(stats.binomtest(hits, count).proportion_ci(method="wilson"))


def eight(right, sure=2.0, step=0.0):
    """The right rows come first. With a step, they are the surest."""
    rows = [{"logits": [sure - step * i, 0], "label": "AB"[i >= right]} for i in range(8)]
    return read_predictions(InMemory("rows", rows), "")


def ends(*sets):
    return intervals(sets * (3 - len(sets)), EvaluateOptions(predictions="rows"))


@pytest.mark.parametrize("right", [0, 1, 4, 7, 8])
def test_accuracy_has_wilsons_interval(right):
    assert ends(eight(right))[0]["accuracy"] == pytest.approx(wilson(right, 8))


def test_equal_rows_give_no_interval_that_is_a_point():
    own, _, difference = ends(eight(0))
    assert own.keys() == {
        "accuracy",
        "mean_confidence",
        "brier",
        "top_brier",
        "ece",
        "adaptive_ece",
    }
    assert own.keys() == difference.keys()
    assert own["ece"] == pytest.approx([1 / (1 + np.exp(-2)) - OF_EIGHT, 1])
    assert difference["accuracy"] == pytest.approx([-OF_EIGHT, OF_EIGHT])
    assert min(high - low for low, high in [*own.values(), *difference.values()]) > 0.3
    assert ends(eight(8), eight(0))[2]["accuracy"] == pytest.approx([1 - 2 * OF_EIGHT, 1])


def test_a_perfect_ranking_of_few_rows_proves_little():
    own, _, difference = ends(eight(4, step=0.1))
    low, high = own["auroc"]
    # Hanley and McNeil's variance, with 4 rows of each kind, at the low end.
    q1, q2 = low / (2 - low), 2 * low**2 / (1 + low)
    variance = (low * (1 - low) + 3 * (q1 - low**2) + 3 * (q2 - low**2)) / 16
    assert (high, 1 - low) == pytest.approx((1, 1.959964 * variance**0.5))
    assert difference["auroc"] == pytest.approx([-wilson(0, 4)[1], wilson(0, 4)[1]])


def test_an_ordinary_sample_keeps_its_bootstrap_interval():
    values = np.linspace(0.2, 0.4, 20)
    assert small_samples.mean_interval([0.28, 0.32], values, (0, 1)) == [0.28, 0.32]
    assert small_samples.auroc_interval([0.7, 0.8], 0.75, 20, 20) == [0.7, 0.8]


def test_decisions_that_lost_nothing_may_yet_lose(catto, file, tmp_path):
    rows = file([{"probs": [0.9, 0.1], "label": 0}] * 8)
    result = catto("decide", predictions=rows, task_loss="zero_one", output=tmp_path / "o.jsonl")
    assert result["intervals"]["loss"] == pytest.approx(wilson(0, 8))


def test_deciders_that_never_differed_may_yet_differ():
    found = _with_intervals({"constant": np.zeros(8), "mbr": np.zeros(8)}, (0, 4))["mbr"]
    assert found["intervals"]["loss"] == pytest.approx([0, 4 * OF_EIGHT])
    assert found["intervals"]["against_constant"] == pytest.approx([-4 * OF_EIGHT, 4 * OF_EIGHT])
    assert found["intervals"]["against_mbr"] == [0, 0]
