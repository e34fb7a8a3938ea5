"""Every command that uses a model runs in both dtypes, whatever `auto` would choose here.

XLA's CPU back end lacks bfloat16 products for some shapes, and says so only when they run.
"""

import math

import pytest

import tiny

pytestmark = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
slow = pytest.mark.slow
TASK = """
from catto_jax.tasks import Classification
TASK = Classification(prompt="{question}", classes=list("012"), read=lambda text: len(text) % 3)
"""


def short_questions(count):
    return [{"question": f"{'Why ' * (i % 4)}{i}?", "answer": str(i % 3)} for i in range(count)]


@pytest.mark.parametrize(
    ("family", "rows", "more"),
    [
        ("llama3", 4, {"temperature": 0}),
        pytest.param("gemma2", 1, {"num_samples": 3}, marks=slow),
        pytest.param("qwen3", 9, {"num_beams": 2}, marks=slow),
    ],
)
def test_generate(catto, model, file, tmp_path, dtype, family, rows, more):
    flags = {"model": model(family), "dtype": dtype, "output": tmp_path / "out.jsonl"}
    catto("generate", **flags, **more, data=file(short_questions(rows)), max_new_tokens=4)
    lines = tiny.read_jsonl(flags["output"])
    written = [line["confidence"] for line in lines if line["text"].strip()]
    assert len(lines) == rows and written and all(0 <= each <= 1 for each in written)
    assert f" in {dtype}." in catto.log


@slow
def test_train_export_score_and_sweep(catto, run_flags, file, tmp_path, dtype):
    questions, run = file(tiny.questions(4)), run_flags["output_dir"]
    flags = run_flags | {"dtype": dtype, "max_steps": 2, "eval_data": f"q={questions}"}
    catto("train", **flags)
    assert tiny.logged(run, "dpo_loss")[0] == pytest.approx(math.log(2), abs=1e-5)

    catto("export", run_dir=run, output=tmp_path / "exported", export_dtype=dtype)
    scoring = {"model": tmp_path / "exported", "dtype": dtype, "output": tmp_path / "s.jsonl"}
    catto("score", **scoring, data=questions)
    now, then = (tiny.read_jsonl(path) for path in (scoring["output"], run / "eval/q/2.jsonl"))
    rounding = 1e-4 if dtype == "float32" else 0.2
    for ours, theirs in zip(now, then, strict=True):
        assert ours["logits"] == pytest.approx(theirs["logits"], abs=rounding)
    assert catto("score", **scoring, data=run_flags["train_data"])["rows"] == 20

    catto("sweep", **flags | {"output_dir": tmp_path / "sweep"}, grid="beta=0.1,1")
    assert tiny.logged(tmp_path / "sweep/beta=0.1") == pytest.approx(tiny.logged(run), abs=1e-5)


@slow
def test_compare_and_claims(catto, model, file, tmp_path, dtype):
    (task := tmp_path / "task.py").write_text(TASK)
    given = {"model": model(), "dtype": dtype}
    asking = {"task": task, "data": file(short_questions(26)), "num_samples": 2}
    result = catto("compare", **given, **asking, max_new_tokens=3, output_dir=tmp_path / "a")
    assert result["n"] == 26 and {"beam", "contrastive"} <= result["methods"].keys()
    assert (
        catto("compare", **given, **asking, beliefs="exact", output_dir=tmp_path / "c")["n"] == 26
    )

    rows = [{"prompt": "Bio:", "text": f"xy. {n}.", "claims": [n]} for n in ("1", "23", "4", "567")]
    catto("claims", **given, data=file(rows), output_dir=tmp_path / "b")
    claims = tiny.read_jsonl(tmp_path / "b/claims.jsonl")
    assert len(claims) == 4 and all(0 < claim["confidence"] < 1 for claim in claims)


@slow
def test_dca_and_litcab(catto, file, tmp_path, dtype):
    flags = {"model": tiny.write_stater(tmp_path / "model"), "dtype": dtype, "batch_size": 6}
    flags |= {"train_data": file(tiny.questions(16)[:12]), "max_new_tokens": 6}
    flags |= {"eval_data": file(tiny.questions(16)[12:], "held_out.jsonl")}
    result = catto("dca", **flags, max_steps=2, format_steps=1, output_dir=tmp_path / "a")
    assert result["pairs"]["used"] > 6 and result["after"]["parsed"] == 1
    result = catto("litcab", **flags, baselines="temperature", output_dir=tmp_path / "b")
    assert result["before"]["n"] == result["after"]["n"] == 4
