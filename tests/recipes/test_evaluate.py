import math
import re

import pytest

import tiny

PROBS = [([0.85, 0.15], 0), ([0.85, 0.15], 1), ([0.25, 0.45, 0.3], 1), ([0.5, 0.5], 1)]
BY_HAND = {
    "n": 4,
    "accuracy": 0.5,  # The tie goes to the first class, which is wrong.
    "mean_confidence": (0.85 + 0.85 + 0.45 + 0.5) / 4,
    "ece": (abs(1.7 - 1) + abs(0.95 - 1)) / 4,
    "brier": (0.045 + 1.445 + 0.455 + 0.5) / 4,
    "top_brier": (0.15**2 + 0.85**2 + 0.55**2 + 0.5**2) / 4,
    "nll": -math.log(0.85 * 0.15 * 0.45 * 0.5) / 4,
}


@pytest.fixture
def file(tmp_path):
    return lambda rows: tiny.write_jsonl(tmp_path / "p.jsonl", rows)


def test_probabilities_logits_and_csv_give_the_figures_worked_by_hand(catto, file, tmp_path):
    probs = [{"probs": p, "label": label} for p, label in PROBS]
    logits = [{"logits": [math.log(x) + 900 for x in p], "label": label} for p, label in PROBS]
    table = tmp_path / "p.csv"
    table.write_text("Probs;Label\n" + "".join(f"{p};{label}\n" for p, label in PROBS))
    assert catto("evaluate", predictions=table) == pytest.approx(BY_HAND, abs=1e-6)
    for rows in (probs, logits):
        assert catto("evaluate", predictions=file(rows)) == pytest.approx(BY_HAND, abs=1e-6)


def test_what_is_undefined_is_null_with_its_reason(catto, file):
    rows = [{"confidence": 0.95, "correct": "TRUE"}, {"confidence": 1, "correct": False}]
    result = catto("evaluate", predictions=file(rows))
    assert result["ece"] == pytest.approx(0.475)
    assert result["nll"] is None and "every class" in result["undefined"]["nll"]
    result = catto("evaluate", predictions=file([{"probs": [0.4, 0.6]}]))
    assert (result["mean_confidence"], result["accuracy"]) == (0.6, None)


def test_rows_that_cannot_count_are_reported(catto, file):
    rows = [{"probs": [1, 0], "label": 0}, {"probs": [1, 0]}, {"logits": None, "skipped": "long"}]
    result = catto("evaluate", predictions=file(rows))
    assert (result["n"], result["unlabelled"], result["skipped"]) == (1, 1, 1)


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"confidence": 85, "correct": 1}, "not percentages"),
        ({"confidence": 0.5, "correct": "maybe"}, "true or false"),
        ({"probs": [0.5, 0.3], "label": 0}, "sum to 0.8"),
        ({"logits": [math.nan, 1], "label": 0}, "plain number"),
        ({"logits": [0, 1], "label": 2}, "Count classes from 0"),
        ({"chosen_logp": -1}, "Score questions"),
    ],
)
def test_a_bad_row_is_named(catto, file, row, named):
    message = catto.refusal("evaluate", predictions=file([{"probs": [1], "label": 0}, row]))
    assert "p.jsonl, line 2" in message and named in message


def test_the_report_is_self_contained_and_keeps_text_as_text(catto, tmp_path):
    rows = [{"probs": p, "label": label} for p, label in PROBS]
    predictions = tiny.write_jsonl(tmp_path / "<b>x.jsonl", rows)
    catto("evaluate", predictions=predictions, report=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "&lt;b&gt;x" in page and "<b>" not in page and "<script" not in page
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}
    assert f"<td>{BY_HAND['brier']:.3f}</td>" in page
