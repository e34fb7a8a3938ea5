"""The threshold's guarantee is stated only for rows that the calibrator was not fitted on."""

import json

import numpy as np
import pytest

import catto_jax

import simulated
import tiny


def answers(seed, first_id=0, decimals=None, count=400):
    rng = np.random.RandomState(seed)
    true = rng.beta(5, 1.5, size=count)
    both = zip(
        true if decimals is None else true.round(decimals), rng.rand(count) < true, strict=True
    )
    return [
        {"id": first_id + i, "confidence": float(confidence), "correct": bool(correct)}
        for i, (confidence, correct) in enumerate(both)
    ]


def evaluate(rows, calibrator=None, **flags):
    return catto_jax.evaluate(
        rows, calibrator=calibrator, target_accuracy=0.6, resamples=0, **flags
    )


def without_ids(rows):
    return [{name: row[name] for name in row if name != "id"} for row in rows]


def scored_again(rows, noise):
    odds = np.array([row["confidence"] / (1 - row["confidence"]) for row in rows])
    odds *= np.exp(np.random.RandomState(0).normal(size=len(rows)) * noise)
    return [row | {"confidence": x / (1 + x)} for row, x in zip(rows, odds, strict=True)]


FITTING, FRESH = answers(0), answers(1, first_id=400)


@pytest.fixture(scope="module")
def fitted():
    return catto_jax.calibrate(FITTING, method="isotonic")


@pytest.mark.parametrize(
    "rows",
    [
        FITTING,
        FITTING[::-1],
        FITTING[100:300],
        without_ids(FITTING[100:]),
        [row | {"id": i} for i, row in enumerate(FITTING[100:])],
        scored_again(FITTING, 1e-5),
        scored_again(FITTING, 0.05),
    ],
    ids=["same", "reversed", "sliced", "no ids", "other ids", "float32", "bfloat16"],
)
def test_the_fitting_rows_give_no_threshold(fitted, rows):
    for result in (evaluate(rows, fitted), evaluate(fitted.apply(rows)[::-1])):
        assert result["abstention"] is None
        assert "fitted on these rows" in result["undefined"]["abstention"]


@pytest.mark.parametrize("overlap", [3, 200])
def test_of_mixed_rows_only_the_fresh_ones_count(fitted, overlap):
    wanted = evaluate(FRESH, fitted)["abstention"] | {"fitted_rows_left_out": overlap}
    mixed = FRESH + FITTING[:overlap]
    assert evaluate(mixed, fitted)["abstention"] == wanted
    assert evaluate(fitted.apply(mixed))["abstention"] == pytest.approx(wanted)


@pytest.mark.parametrize("decimals", [None, 2, 1])
def test_fresh_rows_with_the_same_ids_all_count(decimals):
    rows = answers(0, decimals=decimals)
    fitted = catto_jax.calibrate(rows, method="platt")
    for seed in range(1, 6):
        rule = evaluate(answers(seed, decimals=decimals), fitted)["abstention"]
        assert (rule["n"], rule["failure_rate"]) == (400, 0.05)
    assert evaluate(rows[1:], fitted)["abstention"] is None


def test_rows_that_cannot_be_told_apart_get_no_guarantee():
    rows = without_ids(answers(0, decimals=1))
    rule = evaluate(rows[1:], catto_jax.calibrate(rows, method="platt"))["abstention"]
    assert "failure_rate" not in rule and "no ids" in rule["no_guarantee"]


def test_a_file_with_only_a_hash_guarantees_nothing(fitted, tmp_path):
    fitted.save(saved := tmp_path / "c.json")
    stored = json.loads(saved.read_text())
    del stored["fitted_on"]["row_marks"]
    saved.write_text(json.dumps(stored))
    assert evaluate(FITTING[::-1], saved)["abstention"] is None
    rule = evaluate(FITTING[1:], saved)["abstention"]
    assert "failure_rate" not in rule and "does not record" in rule["no_guarantee"]


def test_rows_that_an_earlier_release_calibrated_guarantee_nothing(tmp_path):
    rows = [row | {"made_by": {"model": "m", "calibrator": "platt"}} for row in FITTING]
    assert "failure_rate" not in evaluate(rows, report=tmp_path / "r.html")["abstention"]
    page = (tmp_path / "r.html").read_text()
    assert "no guarantee" in page and "accuracy is at least" not in page


def test_the_commands_know_logits_as_probabilities_and_keep_no_id(catto, file, tmp_path):
    logits, labels = simulated.predictions(400)
    rows = [row | {"id": f"a secret {row['id']}"} for row in simulated.lines(logits, labels)]
    saved, output = tmp_path / "c.json", tmp_path / "new.jsonl"
    catto("calibrate", predictions=f"{file(rows)}[:100]", method="temperature", output=saved)
    assert "secret" not in saved.read_text()
    probs = simulated.softmax(logits).tolist()
    rows = [{"id": x["id"], "probs": p} for x, p in zip(rows, probs, strict=True)]
    catto("apply", predictions=file(rows), calibrator=saved, output=output)
    said = [line["calibrator_saw_row"] for line in tiny.read_jsonl(output)]
    assert said == ["yes"] * 100 + ["no"] * 300
