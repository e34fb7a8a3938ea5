"""`dca`, `litcab` and `claims` as functions: values in, values out, and no file unless asked."""

import json
import math
import tempfile

import numpy as np
import optax
import pandas as pd
import pytest

import catto_jax
from catto_jax.methods.dca.soft_targets import SoftTargets

import tiny

QUESTIONS = tiny.questions(18)
TRAINING, HELD_OUT = QUESTIONS[:12], QUESTIONS[12:]
DCA = {"batch_size": 6, "max_new_tokens": 6, "max_steps": 2, "lora_rank": 1, "learning_rate": 3e-3}
DCA |= {"loss": "dpo"}

both_dtypes = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


@pytest.fixture(scope="module")
def stater(tmp_path_factory):
    return tiny.write_stater(tmp_path_factory.mktemp("stater") / "model")


@pytest.fixture
def written(tmp_path_factory, monkeypatch):
    """Lists what has been left in the current folder and in the temporary one."""
    folder = tmp_path_factory.mktemp("empty")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return lambda: [*folder.iterdir()]


def column(lines, name="confidence"):
    return [line[name] for line in lines]


@pytest.mark.slow
@both_dtypes
def test_dca_returns_what_the_command_prints_and_writes(
    catto, stater, file, tmp_path, written, dtype
):
    loaded, how = catto_jax.load(stater, dtype=dtype), DCA | {"format_steps": 1}
    result = catto_jax.dca(loaded, pd.DataFrame(TRAINING), HELD_OUT, **how)
    assert not written() and result.model.spec.dtype == dtype

    data = {"train_data": file(TRAINING), "eval_data": file(HELD_OUT, "held_out.jsonl")}
    printed = catto("dca", model=stater, dtype=dtype, **data, **how, output_dir=tmp_path / "dca")
    assert result.summary == printed | {"model": None, "report": None}
    for name in ("train_answers", "before", "after"):
        assert getattr(result, name) == tiny.read_jsonl(tmp_path / "dca" / f"{name}.jsonl")
    assert result.history[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)

    right = [line["answer"] == "ABC"[i % 3] for i, line in enumerate(result.before)]
    assert catto_jax.evaluate(result.before, resamples=0)["accuracy"] == np.mean(right)
    pairs = tiny.read_jsonl(tmp_path / "dca" / "dpo_pairs.jsonl")
    ours, exported, start = (
        column(catto_jax.score(each, pairs, dtype=dtype), "chosen_logp")
        for each in (result.model, printed["model"], loaded)
    )
    assert ours == pytest.approx(exported, abs=1e-4) and ours != pytest.approx(start, abs=1e-2)

    points = {each.get_label(): each.get_offsets() for each in result.plot().axes[0].collections}
    for when in ("before", "after"):
        wanted = [(100 * line["confidence"], 90) for line in getattr(result, when)]
        np.testing.assert_allclose(points[when], wanted)


@pytest.mark.slow
def test_dca_with_a_folder_resumes_and_refuses_by_keyword(stater, tmp_path):
    given = {"model": stater, "train_data": TRAINING, "eval_data": HELD_OUT, "dtype": "float32"}
    given |= DCA | {"loss": "soft_targets", "align_to": "calibrated", "output_dir": tmp_path}
    first = catto_jax.dca(**given)
    assert first.calibrator.method == "platt" and catto_jax.dca(**given).after == first.after
    with pytest.raises(catto_jax.UserError, match="`target_spread` was 15.0 and is now 5.0"):
        catto_jax.dca(**given, target_spread=5)
    with pytest.raises(catto_jax.UserError, match=r"the training questions \(`train_data`"):
        catto_jax.dca(**given | {"train_data": TRAINING[1:]})

    stored = json.loads((tmp_path / "stages.json").read_text())
    (tmp_path / "stages.json").write_text(json.dumps(stored | {"format_version": 3}))
    with pytest.raises(catto_jax.UserError, match="a newer catto_jax"):
        catto_jax.dca(**given)


@pytest.mark.slow
def test_an_optimizer_from_python_does_the_aligning(stater):
    how = DCA | {"dtype": "float32", "optimizer": optax.sgd(0.0)}
    history = catto_jax.dca(stater, TRAINING, HELD_OUT, **how).history
    assert column(history, "loss") == pytest.approx([math.log(2)] * 2, abs=1e-5)


def test_soft_targets_are_known_by_their_targets_and_their_spread():
    first, same, *others = (
        SoftTargets(targets, spread, 1).identity
        for targets, spread in [([0.2], 15), ((0.2,), 15), ([0.3], 15), ([0.2], 5)]
    )
    assert first == same and first not in others


@pytest.mark.slow
@both_dtypes
def test_litcabs_layer_goes_straight_to_generate_and_score(model, tmp_path, written, dtype):
    loaded, greedy = catto_jax.load(model(), dtype=dtype), {"temperature": 0, "max_new_tokens": 4}
    rows = [{"id": i, "question": f"{i * 37} why?"} for i in range(30)]
    said = column(catto_jax.generate(loaded, rows, **greedy), "answer")
    rows = [row | {"answer": row["id"] % 2 and said[row["id"]] or "no"} for row in rows]
    how = {"max_new_tokens": 4, "learning_rate": 0.02, "batch_size": 6, "reference_model": loaded}
    baselines = ["daca", "label_smoothing"]
    result = catto_jax.litcab(loaded, rows[:20], rows[20:], **how, platt=True, baselines=baselines)
    assert not written() and result.summary["layer"] is result.summary["report"] is None

    rounding = 1e-4 if dtype == "float32" else 0.03
    using = {"litcab": result.layer, "calibrator": result.calibrator}
    for lines, more in ((result.before, {}), (result.after, using)):
        generated = catto_jax.generate(loaded, rows[20:], **greedy, **more)
        assert column(generated) == pytest.approx(column(lines), abs=rounding)
    assert [*result.baselines] == ["yes_no", *baselines]
    for name, lines in result.baselines.items():
        brier = np.mean(np.square(np.subtract(column(lines), column(lines, "correct"))))
        assert catto_jax.evaluate(lines, resamples=0)["top_brier"] == pytest.approx(brier)
        assert result.summary["baselines"][name]["top_brier"] == pytest.approx(brier)
    assert result.plot().axes[0].get_ylabel() == "Accuracy"

    result.layer.save(path := tmp_path / "layer.safetensors")
    in_hand, saved, without = (
        column(catto_jax.score(loaded, tiny.PAIRS, litcab=each), "chosen_logp")
        for each in (result.layer, path, None)
    )
    assert in_hand == saved != pytest.approx(without, abs=0.01)
    other = tiny.write_model(tmp_path / "other", "llama3", seed=1)
    with pytest.raises(catto_jax.UserError, match="The layer was fitted for .* other weights"):
        catto_jax.score(other, tiny.PAIRS, litcab=result.layer)
    with pytest.raises(TypeError, match=r"give a LitCab result's \.layer"):
        catto_jax.score(loaded, tiny.PAIRS, litcab=result)


@pytest.mark.slow
def test_a_stored_layer_is_only_that_of_the_same_fit(stater, tmp_path, caplog):
    def fit(**changes):
        how = {"dtype": "float32", "max_new_tokens": 6, "batch_size": 6, "baselines": "none"}
        how |= {"platt": False}
        result = catto_jax.litcab(stater, TRAINING, HELD_OUT, **how | changes)
        return result.summary["validation_brier"]

    first, quicker = fit(output_dir=tmp_path), fit(learning_rate=0.01)
    assert fit(output_dir=tmp_path, learning_rate=0.01) == quicker != first
    (entry,) = (tmp_path / "layer").iterdir()
    entry.write_bytes(entry.read_bytes()[:-8])
    assert fit(output_dir=tmp_path, learning_rate=0.01) == quicker and "damaged" in caplog.text


@both_dtypes
def test_claims_are_rows_that_evaluate_takes(model, written, dtype):
    loaded = catto_jax.load(model(), dtype=dtype)
    rows = [{"prompt": "Bio:", "text": "xy. 123.", "claims": ["123", "xy"], "correct": [1, 0]}]
    lines = catto_jax.claims(loaded, rows)
    assert not written() and (lines.summary["claims"], lines.summary["report"]) == (2, None)
    brier = ((1 - lines[0]["confidence"]) ** 2 + lines[1]["confidence"] ** 2) / 2
    assert catto_jax.evaluate(lines, resamples=0)["top_brier"] == pytest.approx(brier)


@pytest.mark.parametrize(
    ("method", "keywords", "message"),
    [
        ("dca", {}, "`eval_data` is required"),
        ("dca", {"eval_data": TRAINING}, "Every question of train_data is also held out"),
        ("dca", {"eval_data": HELD_OUT, "format_step": 1}, "Did you mean `format_steps`"),
        ("litcab", {"eval_data": HELD_OUT, "baselines": ["plat"]}, "`baselines`: 'plat' is none"),
        ("litcab", {"eval_data": HELD_OUT, "reference_model": 3}, "`reference_model` is int"),
        ("litcab", {"eval_data": [{"question": "Why?"}]}, "eval_data, row 1: no 'answer'"),
    ],
)
def test_a_mistake_is_named_by_its_keyword(stater, tmp_path, method, keywords, message):
    with pytest.raises(catto_jax.UserError, match=message):
        getattr(catto_jax, method)(stater, TRAINING, **keywords, output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()
