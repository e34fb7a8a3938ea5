import csv
import math
import re

import numpy as np
import pytest

from catto_jax.metrics.small_samples import wilson_interval

import simulated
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
    "rms_ce": math.sqrt((0.35**2 + 0.025**2) / 2),
    "mce": 0.35,
    "auroc": 0.375,  # Of four pairs of a right and a wrong row, one is won and one tied.
    "acc@50": 0.5,
    "cov@90": 0,
}


def test_probabilities_logits_and_csv_give_the_figures_worked_by_hand(catto, file, tmp_path):
    probs = [{"probs": p, "label": label} for p, label in PROBS]
    logits = [{"logits": [math.log(x) + 900 for x in p], "label": label} for p, label in PROBS]
    table = tmp_path / "p.csv"
    table.write_text("Probs;Label\n" + "".join(f"{p};{label}\n" for p, label in PROBS))
    for path in (table, file(probs), file(logits, "logits.jsonl")):
        result = catto("evaluate", predictions=path)
        assert {name: result[name] for name in BY_HAND} == pytest.approx(BY_HAND, abs=1e-9)


def test_what_is_undefined_is_null_with_its_reason(catto, file):
    rows = [{"confidence": 0.95, "correct": "TRUE"}, {"confidence": 1, "correct": False}]
    result = catto("evaluate", predictions=file(rows), resamples=0)
    assert result["ece"] == pytest.approx(0.475)
    assert result["nll"] is None and "every class" in result["undefined"]["nll"]
    result = catto("evaluate", predictions=file(rows[:1]), target_accuracy=0.9, resamples=0)
    assert [result[name] for name in ("auroc", "acc@50", "abstention")] == [None] * 3
    assert {"auroc", "acc@50", "abstention"} <= result["undefined"].keys()
    result = catto("evaluate", predictions=file([{"probs": [0.4, 0.6]}]))
    assert (result["mean_confidence"], result["accuracy"]) == (0.6, None)


def test_rows_that_cannot_count_are_reported(catto, file):
    rows = [{"probs": [1, 0], "label": 0}, {"probs": [1, 0]}, {"logits": None, "skipped": "long"}]
    result = catto("evaluate", predictions=file(rows), resamples=0)
    assert (result["n"], result["unlabelled"], result["skipped"]) == (1, 1, 1)


def test_the_report_is_self_contained_and_keeps_text_as_text(catto, tmp_path):
    rows = [{"probs": p, "label": label, "g": "<script>"} for p, label in PROBS]
    predictions = tiny.write_jsonl(tmp_path / "<b>x.jsonl", rows)
    catto("evaluate", predictions=predictions, by="g", report=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "&lt;b&gt;x" in page and "<b>" not in page and "<script" not in page
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}
    assert f"<td>{BY_HAND['brier']:.3f}<small>" in page


def test_wilsons_interval_is_the_published_one():
    # Newcombe (1998), table I: 81 of 263, and 0 of 20.
    low, high = wilson_interval(np.array([81 / 263, 0]), np.array([263, 20]))
    np.testing.assert_allclose([low, high], [[0.2553, 0], [0.3662, 0.1611]], atol=1e-4)


LOGITS, LABELS = simulated.predictions(300)
ROWS = simulated.lines(LOGITS, LABELS, half=["odd", "even"] * 150)


def test_the_order_of_rows_changes_nothing(catto, file):
    forwards, backwards = (catto("evaluate", predictions=file(r)) for r in (ROWS, ROWS[::-1]))
    assert forwards.pop("intervals") == backwards.pop("intervals")
    assert forwards == pytest.approx(backwards, abs=1e-12)


def test_a_groups_figures_are_those_of_its_rows_alone(catto, file):
    groups = catto("evaluate", predictions=file(ROWS), by="Half")["groups"]
    alone = catto("evaluate", predictions=file(ROWS[1::2]), resamples=0)
    del groups["even"]["ece_noise_floor"]
    assert groups["even"] == pytest.approx({name: alone[name] for name in groups["even"]})
    assert "which --by names" in catto.refusal("evaluate", predictions=file(ROWS), by="third")


def test_a_comparison_is_paired_by_id(catto, file, tmp_path):
    softer = file(simulated.lines(LOGITS / 2.5)[::-1], "softer.jsonl")  # Without labels.
    outputs = {"report": tmp_path / "r.html", "figures": tmp_path / "figures"}
    result = catto("evaluate", predictions=softer, compare_to=file(ROWS), **outputs)
    difference, ends = result["difference"], result["difference"]["intervals"]
    assert difference["ece"] == pytest.approx(result["ece"] - result["baseline"]["ece"])
    assert -ends["accuracy"][0] == ends["accuracy"][1] < 3 / len(ROWS)  # No answer differs.
    assert ends["nll"][0] < difference["nll"] < ends["nll"][1] < 0

    assert (tmp_path / "r.html").read_text().count("<img") == 5
    saved = {path.name: path.read_bytes()[:4] for path in outputs["figures"].iterdir()}
    assert len(saved) == 10
    assert (saved["risk_coverage.pdf"], saved["reliability_baseline.png"]) == (b"%PDF", b"\x89PNG")


def test_a_positive_class_is_judged_by_its_own_probability(catto, file):
    rows = [{"probs": [0.8, 0.2], "label": 0}, {"probs": [0.6, 0.4], "label": 1}]
    result = catto("evaluate", predictions=file(rows), positive_class=1, resamples=0)
    assert [result[k] for k in ("mean_confidence", "ece", "auroc")] == pytest.approx([0.3, 0.4, 1])


def test_the_abstention_threshold_gives_the_stated_coverage(catto, file):
    rule = catto("evaluate", predictions=file(ROWS), target_accuracy=0.5)["abstention"]
    confidence, correct = simulated.top(LOGITS, LABELS)
    answered = confidence.round(12) > rule["threshold"]
    assert (rule["coverage"], rule["accuracy"]) == pytest.approx(
        (answered.mean(), correct[answered].mean())
    )
    assert 0 < rule["coverage"] < 1


@pytest.mark.parametrize(
    ("folder", "with_means", "published"),
    [
        ("NQ", 0.169, {"ece": 0.171}),
        ("sciq", 0.095, {"ece": 0.094, "acc@50": 0.764, "top_brier": 0.203}),
    ],
)
def test_litcabs_published_figures(catto, shared_data, folder, with_means, published):
    flags = {"predictions": shared_data / "litcab_outputs" / folder, "resamples": 0}
    flags["columns"] = "confidence=score_of_first_answer,correct=rouge_correct_first_answer"
    result = catto("evaluate", bin_midpoints=True, **flags)
    assert {name: result[name] for name in published} == pytest.approx(published, abs=5e-4)
    assert catto("evaluate", **flags)["ece"] == pytest.approx(with_means, abs=5e-4)


def reply(answer, confidence, **more):
    return {"text": "", "answer": answer, "confidence": confidence, "correct": answer == "A"} | more


# Greedy is wrong; the majority is wrong on the first question; the surest is right on both.
SAMPLES = [
    [reply("B", 0.5), reply("B", 0.6, cut=True), reply("A", 0.7)],
    [reply("A", 0.4), reply("A", 0.3), reply(None, 0.9, cut=True)],
]
GENERATED = [
    {"id": i, **own[pick], "samples": own, "greedy": reply("B", 0.9)}
    for i, (own, pick) in enumerate(zip(SAMPLES, (2, 0), strict=True))
]


def test_generated_answers_show_each_pick_and_their_faulty_replies(catto, file, tmp_path):
    path = file([*GENERATED, {"id": 2, "text": None, "confidence": None, "skipped": "long"}])
    result = catto("evaluate", predictions=path, report=tmp_path / "r.html", resamples=0)
    assert result["accuracy_of"] == {
        "one_sample": 0.5,
        "greedy": 0,
        "majority_vote": 0.5,
        "confidence_at_k": 1,
        "best_of_k": 1,
    }
    # Two wrong answers: the one-sided 95% Poisson bound on their mean count is 0.355.
    assert result["accuracy_of_intervals"]["greedy"] == pytest.approx([0, 1 - 0.355 / 2], abs=1e-3)
    assert [result[name] for name in ("replies", "unread", "cut", "skipped")] == [6, 1, 2, 1]
    texts = [{"text": x, "answer": None, "confidence": 0.5} for x in ("one", " two\nor three ")]
    assert catto("evaluate", predictions=file(texts, "texts.jsonl"))["mean_words"] == 2
    page = (tmp_path / "r.html").read_text()
    first_table = page[: page.index("</table>")]
    assert "Top Brier" in first_table and "NLL" not in first_table and "undefined" not in page
    assert all(
        name in page for name in ("Confidence@3", "Greedy", "Majority vote", "Unread", "Cut")
    )

    with (table := tmp_path / "p.csv").open("w", newline="") as stream:  # As pandas writes them.
        csv.writer(stream).writerows([GENERATED[0], *(line.values() for line in GENERATED)])
    again = catto("evaluate", predictions=table, resamples=0)
    assert (again["accuracy_of"], again["cut"]) == (result["accuracy_of"], 2)


def test_single_replies_are_counted_and_other_confidences_are_not(catto, file):
    result = catto("evaluate", predictions=file(SAMPLES[1][1:]), resamples=0)
    assert (result["unread"], result["cut"]) == (1, 1) and "accuracy_of" not in result
    rows = [reply("A", 0.3), reply("B", 0.9)]
    assert "cut" not in catto("evaluate", predictions=file(rows), resamples=0)
    rows = [row | {"made_by": {"model": "m", "grade": "letter"}} for row in rows]
    assert catto("evaluate", predictions=file(rows), resamples=0)["cut"] == 0
