import json

import numpy as np
import pytest

import simulated
import tiny

LOGITS, LABELS = simulated.predictions()
ROWS = simulated.lines(LOGITS, LABELS)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "calibrator.json"


@pytest.fixture
def apply(catto, file, output, tmp_path):
    def lines(rows):
        new = tmp_path / "calibrated.jsonl"
        catto("apply", calibrator=output, predictions=file(rows, "new.jsonl"), output=new)
        return tiny.read_jsonl(new)

    return lines


def test_daca_matches_rows_by_id_and_ignores_labels(catto, file, output):
    reference = file(simulated.lines(LOGITS / 3 + 5)[::-1], "base.jsonl")
    catto("calibrate", method="daca", predictions=file(ROWS), reference=reference, output=output)
    stored = json.loads(output.read_text())
    assert (stored["format_version"], stored["method"]) == (1, "daca")
    assert stored["params"] == {"temperature": pytest.approx(3, rel=1e-8)}


def test_few_labels_takes_the_files_labels_and_not_the_references(catto, file, apply, output):
    logits, reference, labels = simulated.pair(1.3, 1.3, 0.7, count=1000)
    rows = simulated.lines(logits, labels)[:30] + simulated.lines(logits)[30:]
    flags = {
        "predictions": file(rows),
        "reference": file(simulated.lines(reference, labels), "b.jsonl"),
    }
    result = catto("calibrate", method="few_labels", **flags, output=output)
    assert (result["n"], result["labelled"]) == (1000, 30)
    params = result["params"]
    assert params["temperature_low"] < 3 < params["temperature_high"]  # The simulation's own.
    wanted = simulated.softmax(logits / params["temperature"]).max(axis=1)
    assert [line["confidence"] for line in apply(rows)] == pytest.approx(wanted)


def test_a_calibrator_written_by_hand_keeps_every_row_and_field(apply, output):
    output.write_text(
        '{"format_version": 1, "method": "temperature", "params": {"temperature": 2}}'
    )
    skipped = {"id": "s", "skipped": "long"}
    rows = [skipped | {"logits": None}, {"id": 4, "probs": [0.9, 0.1], "label": "B", "Note": None}]
    wanted = {"id": 4, "probs": pytest.approx([0.75, 0.25]), "confidence": 0.75, "label": 1}
    assert apply(rows) == [skipped, wanted | {"Note": None}]
    assert apply([{"confidence": 0.1, "correct": 0}]) == [{"confidence": 0.25, "correct": False}]


@pytest.mark.parametrize("method", ["vector", "isotonic"])
def test_applying_and_then_evaluating_is_evaluating_with_it(catto, file, apply, output, method):
    catto("calibrate", method=method, predictions=file(ROWS), output=output)
    direct = catto("evaluate", predictions=file(ROWS), calibrator=output, resamples=0)
    assert "same rows" in catto.log
    assert direct["brier"] < direct["baseline"]["brier"] - 0.03
    in_two = catto("evaluate", predictions=file(apply(ROWS)), resamples=0)
    assert in_two == pytest.approx({name: direct[name] for name in in_two}, abs=1e-9)


def test_auto_takes_a_flexible_map_where_the_rows_show_a_bias(catto, file, output):
    rows = simulated.lines(*simulated.predictions(300, bias=(5, 0, -5, 0)))
    result = catto("calibrate", predictions=file(rows), output=output)
    scores = result["held_out_brier"]
    assert scores[result["method"]] < scores["temperature"] < scores["none"]
    assert result["method"] in ("vector", "matrix", "dirichlet")


def test_a_masked_option_is_one_that_the_row_lacks(catto, file, apply, output):
    def calibrated(mask):
        lacks = [i % 3 == 0 and row["label"] < 3 for i, row in enumerate(ROWS)]
        rows = [
            row | {"logits": row["logits"][:3] + mask} if cut else row
            for row, cut in zip(ROWS, lacks, strict=True)
        ]
        catto("calibrate", method="vector", predictions=file(rows), output=output)
        return [line["confidence"] for line in apply(rows)]

    assert calibrated([-1e9]) == pytest.approx(calibrated([]))


def test_a_label_with_no_probability_can_be_fitted(catto, file, output):
    rows = [{"probs": [1, 0], "label": int(i % 4 == 0)} for i in range(8)]
    catto("calibrate", method="temperature", predictions=file(rows), output=output)
    assert "8 rows are few" in catto.log
    result = catto("evaluate", predictions=file(rows), calibrator=output, resamples=0)
    assert result["mean_confidence"] == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        ([ROWS[0], {"logits": [0, 1, 2]}], "line 2: 3 classes, but"),
        ([{"logits": [0, 1, 2, 3, 4]}], "line 1: 5 classes, but"),
        ([{"probs": [0.25] * 4}], "fitted on 'logits'"),
        ([{"confidence": 0.5}], "fitted on 'logits'"),
    ],
)
def test_a_calibrator_for_other_rows_is_refused(catto, file, output, rows, named):
    catto("calibrate", method="vector", predictions=file(ROWS), output=output)
    assert named in catto.refusal("evaluate", predictions=file(rows), calibrator=output)


@pytest.mark.parametrize(
    ("method", "rows", "reference", "named"),
    [
        ("daca", ROWS, None, "needs --reference"),
        ("daca", ROWS, simulated.lines(-LOGITS), "p.jsonl, line 1: neither here nor"),
        ("label_free", ROWS, simulated.lines(-LOGITS), "needs rows that agree"),
        ("kl", ROWS[:1], [{"id": "q0", "confidence": 1}], "base.jsonl, line 1: kl needs 'logits'"),
        ("few_labels", ROWS, None, "needs --reference"),
        ("few_labels", simulated.lines(LOGITS), ROWS, "has no labels"),
        ("platt", simulated.lines(LOGITS), None, "has no labels"),
        ("temperature", [{"logits": [0, -1e9], "label": 1}], None, "line 1: the label's logit"),
        ("dirichlet", ROWS[:3], None, "3 row(s) for 5 folds"),
        ("auto", simulated.lines(LOGITS), simulated.lines(LOGITS / 3), "some 30 rows"),
        ("matrix", [{"logits": [0] * 101, "label": 0}], None, "limit of 100"),
    ],
)
def test_what_cannot_be_fitted(catto, file, output, method, rows, reference, named):
    flags = {"reference": file(reference, "base.jsonl")} if reference else {}
    flags |= {"method": method, "predictions": file(rows), "output": output}
    assert named in catto.refusal("calibrate", **flags)
    assert not output.exists()


@pytest.fixture
def mmlu(catto, shared_data, tmp_path, output):
    """Fits a method on three rows in ten of Llama 3's MMLU logits, and evaluates it on the rest."""

    def split(name, fitting):
        header, *lines = (shared_data / "mmlu_llama3_logits" / name).read_text().splitlines()
        path = tmp_path / f"{fitting}_{name}"
        path.write_text(
            "\n".join([header, *np.array(lines)[(np.arange(14042) % 10 < 3) == fitting]])
        )
        return path

    def run(method):
        flags = {"predictions": split("cali_8B.csv", True), "columns": "id=subject+row"}
        flags |= {"reference": split("cali_8B_base.csv", True), "output": output}
        fit = catto("calibrate", method=method, **flags)
        held_out = split("cali_8B.csv", False)
        return fit, catto("evaluate", predictions=held_out, calibrator=output, resamples=0)

    return run


@pytest.mark.parametrize(
    ("method", "temperature", "ece"),
    [("kl", 3.7148, 0.1323), ("daca", 2.9891, 0.0915), ("temperature", 2.2898, 0.0445)],
)
def test_the_reference_table_of_daca(mmlu, method, temperature, ece):
    fit, result = mmlu(method)
    assert (fit["n"], result["n"]) == (4214, 9828)
    assert fit["params"]["temperature"] == pytest.approx(temperature, abs=1e-3)
    found = (result["accuracy"], result["baseline"]["ece"], result["ece"])
    assert found == pytest.approx((0.5955, 0.1159, ece), abs=1e-4)


def test_label_free_halves_dacas_ece(mmlu):
    fit, result = mmlu("label_free")
    assert result["ece"] <= 0.0915 / 2 and "warnings" not in fit
