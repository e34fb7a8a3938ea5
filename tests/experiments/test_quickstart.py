import math
from pathlib import Path

import pytest

import catto_jax
from catto_jax.experiments import own_replies, quickstart

import tiny
from surface import parse_flags

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize("label", ["DPO", "Recommended"])
def test_its_runs_have_the_settings_of_the_configs(label, monkeypatch):
    monkeypatch.chdir(CONFIGS.parent)
    given = [f"--flagfile=configs/{label.lower()}_pairs.cfg", "--train_data=a", "--output_dir=b"]
    settings = parse_flags("train", given)
    own = {"model": settings.model, "train_data": "a", "output_dir": "b"}
    assert type(settings).of(own | quickstart.SHARED | quickstart.RUNS[label]) == settings


@pytest.mark.slow
def test_a_chosen_reply_is_the_models_own_and_a_rejected_one_is_anothers(tmp_path):
    reciter = tiny.write_reciter(tmp_path, {"\n": "ABC", **{x: ["</s>"] for x in "ABC"}})
    pairs = own_replies.make_pairs(catto_jax.load(reciter, dtype="float32"))
    assert len({pair["prompt"][0]["content"] for pair in pairs}) == len(pairs) == 384
    assert {pair["chosen"] for pair in pairs} == {*"ABC"}
    assert [x["rejected"] for x in pairs[1:]] == [x["chosen"].lower() for x in pairs[:-1]]


@pytest.mark.slow
def test_three_runs_and_the_starting_model_share_one_report(catto, model, tmp_path):
    """The runs of an earlier release's quickstart, in the same folder, are left as they are."""
    (tmp_path / "quickstart.json").write_text('{"format": "catto quickstart", "format_version": 1}')
    catto_jax.train(model(), tiny.questions(4), max_steps=1, output_dir=tmp_path / "dpo")
    earlier = (tmp_path / "dpo/run.json").read_text()
    result = catto("quickstart", model=model(), output_dir=tmp_path, max_steps=3)
    assert list(result["eval"]) == ["Starting model", "DPO", "CATTO", "Recommended"]
    page = (tmp_path / "report.html").read_text()
    for label, figures in result["eval"].items():
        assert f"Reliability: {label}" in page and f"{figures['ece']:.3f}" in page
    first = [tiny.logged(tmp_path / "pairs" / name)[0] for name in ("dpo", "catto")]
    assert first[0] == pytest.approx(math.log(2), abs=0.01) and first[1] > first[0] + 0.1
    assert catto("quickstart", model=model(), output_dir=tmp_path, max_steps=3) == result
    assert (tmp_path / "dpo/run.json").read_text() == earlier


def test_a_folder_with_something_else_is_left_alone(catto, tmp_path):
    (tmp_path / "train.jsonl").write_text("mine")
    assert "holds something else" in catto.refusal("quickstart", output_dir=tmp_path)
    assert (tmp_path / "train.jsonl").read_text() == "mine"
