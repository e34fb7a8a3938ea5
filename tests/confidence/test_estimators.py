"""The formulas beside lm-polygraph's and by hand, and the similarities that they read."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from catto_jax import confidence, metrics
from catto_jax.grading.overlap import word_overlap
from catto_jax.inference.similarity import Similarity

import simulated

GIVEN = simulated.answers()


def arrays(classes):
    """With two samples of padding, which hold values that would show."""
    lengths = np.array([*map(len, GIVEN["token_logps"])])
    found = {"is_token": np.arange(5)[None] < lengths[:, None]}
    found["token_logps"] = np.array([np.pad(x, (0, 5 - len(x))) for x in GIVEN["token_logps"]])
    per_sample = {name: GIVEN[name] for name in ("sample_logps", "similarities")}
    for name, values in (per_sample | {"classes": np.array(classes)}).items():
        found[name] = np.pad(values, [(0, 0), (0, 2)])
    return found | {"is_sample": np.tile(np.arange(9) < 7, (12, 1))}


@pytest.mark.parametrize(
    "name", ["mean_token", "sequence", "cocoa", "semantic_entropy", "discrete_entropy"]
)
def test_each_score_is_minus_lm_polygraphs_uncertainty(golden, name):
    wanted, estimator = golden("lm-polygraph"), confidence.ESTIMATORS[name]
    scores = jax.jit(lambda given: estimator.function(confidence.Answers(given.get)))
    found = scores(arrays(wanted["classes"]))
    np.testing.assert_allclose(-found, wanted["uncertainty"][name], atol=1e-5)
    shown = np.asarray(estimator.as_confidence(jnp.sort(found)))
    assert shown[0] >= 0 and shown[-1] <= 1 and (np.diff(shown) >= 0).all()


def test_the_classes_are_lm_polygraphs_from_far_fewer_of_its_comparisons(golden):
    asked = []

    def supported(claims):
        asked.extend(claims)
        return [GIVEN["supports"][int(q), int(other), int(own)] for q, own, other in claims]

    found = Similarity(supported).classes([(str(i), [*"0123456"]) for i in range(12)])
    numbered = [np.unique(own, return_inverse=True)[1].tolist() for own in found]
    assert numbered == golden("lm-polygraph")["classes"]
    assert len(asked) == len(set(asked)) < 12 * 7 * 7 * 0.4


def test_the_others_by_hand():
    assert confidence.similarity(jnp.array([True, False, True, True])) == 0.75
    assert confidence.p_true(no=math.log(0.1), yes=math.log(0.3)) == pytest.approx(0.75)
    halves = confidence.discrete_entropy(jnp.array([0, 0, 2, 2]))
    assert halves == pytest.approx(math.log(2))


def test_the_prediction_rejection_ratio_is_lm_polygraphs(golden):
    sure, correct = simulated.top(*simulated.predictions())
    with jax.enable_x64(True):
        found = float(metrics.prediction_rejection_ratio(confidence=sure, correct=correct))
    assert found == pytest.approx(golden("lm-polygraph")["prr_over_all_orders"], abs=1e-9)
    assert found == pytest.approx(golden("lm-polygraph")["prr"], abs=2e-3)
    tied = metrics.prediction_rejection_ratio(confidence=np.ones(8), correct=np.arange(8) % 2)
    assert tied == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("question", "answer", "other", "share"),
    [
        ("Who wrote it?", "Sinclair Lewis", "It was LEWIS, in 1930.", 0.5),
        ("Which Sinclair won?", "Sinclair Lewis", "Upton Sinclair", 0),
        ("Lewis or Upton?", "Lewis", "Lewis", 1),
        ("Which country?", "The country is Portugal.", "Portuguese", 1),
        ("Mars or Venus?", "I think Mars", "I think Venus", 0.5),
        ("Paris is the capital.\nWhich is it?", "probably Paris", "probably Lyon", 0.5),
        ("When?", "1234567", "1234568", 0),
        ("Is it red?", "It is not red.", "It is red.", 0),
        ("哪里?", "北京", "在北京市", 1),
        ("Which sign?", "%", "&", 0),
    ],
)
def test_word_overlap(question, answer, other, share):
    assert word_overlap(question, answer, other) == share
