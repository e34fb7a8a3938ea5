"""A method that the library has never heard of needs one class and one line of the table."""

import json
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import catto_jax
from catto_jax import calibrators
from catto_jax.cli.main import main

import shipped
import tiny

# Each row gives its top class 0.9, and three in four are right: 0.9 s + 0.5 (1 - s) = 0.75.
ROWS = [{"id": i, "probs": [0.9, 0.1], "label": int(i % 4 == 0)} for i in range(8)]
SHARE = 0.625


class Shrinkage(calibrators.Method):
    """Mixes in the uniform distribution, until mean confidence equals accuracy."""

    ranks = {"share": 0}
    numpy_code = (
        'share = params["share"]',
        "return share * softmax(logits) + (1 - share) / len(logits)",
    )

    def fit(self, rows):
        even, top = 1 / rows.values.shape[1], jax.nn.softmax(rows.values).max(axis=1).mean()
        accuracy = jnp.mean(rows.values.argmax(axis=1) == rows.labels)
        return {"share": (accuracy - even) / (top - even)}

    def apply(self, values, params):
        share = params["share"]
        return jnp.log(share * jax.nn.softmax(values) + (1 - share) / values.shape[1])

    def in_range(self, params):
        return 0 <= params["share"] <= 1

    def warnings(self, params):
        return [f"It keeps {params['share']:.1%}."]


@pytest.fixture
def saved(monkeypatch, catto, file, tmp_path):
    monkeypatch.setitem(calibrators.METHODS, "shrinkage", Shrinkage())
    flags = {"method": "shrinkage", "predictions": file(ROWS), "output": tmp_path / "c.json"}
    printed = catto("calibrate", **flags)
    assert printed["params"] == {"share": pytest.approx(SHARE)}
    assert printed["warnings"][0] == "It keeps 62.5%."
    return flags["output"]


def test_it_is_offered_fitted_stored_applied_and_evaluated(saved, catto, file, tmp_path, capsys):
    assert main(["calibrate", "--help"]) == 0 and "none, shrinkage." in capsys.readouterr().out
    catto("apply", calibrator=saved, predictions=file(ROWS), output=tmp_path / "new.jsonl")
    assert tiny.read_jsonl(tmp_path / "new.jsonl")[0]["probs"] == pytest.approx([0.75, 0.25])
    found = catto_jax.evaluate(ROWS, calibrator=saved, resamples=0)
    assert (found["baseline"]["ece"], found["ece"]) == pytest.approx((0.15, 0), abs=1e-7)

    answers = [{"confidence": 0.9, "correct": not row["label"]} for row in ROWS]
    fitted = catto_jax.calibrate(answers, method="shrinkage")
    assert fitted.apply(answers)[0]["confidence"] == pytest.approx(0.75)

    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"params": {"share": 2}}))
    assert "out of range" in catto.refusal("evaluate", predictions=file(ROWS), calibrator=saved)


def test_a_model_card_shows_it_if_it_says_how(saved, catto, model, tmp_path, monkeypatch):
    stored = Path(__file__).parents[1] / "stored" / "0.1.0"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "stored"))
    shutil.copytree(model(), "model")
    flags = {"run_dir": "sweep/seed=0", "calibrator": saved}
    catto("export", **flags, output="shown")
    (code,) = re.findall(r"def softmax.*?(?=def ask)", shipped.code_of(Path("shown")), re.S)
    exec(code, card := {"np": np, **json.loads(Path("shown/calibrator.json").read_text())})
    assert card["calibrate"](np.log([0.9, 0.1])) == pytest.approx([0.75, 0.25])

    monkeypatch.delattr(Shrinkage, "numpy_code")
    assert "a model card cannot show" in catto.refusal("export", **flags, output="unshown")
