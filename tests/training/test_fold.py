"""`export --fold`. `golden/check_folded.py` gives the same exports to transformers and PEFT."""

import json

import exported
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import catto_jax

import naive
import tiny


@pytest.mark.parametrize("family", ["llama3", "llama2", "gemma3"])
def test_a_folded_export_has_the_logits_over_the_temperature(model, tmp_path, family):
    """Tied, untied, and with Gemma's norm. The run leaves the model as transformers gave it."""
    whole, adapter = exported.write_folded(model(family), tmp_path)
    folded = catto_jax.load(whole, dtype="float32")
    logits = jax.jit(lambda w: naive.logits(folded.spec.architecture, w, tiny.TOKENS))(
        folded.weights
    )
    np.testing.assert_allclose(logits, tiny.golden_logits(family) / exported.TEMPERATURE, atol=1e-4)
    norm = load_file(adapter / "adapter_model.safetensors")["base_model.model.model.norm.weight"]
    np.testing.assert_array_equal(norm, folded.weights["norm.weight"])
    assert not {"calibrator.json", "README.md"} & {path.name for path in whole.iterdir()}


@pytest.fixture
def fitted(catto, run_flags, tmp_path):
    """`fitted(method, **how)` is the file of a calibrator for the run's model."""
    catto("train", **run_flags)
    questions = tiny.random_questions(40)

    def fit(method, **how):
        lines = catto_jax.score(run_flags["output_dir"] / "model", questions, **how)
        catto_jax.calibrate(lines, method=method, output=tmp_path / "fitted.json")
        return tmp_path / "fitted.json"

    return fit


def test_it_scores_as_the_calibrator_does_and_cannot_be_scaled_twice(
    catto, run_flags, fitted, tmp_path
):
    run, path, rows = run_flags["output_dir"], fitted("temperature"), tiny.questions(5)
    result = catto("export", run_dir=run, output=tmp_path / "out", calibrator=path, fold=True)
    assert result["temperature"] == json.loads(path.read_text())["params"]["temperature"] != 1
    start, folded = (catto_jax.load(x, dtype="float32") for x in (run / "model", tmp_path / "out"))
    wanted = [line["probs"] for line in catto_jax.score(start, rows, calibrator=path)]
    found = np.array([line["logits"] for line in catto_jax.score(folded, rows)])
    np.testing.assert_allclose(jax.nn.softmax(found), wanted, atol=1e-5)
    with pytest.raises(catto_jax.UserError, match="another model"):
        catto_jax.score(tmp_path / "out", rows, calibrator=path)


def test_what_would_not_be_exact_is_refused(catto, run_flags, fitted, model, tmp_path):
    flags = {"run_dir": run_flags["output_dir"], "output": tmp_path / "out", "fold": True}
    assert "--calibrator" in catto.refusal("export", **flags)
    for method, how, reason in [
        ("platt", {}, "platt, is not a temperature"),
        ("temperature", {"answer_by": "text"}, "sums over the options' tokens"),
        ("temperature", {"cape": True}, "options' orders"),
    ]:
        assert reason in catto.refusal("export", **flags, calibrator=fitted(method, **how))
    answers = [{"confidence": 0.9, "correct": i % 2} for i in range(40)]
    catto_jax.calibrate(answers, method="temperature", output=tmp_path / "answers.json")
    assert "whole answers" in catto.refusal("export", **flags, calibrator=tmp_path / "answers.json")
    assert not flags["output"].exists()
    with pytest.raises(catto_jax.UserError, match="soft-cap"):
        exported.write_folded(model("gemma2"), tmp_path / "capped")
