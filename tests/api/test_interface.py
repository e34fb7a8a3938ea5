"""The Python interface gives what the commands give, from values and with no files."""

import json
import subprocess
import sys

import datasets
import jax
import numpy as np
import optax
import pandas
import pytest

import catto_jax
from catto_jax.models import weights

import tiny

PAIRS, QUESTIONS = tiny.random_pairs(20), tiny.random_questions(12)


def losses(run):
    return [line["loss"] for line in run.history]


def logits(lines):
    return np.concatenate([line["logits"] for line in lines])


def test_importing_loads_no_jax():
    code = "import sys, catto_jax; dir(catto_jax); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert all(getattr(catto_jax, name) for name in catto_jax.__all__)


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2, "lora_layers": 1}])
def test_training_equals_the_command_and_leaves_all_else_as_it_was(
    catto, loaded, run_flags, quick, file, lora, tmp_path, monkeypatch
):
    printed = catto("train", **run_flags, **lora, eval_data=file(QUESTIONS, "q.jsonl"))
    before, settings = logits(catto_jax.score(loaded, QUESTIONS)), dict(jax.config.values)
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    with monkeypatch.context() as patch:
        patch.setattr(weights, "load_weights", None)  # The model is loaded once.
        run = catto_jax.train(loaded, PAIRS, eval_data={"q": QUESTIONS}, **quick, **lora)
        after = logits(catto_jax.score(run.model, QUESTIONS))

    stored = tiny.read_jsonl(run_flags["output_dir"] / "metrics.jsonl")
    assert losses(run) == [line["loss"] for line in stored] and [*run.history[0]] == [*stored[0]]
    assert run.summary["eval"] == printed["eval"]
    exported = catto_jax.score(printed["model"], QUESTIONS, dtype="float32")
    np.testing.assert_array_equal(after, logits(exported))
    assert np.abs(after - before).max() > 0.01
    np.testing.assert_array_equal(logits(catto_jax.score(loaded, QUESTIONS)), before)
    assert dict(jax.config.values) == settings and not list(empty.iterdir())

    run.model.save("saved")
    np.testing.assert_array_equal(
        logits(catto_jax.score("saved", QUESTIONS, dtype="float32")), after
    )


def test_a_trained_model_is_the_reference_of_its_own_next_run(loaded, quick, tmp_path):
    """Also through a cache that holds the first model's reference values."""
    first = catto_jax.train(loaded, PAIRS, **quick, cache_dir=tmp_path)
    second = catto_jax.train(first.model, PAIRS, **quick, cache_dir=tmp_path)
    assert second.history[0]["dpo_loss"] == pytest.approx(np.log(2), abs=1e-6)
    against = catto_jax.train(first.model, PAIRS, **quick, reference_model=loaded)
    assert against.history[0]["dpo_loss"] < 0.6


@pytest.mark.parametrize("save_model", [True, False])
def test_a_finished_run_gives_its_model_again(loaded, quick, tmp_path, save_model):
    keywords = quick | {"output_dir": tmp_path / "r", "save_model": save_model}
    runs = [catto_jax.train(loaded, PAIRS, **keywords) for _ in range(2)]
    assert runs[0].history == runs[1].history
    assert runs[0].model.fingerprint == runs[1].model.fingerprint != loaded.fingerprint
    np.testing.assert_array_equal(*(logits(catto_jax.score(r.model, QUESTIONS)) for r in runs))


def test_every_form_of_data_gives_the_same(catto, model, loaded, file, tmp_path):
    path = file(QUESTIONS)
    printed = catto("score", model=model(), dtype="float32", data=path, output=tmp_path / "o.jsonl")
    wanted = tiny.read_jsonl(tmp_path / "o.jsonl")
    with_numpy = [row | {"answer": np.int64(row["answer"])} for row in QUESTIONS]
    dataset = datasets.Dataset.from_list(QUESTIONS)
    for data in (path, with_numpy, iter(QUESTIONS), dataset, pandas.DataFrame(QUESTIONS)):
        assert (lines := catto_jax.score(loaded, data)) == wanted
    assert lines.summary == printed | {"output": None}


def test_generating_equals_the_command(catto, model, loaded, file, tmp_path):
    flags = {"max_new_tokens": 4, "num_samples": 2, "seed": 3}
    output = tmp_path / "o.jsonl"
    catto("generate", model=model(), dtype="float32", data=file(QUESTIONS), output=output, **flags)
    assert catto_jax.generate(loaded, QUESTIONS, **flags) == tiny.read_jsonl(output)


def test_calibrating_and_evaluating_by_hand(catto, tmp_path):
    # Every row gives its top class odds of 9 to 1, and three in four are right: τ = ln 9 / ln 3.
    columns = {"logits": np.log([[9, 1.0]] * 8), "label": np.array([0, 0, 0, 1] * 2)}
    assert catto_jax.evaluate(columns, resamples=0)["ece"] == pytest.approx(0.15)
    fitted = catto_jax.calibrate(columns, method="temperature")
    assert fitted.params["temperature"] == pytest.approx(2, abs=1e-4)
    assert fitted.apply(columns)[0]["probs"] == pytest.approx([0.75, 0.25], abs=1e-4)
    fitted.save(tmp_path / "t.json")
    for calibrator in (fitted, tmp_path / "t.json"):
        after = catto_jax.evaluate(columns, calibrator=calibrator, resamples=0)
        assert (after["ece"], after["baseline"]["ece"]) == pytest.approx((0, 0.15), abs=1e-4)
    assert json.loads((tmp_path / "t.json").read_text())["fitted_on"]["rows"] == 8


@pytest.mark.parametrize(
    ("function", "keywords", "words"),
    [
        ("train", {"learning_rte": 1}, "Did you mean `learning_rate`"),
        ("train", {"optimiser": optax.sgd(1)}, "Did you mean `optimizer`"),
        ("train", {"term": []}, "Did you mean `terms`"),
        ("train", {"batch_size": 2.5}, "a whole number"),
        ("train", {"shuffle": "no"}, "True or False"),
        ("train", {"beta": -1}, "above 0"),
        ("train", {"num_processes": 2}, "Unknown setting `num_processes`"),
        ("train", {"label_smoothing": 0.1}, "has no `label_smoothing`"),
        ("train", {"optimizer": optax.adam}, "optimizer cannot make an update"),
        ("train", {"eval_data": {"../x": PAIRS}}, "cannot be called"),
        ("score", {"shot": 1}, "Did you mean `shots`"),
        ("generate", {"temp": 1, "max_tokens": 2}, "Unknown setting `max_tokens`"),
    ],
)
def test_a_bad_keyword_is_one_exception(loaded, function, keywords, words):
    with pytest.raises(catto_jax.UserError, match=words):
        getattr(catto_jax, function)(loaded, QUESTIONS, **keywords)


def test_bad_models_and_rows_are_named(model, loaded):
    with pytest.raises(TypeError, match="Did you mean `dtype`"):
        catto_jax.load(model(), d_type="float32")
    with pytest.raises(catto_jax.UserError, match="`model` is list"):
        catto_jax.score([], QUESTIONS)
    with pytest.raises(catto_jax.UserError, match="data, row 2: "):
        catto_jax.score(loaded, [QUESTIONS[0], QUESTIONS[1] | {"answer": 7}])
    with pytest.raises(catto_jax.UserError, match="Give one split"):
        catto_jax.score(loaded, datasets.DatasetDict(a=datasets.Dataset.from_list(QUESTIONS)))


def test_sgd_takes_the_step_that_its_formula_says(loaded, quick):
    keywords = {"batch_size": 6, "max_steps": 1, "max_grad_norm": 0}
    run = catto_jax.train(loaded, PAIRS, optimizer=optax.sgd(0.01), **keywords)
    moved = optax.tree.norm(optax.tree.sub(run.model.weights, loaded.weights))
    assert moved == pytest.approx(0.01 * run.history[0]["grad_norm"], rel=1e-4)
    same = optax.adamw(quick["learning_rate"], weight_decay=0)
    runs = (catto_jax.train(loaded, PAIRS, **quick, optimizer=each) for each in (same, None))
    assert losses(next(runs)) == pytest.approx(losses(next(runs)), abs=1e-5)


OPTIMIZERS = {
    "lion": lambda rate: optax.lion(optax.linear_schedule(rate, 0, 8)),
    "adafactor": lambda rate: optax.adafactor(rate, min_dim_size_to_factor=8),
    "accumulating": lambda rate: optax.MultiSteps(optax.adam(rate), 3),
    "schedule_free": lambda rate: optax.contrib.schedule_free_adamw(rate),
    "plateau": lambda rate: optax.chain(optax.adam(rate), optax.contrib.reduce_on_plateau()),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "lion" else pytest.mark.slow) for n in OPTIMIZERS]
)
def test_any_optimizer_resumes_and_another_is_refused(loaded, name, tmp_path):
    def train(steps, rate=1e-3, **more):
        optimizer = rate and OPTIMIZERS[name](rate)
        keywords = {"batch_size": 6, "max_steps": steps, "save_model": False}
        return catto_jax.train(loaded, PAIRS, optimizer=optimizer, **keywords, **more)

    train(4, output_dir=tmp_path)
    for rate in (2e-3, None):
        with pytest.raises(catto_jax.UserError, match="differs: the optimizer"):
            train(7, rate, output_dir=tmp_path)
    assert losses(train(7, output_dir=tmp_path)) == losses(train(7))


@pytest.mark.parametrize("stored", [False, True])
def test_a_run_keeps_its_held_out_predictions(loaded, quick, tmp_path, stored):
    folder = tmp_path / "run" if stored else None
    run = catto_jax.train(loaded, PAIRS, eval_data={"q": QUESTIONS}, output_dir=folder, **quick)
    for when, model in (("before", loaded), ("after", run.model)):
        wanted = [line["logits"] for line in catto_jax.score(model, QUESTIONS)]
        for line, logits in zip(run.predictions("q", when), wanted, strict=True):
            assert line["logits"] == pytest.approx(logits, abs=1e-4)
    with pytest.raises(catto_jax.UserError, match="Name one of"):
        run.predictions("other")
