"""Whole runs on mixtures of experts, and on Gemma 4."""

import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import catto_jax as catto

import tiny

QUICK = {"batch_size": 4, "dtype": "float32", "calibration": "none", "warmup_steps": 0}


def test_the_balance_term_evens_out_the_experts(model):
    flags = QUICK | {"dpo_weight": 0, "router_balance_weight": 1, "learning_rate": 3e-3}
    run = catto.train(model("mixtral"), tiny.PAIRS, eval_data=tiny.PAIRS, max_steps=12, **flags)
    first, last = run.history[0], run.history[-1]
    assert first["router_balance_loss"] > 2.1 > last["router_balance_loss"]  # It is 2 when even.
    assert 1 < last["experts/busiest"] < first["experts/busiest"] <= 2 and not last["experts/idle"]
    held_out = run.evaluations["eval"]["before"]
    assert held_out["router_balance_loss"] == pytest.approx(first["router_balance_loss"], abs=1e-5)


def test_the_balance_term_needs_experts(model):
    with pytest.raises(catto.UserError, match="has no experts. Leave out `router_balance_weight`"):
        catto.train(model(), tiny.PAIRS, router_balance_weight=0.1, **QUICK)


@pytest.mark.parametrize(("family", "dtype"), [("granite_moe", "bfloat16"), ("gemma4", "float32")])
def test_a_run_above_cached_layers_resumes_and_exports(model, family, dtype, tmp_path):
    flags = QUICK | {"dtype": dtype, "lora_rank": 2, "lora_layers": 2, "learning_rate": 1e-2}
    flags |= {"lr_scheduler_type": "constant"}
    whole = catto.train(model(family), tiny.PAIRS, max_steps=4, **flags)
    for steps in (2, 4):
        run = catto.train(
            model(family),
            tiny.PAIRS,
            max_steps=steps,
            output_dir=tmp_path,
            cache_states=True,
            **flags,
        )
    losses = [[line["loss"] for line in each.history] for each in (run, whole)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4) and losses[0][-1] < 0.6
    before, after = (
        load_file(x / "model.safetensors") for x in (model(family), tmp_path / "model")
    )
    changed = [name for name in before if not np.array_equal(before[name], after[name])]
    assert len({name.split(".")[2] for name in changed}) == 2
    assert not any("moe" in name for name in changed)


def test_no_optimiser_changes_a_layer_scalar(model):
    start, flags = catto.load(model("gemma4_unified")), QUICK | {"max_steps": 1}
    run = catto.train(start, tiny.PAIRS, optimizer=optax.adamw(0.1, weight_decay=1), **flags)
    same = [k for k, v in run.model.weights.items() if np.array_equal(v, start.weights[k])]
    assert sorted(same) == ["layers.layer_scalar", "layers_1.layer_scalar"]
