import math

import pytest

from catto_jax.experiments import quickstart, reviews

import tiny


def test_the_task_is_as_learnable_as_the_report_says():
    questions = reviews.make_questions(1500, seed=0)
    assert len({row["question"] for row in questions}) == len(questions)
    # The wording of row n points to rating n mod 3, and nothing does better than to follow it.
    followed = sum(row["answer"] == row["id"] % 3 for row in questions) / len(questions)
    assert followed == pytest.approx(reviews.BEST_ACCURACY, abs=0.03)


@pytest.mark.slow
def test_four_runs_and_the_starting_model_share_one_report(catto, model, tmp_path):
    result = catto("quickstart", model=model(), output_dir=tmp_path, max_steps=3)
    assert list(result["eval"]) == ["Starting model", "DPO", "CATTO", "DPO + Brier", "Recommended"]
    page = (tmp_path / "report.html").read_text()
    for label, figures in result["eval"].items():
        assert f"Reliability: {label}" in page and f"{figures['ece']:.3f}" in page
    first = [tiny.logged(tmp_path / name)[0] for name in ("dpo", "catto", "brier", "recommended")]
    assert first[0] == pytest.approx(math.log(2), abs=1e-5) and len(set(first)) == 4


@pytest.mark.slow
def test_runs_that_were_begun_with_other_settings_and_rows_keep_them(
    catto, model, tmp_path, monkeypatch
):
    flags = {"model": model(), "output_dir": tmp_path, "max_steps": 2, "seed": 1}
    with monkeypatch.context() as earlier:
        earlier.setitem(quickstart._SHARED, "answer_by", "letter")
        earlier.setitem(quickstart._SHARED, "question_template", "{choices} {question}")
        earlier.setattr(reviews, "_THINGS", [f"old {thing}" for thing in reviews._THINGS])
        earlier.setattr(quickstart, "_RUNS", {"DPO": ("dpo", {"calibration": "brier"})})
        first = catto("quickstart", **flags)["eval"]
    monkeypatch.setattr(quickstart, "_RUNS", {"DPO": quickstart._RUNS["DPO"]})
    assert catto("quickstart", **flags)["eval"] == first
    assert "--seed was 1" in catto.refusal("quickstart", **flags | {"seed": 2})


def test_a_folder_with_something_else_is_left_alone(catto, tmp_path):
    (tmp_path / "train.jsonl").write_text("mine")
    assert "holds something else" in catto.refusal("quickstart", output_dir=tmp_path)
    assert (tmp_path / "train.jsonl").read_text() == "mine"
