"""Adapters on the last layers only, and RCFT as a second stage."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from catto_jax import losses

import tiny


@pytest.fixture
def flags(run_flags, file):
    questions = file(tiny.random_questions(12), "questions.jsonl")
    return run_flags | {
        "train_data": questions,
        "eval_data": questions,
        "lora_rank": 2,
        "lora_layers": 1,
    }


def test_only_the_last_layers_change_and_the_export_is_the_trained_model(catto, flags, tmp_path):
    run = flags["output_dir"]
    catto("train", **flags)
    assert tiny.logged(run, "dpo_loss")[0] == pytest.approx(np.log(2))

    before, after = (load_file(f / "model.safetensors") for f in (flags["model"], run / "model"))
    changed = {name.split(".")[2] for name in before if (before[name] != after[name]).any()}
    assert changed == {str(tiny.LAYERS - 1)}
    catto(
        "score",
        model=run / "model",
        data=flags["train_data"],
        output=tmp_path / "p.jsonl",
        dtype="float32",
    )
    lines = map(tiny.read_jsonl, (tmp_path / "p.jsonl", run / "eval/questions/4.jsonl"))
    np.testing.assert_allclose(
        *(np.concatenate([x["logits"] for x in each]) for each in lines), atol=1e-4
    )


def test_rcft_follows_dpo_measures_its_bins_and_resumes_within_a_round(catto, flags, tmp_path):
    flags |= {"batch_size": 12, "max_steps": 6, "rcft_steps": 4, "rcft_weight": 3, "eval_steps": 1}
    flags |= {"save_steps": 1, "save_total_limit": 9}
    catto("train", **flags)
    run = flags["output_dir"]
    history = tiny.read_jsonl(run / "metrics.jsonl")
    assert history[1]["loss"] == pytest.approx(
        history[1]["dpo_loss"] + 0.5 * history[1]["calibration_loss"]
    )
    for start in (3, 5):  # Each update is a whole epoch, so the evaluation before it saw its rows.
        lines = tiny.read_jsonl(run / f"eval/questions/{start - 1}.jsonl")
        probs = [jax.nn.softmax(np.array(line["logits"])) for line in lines]
        bins = np.array([int(p.max() * 10) for p in probs])
        right = np.array([p.argmax() == x["label"] for p, x in zip(probs, lines, strict=True)])
        stored = json.loads((run / f"rcft/{start}.json").read_text())["accuracies"]
        assert [stored[b] for b in bins] == pytest.approx([right[bins == b].mean() for b in bins])
        terms = [
            losses.rcft_loss(probs=p, bin_accuracy=np.array(stored[b]), where=p >= 0)
            for p, b in zip(probs, bins, strict=True)
        ]
        line = history[start - 1]
        assert line["loss"] == pytest.approx(line["sft_loss"] + 3 * np.mean(terms), abs=1e-4)

    wanted = tiny.logged(run)
    for step in "456":
        shutil.rmtree(run / "checkpoints" / step)
    catto("train", **flags)
    assert "Resuming after update 3" in catto.log and tiny.logged(run) == wanted


def test_rcft_needs_options_and_room(catto, run_flags):
    assert "RCFT needs questions" in catto.refusal("train", **run_flags, rcft_steps=2)
    assert "raise --max_steps" in catto.refusal("train", **run_flags, rcft_steps=5)
