"""Whole runs against TRL's logs on tiny models, and against transformers on real weights."""

from pathlib import Path

import numpy as np
import pytest

import tiny

TESTS = Path(__file__).parents[1]
POLICY, REFERENCE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.parametrize("family", tiny.TEXT_FAMILIES)
def test_five_updates_follow_trl(catto, model, family, tmp_path):
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs_for(family))
    flags = {"batch_size": 2, "shuffle": False, "calibration": "none", "dtype": "float32"}
    run = tmp_path / "run"
    catto("train", model=model(family), train_data=data, output_dir=run, **flags, **tiny.TRAINING)

    trl = tiny.FAMILIES[family]["updates"]
    assert tiny.logged(run) == pytest.approx(trl["loss"], abs=1e-4)
    for name, values in trl.items():
        assert tiny.logged(run, name) == pytest.approx(values, rel=1e-4, abs=1e-4), name


def oracle(name):
    path = TESTS / "oracle" / f"{name}.jsonl"
    rows = [row["expected"] for row in tiny.read_jsonl(path)]
    return path, {key: [row[key] for row in rows] for key in rows[0]}


@pytest.mark.parametrize("name", ["plain", "chat"])
def test_scores_on_real_weights(catto, smollm, name, tmp_path):
    path, expected = oracle(name)
    catto("score", model=POLICY, data=path, output=tmp_path / "out.jsonl", dtype="float32")
    lines = tiny.read_jsonl(tmp_path / "out.jsonl")
    for side in ("chosen", "rejected"):
        logps = [line[f"{side}_logp"] for line in lines]
        assert logps == pytest.approx(expected[f"{side}_logp"], abs=1e-3)
        assert [x[f"{side}_tokens"] for x in lines] == list(map(len, expected[f"{side}_ids"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "calibration", "lora_rank"),
    [("plain", "absolute", 0), ("chat", "expected", 1), ("chat", "brier", 1)],
)
def test_first_update_on_real_weights(catto, smollm, name, calibration, lora_rank, tmp_path):
    path, expected = oracle(name)
    result = catto(
        "train",
        model=POLICY,
        reference_model=REFERENCE,
        train_data=path,
        output_dir=tmp_path / "run",
        calibration=calibration,
        lora_rank=lora_rank,
        batch_size=len(expected["dpo_loss"]),
        max_steps=1,
        save_model=False,
        dtype="float32",
    )
    dpo = np.mean(expected["dpo_loss"])
    term = sum(np.mean(expected.get(f"{side}_{calibration}", 0)) for side in ("chosen", "rejected"))
    losses = [result[key] for key in ("dpo_loss", "calibration_loss", "loss")]
    assert losses == pytest.approx([dpo, term, dpo + 0.5 * term], abs=1e-4)
