"""Figures of a run that a default could get wrong without a word."""

import numpy as np
import pytest

import catto_jax

import tiny

SFT = {"dpo_weight": 0, "calibration": "none", "sft_weight": 1}


def test_replies_that_are_chosen_equally_often_end_equally_likely(loaded):
    """A mean within each response would give the short one 11 / (2 + 11) of the probability."""
    short, long = "x", "0123456789"  # With the end token, 2 and 11 tokens.
    rows = [{"prompt": "Say:", "chosen": reply} for reply in (short, long)]
    run = catto_jax.train(loaded, rows, **SFT, learning_rate=0.01, batch_size=2, max_steps=150)
    (line,) = catto_jax.score(run.model, [{"prompt": "Say:", "chosen": short, "rejected": long}])
    assert np.exp([line["chosen_logp"], line["rejected_logp"]]) == pytest.approx(0.5, abs=0.03)


def test_cross_entropy_is_the_mean_over_all_tokens_of_an_update_or_a_set(loaded, quick):
    rows = tiny.random_pairs(300)  # More than one group of an evaluation.
    lines = catto_jax.score(loaded, rows)
    logps, counts = (np.array([x[f"chosen_{k}"] for x in lines]) for k in ("logp", "tokens"))
    how = quick | SFT | {"shuffle": False, "max_steps": 1}
    run = catto_jax.train(loaded, rows, eval_data=rows, **how)
    assert run.history[0]["sft_loss"] == pytest.approx(-logps[:6].sum() / counts[:6].sum(), 1e-5)
    held_out = run.evaluations["eval"]["before"]["sft_loss"]
    assert held_out == pytest.approx(-logps.sum() / counts.sum(), 1e-5)


def test_the_mean_within_each_response_can_be_asked_for(loaded, quick):
    rows = tiny.random_pairs(6)
    means = [-x["chosen_logp"] / x["chosen_tokens"] for x in catto_jax.score(loaded, rows)]
    run = catto_jax.train(loaded, rows, **quick | SFT, sft_mean="responses")
    assert run.history[0]["sft_loss"] == pytest.approx(np.mean(means), 1e-5)


@pytest.mark.parametrize(
    "how", [{"dtype": "float32"}, {"dtype": "bfloat16", "lora_rank": 2}, {"reference_model": True}]
)
def test_every_pair_is_a_tie_until_the_model_moves(loaded, model, quick, how):
    how = how | {
        "reference_model": model() if "reference_model" in how else None,
        "warmup_steps": 1,
    }
    sets = {"a": tiny.random_pairs(7, seed=1), "b": tiny.random_pairs(15, seed=2)}
    run = catto_jax.train(loaded, tiny.random_pairs(20), eval_data=sets, **quick | how)
    assert [line["rewards/accuracies"] for line in run.history[:2]] == [
        0.5,
        0.5,
    ]  # Rate 0 at first.
    for both in run.evaluations.values():
        assert both["before"]["rewards/accuracies"] == 0.5 != both["after"]["rewards/accuracies"]


def test_another_reference_breaks_the_ties_from_the_start(loaded, quick, tmp_path):
    other, rows = tiny.write_model(tmp_path / "other", "llama3", seed=1), tiny.random_pairs(7)
    own, reference = (
        np.array([x["chosen_logp"] - x["rejected_logp"] for x in catto_jax.score(each, rows)])
        for each in (loaded, other)
    )
    run = catto_jax.train(loaded, rows, eval_data=rows, reference_model=other, **quick)
    before = run.evaluations["eval"]["before"]
    assert before["rewards/accuracies"] == pytest.approx(np.mean(own > reference))
