"""A value means the same however it is given, and however often it is used."""

from pathlib import Path

import optax
import pytest

import catto_jax
from catto_jax.experiments.sweep.grid import runs_of
from catto_jax.experiments.sweep.settings import SweepSettings
from catto_jax.inference.load import local_model
from catto_jax.inference.settings import GenerateSettings, ScoreSettings
from catto_jax.runtime import flag_files
from catto_jax.training.own_terms import OwnTerms
from catto_jax.training.recipe import resolved
from catto_jax.training.settings import TrainSettings

import tiny

ROWS = tiny.random_questions(4)
TERM = catto_jax.Term(
    "own", lambda pairs, k, m: k * m * pairs.chosen.logp, settings={"k": 2, "m": 3}
)


def runs(**keywords):
    return runs_of(SweepSettings.of({"model": "m", "train_data": ROWS} | keywords))


def test_a_loaded_model_takes_a_default_only_where_it_is_given(model):
    loaded = catto_jax.load(model(), dtype="bfloat16", tokenizer=model("qwen3"))

    def used(**keywords):
        return local_model(ScoreSettings.of({"model": loaded, "data": ROWS} | keywords)).settings

    assert used() == loaded.settings
    assert (used(dtype="auto").dtype, used(tokenizer="").tokenizer) == ("auto", "")
    swept = runs(model=loaded, grid=[{"seed": [1]}, {"dtype": ["auto"]}])
    assert [local_model(run.settings).settings.dtype for run in swept] == ["bfloat16", "auto"]


def test_every_run_of_a_sweep_gets_all_of_a_generator():
    grid = {"terms": {"mine": iter([TERM])}, "train_data": {"all": iter(ROWS)}, "seed": [0, 1]}
    held_out = {"a": {"data": ROWS, "shots": 1, "shot_data": iter(ROWS)}}
    for run in (found := runs(grid=grid, eval_data=held_out)):
        shots = run.settings.eval_data[0].definition["shot_data"]
        assert len(OwnTerms.of(run.settings).terms) == 1
        assert run.settings.train_data.rows == shots.rows == ROWS
    assert len(found) == 2


def test_one_optimizer_in_a_grid_is_one_value():
    assert len(runs(grid={"optimizer": optax.sgd(0.1)})) == 1


def test_a_swept_file_does_not_replace_a_set_of_the_same_name(tmp_path):
    (tmp_path / "a.cfg").write_text("--eval_data=dev=other.jsonl")
    with pytest.raises(catto_jax.UserError, match="two sets called 'dev'"):
        runs(eval_data="dev=q.jsonl", grid={"flagfile": [tmp_path / "a.cfg"]})


def test_only_a_switch_can_be_negated_in_a_file():
    assert flag_files.keywords([("noone_line", None)], [GenerateSettings]) == {"one_line": False}
    with pytest.raises(catto_jax.UserError, match="Unknown setting `nostop`"):
        flag_files.keywords([("nostop", None)], [GenerateSettings])


def test_a_ready_made_set_as_a_path_and_a_list_with_commas():
    settings = ScoreSettings.of({"data": Path("@mmlu"), "keep": ["a,b", "c"]})
    assert settings.plain and settings.keep == ("a", "b", "c")


def test_a_run_records_only_those_settings_of_a_term_that_were_given():
    settings = resolved(TrainSettings("m", ROWS, terms=[TERM], term_settings={"own_k": 5}))
    assert settings.term_settings == {"own_weight": 1, "own_k": 5}


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        ("train", {"term_settings": 3}),
        ("train", {"stages": 3}),
        ("sweep", {"grid": {3: [1]}}),
        ("sweep", {"grid": {"flagfile": [3]}}),
        ("score", {"calibrator": {}}),
    ],
)
def test_a_value_of_the_wrong_kind_is_one_message(function, keywords):
    with pytest.raises(catto_jax.UserError):
        getattr(catto_jax, function)("m", ROWS, **keywords)
