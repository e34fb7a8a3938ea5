"""`--calibrator` on `score` and `generate`, and a calibrator that meets other predictions."""

import json

import numpy as np
import pytest
from scipy.special import expit, logit, softmax

import catto_jax as catto
from catto_jax.inference import local_scoring
from catto_jax.runtime.errors import UserError

import tiny
from endpoint import written

QUESTIONS = tiny.questions(6)


@pytest.fixture(scope="module")
def scores(loaded):
    return catto.score(loaded, QUESTIONS)


@pytest.fixture(scope="module")
def fitted(scores):
    return catto.calibrate(scores, method="temperature")


def test_scores_come_calibrated_and_are_evaluated_so(loaded, scores, fitted):
    long = QUESTIONS[0] | {"id": "long", "question": "x" * 99}
    lines = catto.score(loaded, [*QUESTIONS, long], calibrator=fitted, max_length=99)
    wanted = softmax(np.array([x["logits"] for x in scores]) / fitted.params["temperature"], axis=1)
    np.testing.assert_allclose([x["probs"] for x in lines[:-1]], wanted, atol=1e-5)
    assert lines[0].keys() == fitted.apply(scores)[0].keys() and "logits" not in lines[0]
    result = catto.evaluate(lines, resamples=0)
    assert result["mean_confidence"] == pytest.approx(wanted.max(axis=1).mean(), abs=1e-5)
    assert (result["n"], result["skipped"]) == (6, 1)


def test_another_number_of_options_is_met_before_any_scoring(loaded, fitted, tmp_path, monkeypatch):
    stored = {
        "format_version": 1,
        "method": "vector",
        "params": {"weights": [1] * 3, "bias": [0] * 3},
    }
    (vector := tmp_path / "vector.json").write_text(json.dumps(stored))
    rows = [*QUESTIONS, {"question": "Two?", "choices": ["a", "b"]}]
    monkeypatch.delattr(local_scoring, "response_logps")
    with pytest.raises(UserError, match="row 7: 2 classes, but .* is for 3"):
        catto.score(loaded, rows, calibrator=vector)
    with pytest.raises(UserError, match="fitted on 'logits'"):
        catto.generate(loaded, rows, calibrator=fitted)
    with pytest.raises(UserError, match="`calibrator` is for questions"):
        catto.score(loaded, tiny.PAIRS, calibrator=fitted)
    warned = []
    monkeypatch.setattr(
        "catto_jax.predictions.calibrator_files._log.warning", lambda t, *a: warned.append(t % a)
    )
    with pytest.raises(NameError):  # A temperature serves any rows, so scoring begins.
        catto.score(loaded, rows, calibrator=fitted, answer_by="text")
    assert "rows of 3 options, unlike 1 of these" in warned[0] and "`answer_by`" in warned[1]


def test_files_that_do_not_suit_are_evaluated_with_a_warning(scores, fitted):
    def warnings(rows):
        return catto.evaluate(rows, calibrator=fitted, resamples=0).get("warnings", [""])[0]

    assert "another model" in warnings([x | {"made_by": {"model": "other"}} for x in scores])
    assert "already calibrated (temperature)" in warnings(fitted.apply(scores))
    assert not warnings([x | {"made_by": "another tool"} for x in scores]) and not warnings(scores)


def test_a_generated_answers_confidence_is_calibrated_after_the_pick(server, tmp_path):
    server.answer = lambda request: written([("A", 0.8), ("B", 0.6)][request["seed"] % 2])
    flags = {"data": QUESTIONS, "base_url": server.url, "num_samples": 2}
    stored = {"format_version": 1, "method": "platt", "params": {"slope": -1, "intercept": 0.3}}
    stored["fitted_on"] = {"form": "confidence", "models": ["hosted:small"]}
    (platt := tmp_path / "platt.json").write_text(json.dumps(stored))
    lines = catto.generate("small", **flags, calibrator=platt)
    wanted = pytest.approx(expit(0.3 - logit(0.8)))
    assert [(x["answer"], x["confidence"]) for x in lines] == [("A", wanted)] * 6
    assert lines.summary["mean_confidence"] == wanted
    server.answer = None
    with pytest.raises(UserError, match="another model than large"):
        catto.generate("large", **flags, calibrator=platt)
