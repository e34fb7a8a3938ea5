"""A reply with no confidence counts in accuracy alone, and an ungraded one in nothing."""

import pytest

import catto_jax

import endpoint
import tiny

RATED = [
    {"id": i, "text": "x", "answer": "x", "confidence": confidence, "correct": correct, "set": "a"}
    for i, (confidence, correct) in enumerate([(0.9, True), (0.9, True), (0.8, False), (0.3, True)])
]
EMPTY = {"id": 4, "text": "", "answer": None, "correct": False, "set": "b"}
NEW = EMPTY | {"confidence": None, "no_confidence": "the reply is empty"}
STORED = EMPTY | {"confidence": 0.99}  # That of the end token.
UNGRADED = {"id": 5, "text": "y", "answer": "y", "confidence": 0.5, "ungraded": "no", "set": "a"}
BY_HAND = {"mean_confidence": 0.725, "ece": (0.2 + 0.8 + 0.7) / 4, "top_brier": 1.15 / 4}

both_forms = pytest.mark.parametrize("empty", [NEW, STORED], ids=["new", "stored"])


@both_forms
def test_the_figures_and_the_counts(catto, file, tmp_path, empty):
    rows = file([*RATED, empty, UNGRADED])
    result = catto("evaluate", predictions=rows, by="set", report=tmp_path / "r.html")
    wanted = BY_HAND | {"n": 5, "accuracy": 0.6, "no_confidence": 1, "ungraded": 1, "auroc": 2 / 3}
    assert {name: result[name] for name in wanted} == pytest.approx(wanted)
    assert "unlabelled" not in result
    assert result["intervals"]["accuracy"][0] < 0.6 < result["intervals"]["accuracy"][1]
    alone = result["groups"]["b"]
    assert (alone["accuracy"], alone["ece"], alone["no_confidence"]) == (0, None, 1)
    page = (tmp_path / "r.html").read_text()
    assert "No confidence" in page and "could not be graded" in page


@both_forms
@pytest.mark.parametrize("method", ["temperature", "histogram", "none"])
def test_it_enters_no_fit_and_passes_through_a_calibrator(empty, method):
    rows = [*RATED, empty, UNGRADED]
    fitted = catto_jax.calibrate(rows, method=method)
    wanted = catto_jax.calibrate(RATED, method=method).params
    assert all((fitted.params[name] == wanted[name]).all() for name in wanted)
    assert (fitted.summary["no_confidence"], fitted.summary["ungraded"]) == (1, 1)
    lines = fitted.apply(rows)
    assert lines[4].items() >= NEW.items() and "correct" not in lines[5]
    direct = catto_jax.evaluate(rows, calibrator=fitted, resamples=0)
    again = catto_jax.evaluate(lines, resamples=0)
    assert (direct["accuracy"], direct["ece"]) == pytest.approx((0.6, again["ece"]))


def test_a_comparison_takes_each_figure_on_the_same_rows_of_both():
    other = [*RATED, RATED[0] | {"id": 4}, RATED[0] | {"id": 5}]
    result = catto_jax.evaluate(other, compare_to=[*RATED, NEW, UNGRADED])
    difference = result["difference"]
    assert (difference["accuracy"], difference["ece"]) == pytest.approx((0.2, 0))
    assert (result["n"], result["no_confidence"], result["ungraded"]) == (5, 1, 1)


def test_it_gets_no_decision(catto, file, tmp_path):
    output = tmp_path / "decisions.jsonl"
    result = catto("decide", predictions=file([NEW, *RATED]), task_loss="abstain", output=output)
    first, *others = tiny.read_jsonl(output)
    assert first.items() >= NEW.items() and result["no_confidence"] == 1
    assert [line["decision"] for line in others] == [1, 1, 1, 0]


def test_only_such_replies_have_an_accuracy_and_nothing_to_fit(catto, file, tmp_path):
    result = catto("evaluate", predictions=file([NEW]), report=tmp_path / "r.html")
    assert (result["accuracy"], result["ece"]) == (0, None)
    flags = {"predictions": file([NEW]), "output": tmp_path / "c.json"}
    assert "no row has a confidence" in catto.refusal("calibrate", **flags)


def test_generate_calibrates_the_other_replies(server):
    replies = iter([endpoint.written(("Paris", 0.9)), endpoint.written()])
    server.answer = lambda _: next(replies)
    questions = [{"question": f"Capital {i}?", "answer": "Paris"} for i in range(2)]
    fitted = catto_jax.calibrate(
        [{"confidence": 0.9, "correct": i % 2} for i in range(4)], method="histogram"
    )
    lines = catto_jax.generate("m", questions, base_url=server.url, calibrator=fitted)
    assert {(line["confidence"], line["correct"]) for line in lines} == {(0.5, True), (None, False)}
    assert (lines.summary["accuracy"], lines.summary["no_confidence"]) == (0.5, 1)
