"""`auto` leaves a model alone until the labels show a fault."""

import json
from pathlib import Path

import numpy as np
import pytest

import catto_jax
from catto_jax import calibrators
from catto_jax.runtime.doubles import in_double_precision

import simulated
import tiny

STUDY = Path(__file__).parents[2] / "study/predictions/sciq_1_7b"


def draw(rng, count, options, temperature):
    """Too sure by that temperature. With 0 options, confidences and whether each is right."""
    if not options:
        true = rng.beta(4, 2, size=count)
        return 1 / (1 + (1 / true - 1) ** temperature), (rng.rand(count) < true) * 1
    true = rng.normal(size=(count, options)) * 1.3
    return true * temperature, (true + rng.gumbel(size=true.shape)).argmax(axis=1)


def brier(values, labels):
    if values.ndim == 1:
        return np.square(values - labels).mean()
    return np.square(simulated.softmax(values) - np.eye(values.shape[1])[labels]).sum(1).mean()


@in_double_precision()
def mean_change_in_brier(options, temperature, draws):
    rng = np.random.RandomState(options)
    new, labels = draw(rng, 2000, options, temperature)
    after = []
    for _ in range(draws):
        values, known = draw(rng, 30, options, temperature)
        rows = {"logits": values, "label": known} if options else {}
        fitted = catto_jax.calibrate(rows or {"confidence": values, "correct": known})
        assert fitted.method in ("none", "temperature", "platt")
        after.append(brier(np.asarray(calibrators.apply(fitted.calibrator, new)), labels))
    return np.mean(after) - brier(new, labels)


@pytest.mark.parametrize("options", [0, 2, 4, 10])
def test_30_labels_spare_a_calibrated_model_and_repair_an_overconfident_one(options):
    assert mean_change_in_brier(options, 1, 150) < 0.005
    assert mean_change_in_brier(options, 3, 30) < -0.015


def test_doing_nothing_is_saved_loaded_and_applied(catto, file, tmp_path):
    rows = [{"id": i, "probs": [0.75, 0.25, 0], "label": int(i % 4 == 0)} for i in range(32)]
    saved, output = tmp_path / "c.json", tmp_path / "new.jsonl"
    assert catto("calibrate", predictions=file(rows), output=saved)["method"] == "none"
    for new in ({"probs": [0.5, 0.49, 0, 0]}, {"confidence": 1.0}):
        catto("apply", predictions=file([new]), calibrator=saved, output=output)
        (line,) = tiny.read_jsonl(output)
        assert all(line[name] == pytest.approx(new[name], abs=1e-15) for name in new)


def test_answers_that_are_all_right_do_not_become_certain():
    fitted = catto_jax.calibrate([{"logits": [1, 0, 0], "label": 0}] * 30)
    assert 0.8 < fitted.apply([{"logits": [1, 0, 0]}])[0]["confidence"] < 0.99


def test_one_sure_mistake_does_not_flatten_the_other_rows():
    rows = [{"confidence": 0.9, "correct": i % 10 > 0} for i in range(59)]
    assert catto_jax.calibrate([*rows, {"confidence": 1, "correct": False}]).method == "none"


@pytest.mark.parametrize(("divisor", "method"), [(3, "none"), (1, "few_labels")])
def test_a_reference_helps_only_once_the_labels_show_a_fault(divisor, method):
    logits, reference, labels = simulated.pair(1.3, 1.3, 0.7, count=1000)
    logits = logits / divisor
    rows = simulated.lines(logits, labels)[:30] + simulated.lines(logits)[30:]
    assert catto_jax.calibrate(rows, reference=simulated.lines(reference)).method == method


@pytest.mark.parametrize("method", ["label_free", "daca"])
def test_a_method_without_labels_says_that_it_harms_a_calibrated_model(method):
    rows, base = tiny.read_jsonl(STUDY / "instruct.jsonl"), STUDY / "base.jsonl"
    (said,) = catto_jax.calibrate(rows, reference=base, method=method).summary["warnings"]
    assert "worse" in said and "rises from 0.338" in said
    bare = [{"id": row["id"], "logits": row["logits"]} for row in rows]
    (said,) = catto_jax.calibrate(bare, reference=base, method=method).summary["warnings"]
    assert "from 76% to" in said and "harm" in said


@pytest.mark.slow
def test_many_rows_show_the_letters_bias_of_an_8b_model(catto, shared_data, tmp_path):
    table, saved = shared_data / "mmlu_llama3_logits/cali_8B.csv", tmp_path / "c.json"
    header, *lines = table.read_text().splitlines()
    (some := tmp_path / "some.csv").write_text("\n".join([header, *lines[::3]]))
    result = catto("calibrate", predictions=some, output=saved)
    assert result["method"] in ("vector", "dirichlet", "matrix")
    assert len(json.loads(saved.read_text())["fitted_on"]["row_marks"]) < 11 * result["n"]
