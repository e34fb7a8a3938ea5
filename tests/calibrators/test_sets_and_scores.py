"""Conformal sets, scores of any range, and the threshold that a calibrator's file holds."""

import json

import jax
import numpy as np
import pytest
from scipy.special import expit

import catto_jax
from catto_jax import calibrators
from catto_jax.predictions import calibrator_files
from catto_jax.predictions.reading import read_predictions

import simulated
import tiny

LOGITS, LABELS = simulated.predictions()


@pytest.mark.parametrize(("count", "coverage"), [(1000, 0.9), (60, 0.8), (99, 0.9)])
def test_the_sets_are_mapies(golden, count, coverage):
    """Where (n + 1) times the coverage is whole, MAPIE cuts one row later than it needs to."""
    with jax.enable_x64(True):
        fitted = calibrators.fit(
            "conformal", LOGITS[:count], labels=LABELS[:count], coverage=coverage
        )
        sets = np.asarray(calibrators.prediction_sets(fitted, LOGITS[-200:]))
    found = ["".join(map(str, np.flatnonzero(each))) for each in sets]
    wanted = golden("mapie")[f"{count},{coverage}"]
    assert all({*ours} <= {*theirs} for ours, theirs in zip(found, wanted, strict=True))
    assert found == wanted or count == 99


def test_apply_adds_the_sets_and_evaluate_their_coverage(catto, file, tmp_path):
    """Of nine rows the ninth likeliest label decides, and its probability is 0.1."""
    rows = [{"probs": [p, 1 - p], "label": 0} for p in np.arange(1, 10) / 10]
    flags = {"method": "conformal", "coverage": 0.9, "output": tmp_path / "sets.json"}
    assert "needs 9 labelled rows, not 8" in catto.refusal(
        "calibrate", predictions=file(rows[1:]), **flags
    )
    catto("calibrate", predictions=file(rows), **flags)

    new = [{"probs": [0.1, 0.9], "label": 0}, {"probs": [0.95, 0.05], "label": 1}]
    flags = {"predictions": file([*new, {"skipped": "long"}]), "calibrator": flags["output"]}
    catto("apply", **flags, output=tmp_path / "out.jsonl")
    lines = tiny.read_jsonl(tmp_path / "out.jsonl")
    assert [line.get("set") for line in lines] == [[0, 1], [0], None]
    assert lines[1]["probs"] == pytest.approx([0.95, 0.05])
    result = catto("evaluate", **flags, resamples=0)
    assert (result["set_coverage"], result["mean_set_size"]) == (0.5, 1.5)


def test_sets_need_options_and_coverage_needs_sets():
    answers = [{"confidence": 0.5, "correct": True}] * 20
    with pytest.raises(catto_jax.UserError, match="probability of every option"):
        catto_jax.calibrate(answers, method="conformal")
    with pytest.raises(catto_jax.UserError, match="is for `method='conformal'`"):
        catto_jax.calibrate(answers, coverage=0.8)


def scored(count, seed):
    """The log-odds of a right answer are a - b. `loss` falls as a rises, and has a long tail."""
    rng = np.random.RandomState(seed)
    a, b = rng.normal(size=(2, count)) * 1.5
    correct = rng.uniform(size=count) < expit(a - b)
    rows = zip(a.tolist(), b.tolist(), correct.tolist(), strict=True)
    lines = [{"Loss": 40 * np.exp(-x), "scores": {"b": y - 900}, "correct": z} for x, y, z in rows]
    return [{"id": f"{seed}/{i}"} | line for i, line in enumerate(lines)], expit(a - b)


def test_scores_of_any_range_are_combined_on_a_few_hundred_labels(tmp_path):
    (rows, _), (new, truth) = scored(300, 0), scored(1000, 1)
    errors = {}
    for names in ("b", "loss,b"):
        catto_jax.calibrate(rows, scores=names, output=tmp_path / "c.json")
        fitted = calibrator_files.load(tmp_path / "c.json")
        errors[names] = np.abs([line["confidence"] for line in fitted.apply(new)] - truth).mean()
    assert errors["loss,b"] < 0.08 < 0.15 < errors["b"]

    result = catto_jax.evaluate(new, calibrator=fitted, resamples=50)
    assert "baseline" not in result and list(result["estimators"]) == ["loss", "b", "calibrated"]
    assert result["estimators"]["calibrated"]["auroc"] == pytest.approx(result["auroc"])
    with pytest.raises(catto_jax.UserError, match="row 2: no finite score 'loss'"):
        fitted.apply([new[0], new[1] | {"Loss": None}])


@pytest.mark.parametrize(("names", "used"), [("b", 1000), ("loss,b", 500)])
def test_the_threshold_in_a_file_holds_its_accuracy_on_new_rows(tmp_path, names, used):
    """One score keeps its order whatever is fitted, so all of its rows can choose the threshold."""
    (rows, _), (new, truth) = scored(1000, 2), scored(2000, 3)
    path = tmp_path / "c.json"
    fitted = catto_jax.calibrate(rows, scores=names, target_accuracy=0.7, output=path)
    rule = json.loads(path.read_text())["abstention"]
    assert rule["n"] == used

    lines = fitted.apply(new)
    answered = np.array([not line["abstain"] for line in lines])
    assert answered.tolist() == [line["confidence"] > rule["threshold"] for line in lines]
    assert truth[answered].mean() > 0.7 and answered.mean() > 0.15
    assert catto_jax.evaluate(new, calibrator=path, resamples=0)["answered"] == answered.mean()
    with pytest.raises(catto_jax.UserError, match="cannot show an accuracy of 0.999"):
        catto_jax.calibrate(rows, scores=names, target_accuracy=0.999)


def test_sets_for_90_percent_cover_that_on_the_8b_logits(shared_data, golden):
    rows = read_predictions(str(shared_data / "mmlu_llama3_logits/cali_8B.csv"), "")
    covered = []
    for seed in range(20):
        fitting, new = np.split(np.random.RandomState(seed).permutation(len(rows)), [1000])
        fitted = calibrators.fit("conformal", rows.values[fitting], labels=rows.labels[fitting])
        sets = np.asarray(calibrators.prediction_sets(fitted, rows.values[new]))
        covered.append(sets[np.arange(len(new)), rows.labels[new]].mean())
        assert sets.sum(axis=1).mean() <= golden("mapie")["sizes_on_8b"][seed] + 1e-9
    assert 0.89 < np.mean(covered) < 0.91
