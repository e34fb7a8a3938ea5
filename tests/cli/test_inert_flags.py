"""A sweep over a flag that has no effect is no ablation."""

import csv

import pytest

from catto_jax.experiments.sweep import checks, outcomes
from catto_jax.experiments.sweep.grid import runs_of
from catto_jax.runtime.errors import UserError

import tiny
from surface import parse_flags

SFT = "--dpo_weight=0 --calibration=none --sft_weight=1"


@pytest.fixture
def warnings(model, file, tmp_path):
    """`warnings(flags, grids)` checks such a sweep, and trains nothing."""

    def check(flags, grids, rows=None):
        rows = file(rows or (tiny.random_questions if "rcft" in flags else tiny.random_pairs)(12))
        given = tiny.flags(model=model(), train_data=rows, output_dir="o", batch_size=1)
        given += [*flags.split(), *(f"--grid={grid}" for grid in grids.split())]
        runs = runs_of(parse_flags("sweep", given))
        stored = {run.name: outcomes.PENDING for run in runs}
        return checks.check(runs, stored, None, tmp_path, "").warnings

    return check


# The grid; flags beside which it has no effect; and flags beside which it has one.
@pytest.mark.parametrize(
    ("grid", "off", "on"),
    [
        ("calibration_weight=0.1,0.5;seed=0,1", "--calibration=none", ""),
        ("calibration=none,absolute,brier", "--calibration_weight=0", ""),
        ("calibration_warmup_steps=0,1", "--calibration=none", ""),
        ("calibration_scheduler_type=linear,cosine", "--calibration_weight=0", ""),
        ("margin_scale=1,8", "--calibration=brier", "--calibration=expected"),
        ("stop_surrogate_gradient=true,false", "--calibration=bce", ""),
        ("calibration_rejected_weight=0,1", "--calibration=bce", ""),
        ("beta=0.1,1", "--dpo_weight=0", "--loss_type=simpo"),
        ("beta=0.1,1", "--max_steps=4 --rcft_steps=4", "--max_steps=4 --rcft_steps=3"),
        ("loss_type=ipo,hinge", SFT, ""),
        ("simpo_gamma=0,1", "", "--loss_type=simpo"),
        ("sft_smoothing=0,0.1", "", "--rcft_steps=2"),
        ("sft_mean=tokens,responses", "", "--sft_weight=1"),
        ("rcft_weight=1,2", "", "--rcft_steps=2"),
        ("rcft_rounds=1,2", "--rcft_steps=2 --rcft_weight=0", "--rcft_steps=2"),
        ("lora_alpha=8,16", "", "--lora_rank=2"),
        (f"lora_layers=0,{tiny.LAYERS}", "--lora_rank=2", None),
        ("num_train_epochs=1,2", "--max_steps=9", ""),
        ("lr_scheduler_type=linear,cosine", "--max_steps=9 --warmup_steps=9", "--max_steps=9"),
        ("answer_tokens_only=true,false", "--calibration=none", ""),
        ("seed=0,1", "--noshuffle", "--noshuffle --lora_rank=2"),
        ("max_length=2048,4096", "", None),
        ("save_steps=1,2", "", None),
        ("export_dtype=float32,bfloat16", "", None),
        ("kl_weight=1;sft_smoothing=0 kl_weight=1;sft_smoothing=0.1", "", "--sft_weight=1"),
    ],
)
def test_a_flag_is_refused_only_where_it_has_no_effect(warnings, grid, off, on):
    flag = "sft_smoothing" if "sft_smoothing" in grid else grid.partition("=")[0]
    with pytest.raises(UserError, match=f"`{flag}` has no effect"):
        warnings(off, grid)
    assert on is None or warnings(on, grid) == []


def test_a_reference_counts_only_where_a_term_reads_it(warnings, model, tmp_path):
    grid = f"reference_model={model()},{tiny.write_model(tmp_path / 'other', 'llama3', seed=1)}"
    assert warnings("--loss_type=simpo --kl_weight=1", grid) == []
    with pytest.raises(UserError, match="`reference_model` has no effect"):
        warnings("--loss_type=simpo", grid)


def test_the_data_can_give_a_flag_its_effect_or_take_it_away(warnings):
    questions = tiny.random_questions(12)
    assert warnings("--noshuffle", "seed=0,1", questions) == []
    with pytest.raises(UserError, match="`seed` has no effect"):
        warnings(f"--noshuffle {SFT}", "seed=0,1", questions)
    chosen = [{"prompt": row["prompt"], "chosen": row["chosen"]} for row in tiny.random_pairs(12)]
    with pytest.raises(UserError, match="`answer_tokens_only` has no effect"):
        warnings(SFT, "answer_tokens_only=true,false", chosen)


def test_the_users_own_terms_count(warnings, tmp_path):
    (terms := tmp_path / "terms.py").write_text(
        "from catto_jax import Term\n"
        "TERMS = [Term('whole', lambda pairs: pairs.chosen.logp, 0),"
        " Term('part', lambda pairs: pairs.chosen.mean(pairs.chosen.confidence), 0)]"
    )
    flags, grid = f"--terms={terms} --calibration=none", "answer_tokens_only=true,false"
    assert warnings(flags, "whole_weight=0,1,2") == warnings(f"{flags} --part_weight=1", grid) == []
    with pytest.raises(UserError, match="`answer_tokens_only` has no effect"):
        warnings(f"{flags} --whole_weight=1", grid)


def test_a_sweep_over_layouts_goes_on_with_a_warning(warnings):
    (warning,) = warnings("", "remat=always,never")
    assert "remat=always; remat=never" in warning


@pytest.mark.parametrize(
    ("flags", "grid"),
    [
        ({"calibration": "none"}, "calibration_weight=0.1,0.5"),
        ({}, "answer_by=letter,text"),
        ({}, "question_template={question},Q: {question}"),
        ({"train_data": tiny.questions(6)}, "as_chat=true,false"),
        ({"train_data": tiny.CHAT_PAIRS}, "as_chat=true,false"),
    ],
)
def test_the_refusal_comes_before_anything_is_written(catto, run_flags, file, flags, grid):
    if "train_data" in flags:
        flags = {"train_data": file(flags["train_data"])}
    message = catto.refusal("sweep", **run_flags | flags, grid=grid)
    assert f"--{grid.partition('=')[0]} has no effect" in message
    assert not run_flags["output_dir"].exists()


@pytest.mark.slow
def test_runs_that_are_the_same_in_part_of_a_grid_are_named(catto, run_flags):
    assert catto("sweep", **run_flags, grid="shuffle=false,true;seed=0,1")["finished"] == 4
    folder, same = run_flags["output_dir"], [f"seed={seed},shuffle=false" for seed in (0, 1)]
    assert tiny.logged(folder / same[0]) == tiny.logged(folder / same[1])
    for text in (catto.log, (folder / "report.html").read_text()):
        assert text.count("are the same") == 1 and f": {'; '.join(same)}. " in text
    rows = csv.DictReader((folder / "summary.csv").read_text().splitlines())
    assert [(row["finished"], bool(row["loss_sd"])) for row in rows] == [("1", False), ("2", True)]
