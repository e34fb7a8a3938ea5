"""What a run says of its drift, and the temperature that undoes it."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import catto_jax
from catto_jax.data.examples import as_pairs
from catto_jax.data.readers.sources import read_records
from catto_jax.data.settings import DataSettings
from catto_jax.reports import drift
from catto_jax.training.trainer import Trainer

import naive
import tiny

PAIRS = tiny.random_pairs(20)
SHARPENS = """
import catto_jax as catto
TERMS = [catto.Term("sharp", lambda pairs: pairs.chosen.mean(pairs.chosen.entropy))]
"""


@pytest.fixture
def flags(run_flags, tmp_path):
    """Of a run whose loss is the entropy, beside DPO. It is measured on its own pairs."""
    (tmp_path / "terms.py").write_text(SHARPENS)
    held_out = tiny.write_jsonl(tmp_path / "held.jsonl", PAIRS)
    return run_flags | {
        "terms": tmp_path / "terms.py",
        "eval_data": held_out,
        "calibration": "none",
    }


def whole_logits(folder):
    """The figures of the chosen tokens, and each pair's lead, from the slow decoder."""
    model = catto_jax.load(folder, dtype="float32")
    path = tiny.write_jsonl(folder.parent / "rows.jsonl", PAIRS)
    pairs = model.encoder.encode(as_pairs(read_records(str(path), DataSettings()), 0))
    rows = [[*pair.prompt, *each] for pair in pairs for each in pair.responses]
    padded = np.array([row + [5] * (max(map(len, rows)) - len(row)) for row in rows])
    run = jax.vmap(lambda row: naive.logits(model.spec.architecture, model.weights, row))
    tables = iter(np.asarray(jax.nn.log_softmax(jax.jit(run)(padded))))
    chosen, leads = [], []
    for pair in pairs:
        both = [next(tables)[len(pair.prompt) - 1 :][: len(x)] for x in pair.responses]
        means = [t[range(len(x)), x].mean() for t, x in zip(both, pair.responses, strict=True)]
        chosen.append(both[0])
        leads.append(means[0] - means[1])
    logps, tokens = np.concatenate(chosen), np.concatenate([x.responses[0] for x in pairs])
    return {
        "confidence": np.exp(logps.max(axis=1)).mean(),
        "token_accuracy": (logps.argmax(axis=1) == tokens).mean(),
        "entropy": -(np.exp(logps) * logps).sum(axis=1).mean(),
    }, np.array(leads)


def test_the_figures_are_those_of_whole_logits(catto, flags, tmp_path):
    result = catto("train", **flags | {"batch_size": 10})
    log, folder = catto.log, flags["output_dir"]
    start, leads = whole_logits(shutil.copytree(flags["model"], tmp_path / "start"))
    trained, _ = whole_logits(folder / "model")
    after = result["eval"]["held"]["after"]
    assert {name: after[f"ref_{name}"] for name in start} == pytest.approx(start, abs=1e-5)
    found = [after[name] for name in ("mean_confidence", "accuracy", "entropy")]
    assert found == pytest.approx([*trained.values()], abs=1e-5)

    scored = catto("score", model=flags["model"], data=flags["eval_data"], output=tmp_path / "s")
    shares = [each["agreed"] for each in (after, result["drift"], scored)]
    assert 0.2 < (leads > 0).mean() < 0.8 and shares == pytest.approx([(leads > 0).mean()] * 3)
    assert f"in {shares[0]:.0%} of the pairs" in catto.log

    before, now = (
        np.array([x["chosen_logp"] - x["rejected_logp"] for x in catto_jax.score(each, PAIRS)])
        for each in (flags["model"], folder / "model")
    )
    wanted = (now > before)[leads <= 0].mean()
    assert after["rewards/disagreed_accuracies"] == pytest.approx(wanted)
    assert wanted != pytest.approx(after["rewards/accuracies"])

    first, *_, last = tiny.read_jsonl(folder / "metrics.jsonl")
    for name in start:
        assert first[name] == pytest.approx(first[f"ref_{name}"], abs=1e-5)
    said = f"has sharpened by {last['confidence'] - last['ref_confidence']:.3f}"
    assert said in log and said in (folder / "report.html").read_text()


def test_a_run_that_reads_no_reference_is_measured_against_its_start(catto, flags, tmp_path):
    flags |= {"loss_type": "simpo", "eval_data": "", "batch_size": 20}
    found = catto("train", **flags)["drift"]
    assert "has sharpened" in catto.log and catto("train", **flags)["drift"] == found
    start, leads = whole_logits(shutil.copytree(flags["model"], tmp_path / "start"))
    trained, _ = whole_logits(flags["output_dir"] / "model")
    wanted = trained | drift.of_reference(start) | {"agreed": (leads > 0).mean()}
    assert found == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(
    ("change", "words"), [(0.02, "sharpened by 0.020"), (-0.1, "softened by 0.100"), (0.004, "not")]
)
def test_one_sentence_says_how_far(change, words):
    reference = {"confidence": 0.5, "token_accuracy": 0.4, "entropy": 2.0}
    line = reference | drift.of_reference(reference)
    history = [line | {"step": n, "confidence": 0.5 + change * (n > 6)} for n in range(1, 9)]
    (sentence,) = drift.sentences(*drift.of_history(history))
    assert sentence.startswith(f"The model has {words}") and "updates 7 to 8" in sentence
    assert drift.of_history([*history, reference | {"step": 9}]) is None  # As after RCFT's stage.


LORA = {"lora_rank": 2, "lora_layers": 2, "learning_rate": 0.05}


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama3", {}),
        ("llama3", LORA),
        pytest.param("gemma3", LORA | {"learning_rate": 0.2}, marks=pytest.mark.slow),
        pytest.param("llama2", {"dtype": "bfloat16"}, marks=pytest.mark.slow),
    ],
)
def test_the_temperature_restores_the_references_confidence(
    catto, flags, model, tmp_path, family, more
):
    """It is added to a finished run, taken off again, and is in every export of the last step."""
    questions = tiny.write_jsonl(tmp_path / "asked.jsonl", tiny.questions(4))
    flags |= more | {"model": model(family), "eval_data": f"{flags['eval_data']},{questions}"}
    folder, plain = flags["output_dir"], catto("train", **flags)
    raw, losses = load_file(folder / "model/model.safetensors"), tiny.logged(folder)
    result = catto("train", **flags, match_confidence=True)
    temperature, held_out = result["drift"]["temperature"], result["eval"]["held"]
    assert f"temperature of {temperature:.3f}" in catto.log and tiny.logged(folder) == losses
    wanted = held_out["before"]["mean_confidence"]
    assert plain["eval"]["held"]["after"]["mean_confidence"] > 1.05 * wanted
    assert held_out["after"]["mean_confidence"] == pytest.approx(wanted, rel=0.01)
    assert whole_logits(folder / "model")[0]["confidence"] == pytest.approx(wanted, rel=0.02)
    assert catto("train", **flags, match_confidence=True) == result

    saved = load_file(folder / "model/model.safetensors")
    assert [k for k in raw if not np.array_equal(raw[k], saved[k])] == ["model.norm.weight"]
    exported = catto("export", run_dir=folder, output=tmp_path / "exported")
    again = load_file(tmp_path / "exported/model.safetensors")
    assert exported["temperature"] == temperature
    assert all(np.array_equal(saved[name], again[name]) for name in saved)
    names = {catto_jax.load(each).identity for each in (folder / "model", tmp_path / "exported")}
    assert names == {tiny.read_jsonl(folder / "eval/asked/4.jsonl")[0]["made_by"]["model"]}

    assert (
        catto("train", **flags) == plain and catto_jax.load(folder / "model").identity not in names
    )


def test_from_python_the_model_has_it_and_a_longer_run_fits_it_again(flags, tmp_path):
    flags |= LORA | {"match_confidence": True, "save_model": False}
    in_memory = catto_jax.train(**flags | {"output_dir": None})
    short = catto_jax.train(**flags | {"max_steps": 2, "eval_steps": 2})
    longer, reread = (catto_jax.train(**flags, eval_steps=2) for _ in range(2))
    first, *others = (x.summary["drift"]["temperature"] for x in (short, longer, in_memory))
    assert first < others[0] == pytest.approx(others[1])
    wanted = longer.evaluations["held"]["after"]["nll"]
    for run in (in_memory, longer, reread):
        lines = catto_jax.score(run.model, PAIRS)
        nll = -sum(x["chosen_logp"] for x in lines) / sum(x["chosen_tokens"] for x in lines)
        assert (
            nll == pytest.approx(wanted, abs=1e-4) and run.model.identity == longer.model.identity
        )
    assert "temperature" not in json.loads((flags["output_dir"] / "eval/held/2.json").read_text())


def test_a_run_that_was_stopped_before_its_temperature_is_not_finished(catto, flags, tmp_path):
    flags |= {"match_confidence": True, "save_model": False}
    result, table = catto("train", **flags), {"eval_data": tmp_path / "asked.jsonl"}
    tiny.write_jsonl(table["eval_data"], tiny.questions(4))
    (flags["output_dir"] / "probe.json").unlink()
    table |= {"models": flags["output_dir"], "output_dir": tmp_path / "table"}
    assert "has not finished" in catto.refusal("table", **table)
    assert catto("train", **flags) == result


def test_a_resumed_run_that_reads_no_reference_frees_it_before_training(catto, flags, monkeypatch):
    flags |= {"loss_type": "simpo", "eval_steps": 1}
    wanted = catto("train", **flags | {"max_steps": 1})["eval"]["held"]["after"]["ref_entropy"]
    shutil.rmtree(flags["output_dir"] / "cache")
    held, update = [], Trainer.update
    monkeypatch.setattr(
        Trainer, "update", lambda self, x: held.append(self.reference._model) or update(self, x)
    )
    found = catto("train", **flags)["eval"]["held"]["after"]["ref_entropy"]
    assert held == [None] * 3 and found == pytest.approx(wanted, abs=1e-5)


def test_a_model_that_has_softened_is_left_as_it_is(catto, flags, tmp_path):
    flags["sharp_weight"] = -1
    plain = catto("train", **flags | {"output_dir": tmp_path / "plain"})
    result = catto("train", **flags, match_confidence=True)
    assert result["drift"]["temperature"] == 1 and result["eval"] == plain["eval"]
    assert "given no temperature" in catto.log


def test_a_soft_cap_is_refused_before_any_training(catto, flags, model):
    message = catto.refusal("train", **flags | {"model": model("gemma2")}, match_confidence=True)
    assert "soft-cap" in message and "--match_confidence" in message
    assert not flags["output_dir"].exists()


def test_a_sweep_tells_the_two_apart(catto, flags):
    assert catto("sweep", **flags, grid="match_confidence=false,true")["finished"] == 2
    off, on = (
        json.loads(path.read_text())["measures"]["held/mean_confidence"]
        for path in sorted((flags["output_dir"] / "outcomes").iterdir())
    )
    assert off > 1.05 * on
