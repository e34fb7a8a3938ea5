"""What a run logs about its terms, against the naive computation; and its warnings."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import catto_jax
from catto_jax.data.examples import usable_pairs
from catto_jax.data.readers.sources import read_records
from catto_jax.store import NO_STORE
from catto_jax.training.builtin.symptoms import symptoms
from catto_jax.training.settings import TrainSettings

import naive
import tiny

OPTIONS = TrainSettings(model="m", train_data="d", output_dir="o", warmup_steps=0)


def test_the_first_updates_figures_equal_the_naive_ones(catto, run_flags, file):
    data = file([{"prompt": f"Story {i}:", "chosen": " in the", "rejected": " B C"} for i in "abc"])
    terms = {"sft_weight": 0.3, "margin_scale": 4.0, "calibration_rejected_weight": 0.0}
    catto("train", **run_flags | terms | {"train_data": data, "batch_size": 3}, gradient_steps=1)
    line = tiny.read_jsonl(run_flags["output_dir"] / "metrics.jsonl")[0]

    model = catto_jax.load(str(run_flags["model"]), dtype="float32")
    arch, weights = model.spec.architecture, dict(model.weights)
    pairs, _ = usable_pairs("", read_records(str(data), OPTIONS), model.encoder, 99, NO_STORE, 0)

    def logps(pair, response):
        scores = naive.logits(arch, weights, [*pair.prompt, *response])
        return np.asarray(jax.nn.log_softmax(scores))[len(pair.prompt) - 1 : -1]

    reference, figures = [], []
    for pair in pairs:
        both = [logps(pair, each) for each in pair.responses]
        taken = (p[np.arange(len(r)), r] for p, r in zip(both, pair.responses, strict=True))
        reference.append(np.concatenate(list(taken)))
        # The two responses share only their last token, the end of the text.
        p, right = np.exp(both[0][:-1]), np.eye(tiny.VOCAB)[pair.responses[0][:-1]]
        margin = (p * right).sum(1) - (p * (1 - right)).max(1)
        figures.append(np.mean([p.max(1), margin > 0, 1 / (1 + np.exp(-4 * margin))], axis=1))
    found = [line[name] for name in ("confidence", "token_accuracy", "z")]
    np.testing.assert_allclose(found, np.mean(figures, axis=0), atol=1e-5)

    @jax.jit
    @jax.jacrev
    def gradients(weights):
        none = dataclasses.replace(OPTIONS, **terms | {"sft_weight": 0.0}, calibration_weight=0.0)
        dpo, *with_dpo = (
            naive.loss(
                arch, weights, pairs, reference, [None] * 3, dataclasses.replace(none, **one)
            )
            for one in ({}, {"sft_weight": 0.3}, {"calibration_weight": 0.5})
        )
        return jnp.array([dpo, *(each - dpo for each in with_dpo)])

    rows = np.asarray(jax.vmap(lambda tree: ravel_pytree(tree)[0])(gradients(weights)), float)
    norms = np.linalg.norm(rows, axis=1)
    names = ("dpo", "sft", "calibration_chosen")
    np.testing.assert_allclose([line[f"grad_norms/{name}"] for name in names], norms, rtol=1e-3)
    cosines = [line[f"grad_cosines/{name}"] for name in names[1:]]
    np.testing.assert_allclose(cosines, rows[1:] @ rows[0] / norms[1:] / norms[0], atol=1e-3)


@pytest.mark.draws
def test_measuring_changes_no_update_and_the_report_plots_it(catto, run_flags, tmp_path):
    catto("train", **run_flags, gradient_steps=2)
    run = run_flags["output_dir"]
    measured = [x["step"] for x in tiny.read_jsonl(run / "metrics.jsonl") if "grad_norms/dpo" in x]
    assert measured == [2, 4]
    page = (run / "report.html").read_text()
    assert "Confidence and accuracy" in page and "Cosine with the preference term" in page

    catto("train", **run_flags | {"output_dir": tmp_path / "never"}, gradient_steps=0)
    assert tiny.logged(run) == tiny.logged(tmp_path / "never")


def history(dpo_end=0.4, other="mine", ratio=None, cosine=0.0, gap=0.0, noise=0.0):
    """40 updates, in the first ten of which both losses reach their last values."""
    lines = []
    for step in range(1, 41):
        gone = min(step - 1, 10) / 10
        line = {"step": step, "weights/dpo": 1, f"weights/{other}": 1}
        line |= {"dpo_loss": 0.69 + gone * (dpo_end - 0.69), f"{other}_loss": 1 - gone / 2}
        line |= {"confidence": 0.6 + gap, "token_accuracy": 0.6 + noise * (-1) ** step}
        if ratio and step % 10 == 0:
            line |= {"grad_norms/dpo": 2.0, f"grad_norms/{other}": 2 * ratio}
            line[f"grad_cosines/{other}"] = cosine
        lines.append(line)
    return lines


@pytest.mark.parametrize(
    ("course", "wanted"),
    [
        ({}, {}),
        ({"gap": 0.3}, {"runaway": "0.90 against 0.60"}),
        ({"gap": 0.15, "noise": 0.3}, {}),  # Small batches scatter that much by chance.
        ({"gap": -0.3}, {}),
        ({"dpo_end": 0.69}, {"stall": "mine has fallen by 50%"}),
        ({"dpo_end": 0.69, "ratio": 8}, {"stall": "mine's gradient is 8 times as large"}),
        ({"dpo_end": 0.69, "ratio": 1}, {}),
        ({"dpo_end": 0.69, "ratio": 8, "cosine": 0.9}, {}),
        ({"dpo_end": 0.69, "ratio": 8, "other": "sft"}, {}),
        ({"ratio": 8}, {}),
    ],
)
def test_which_courses_get_a_warning(course, wanted):
    found = symptoms(history(**course), OPTIONS)
    assert found.keys() == wanted.keys()
    assert all(text in found[kind] for kind, text in wanted.items())


def test_nothing_is_judged_during_the_warm_up():
    options = dataclasses.replace(OPTIONS, warmup_steps=35)
    assert symptoms(history(dpo_end=0.69, gap=0.3), options) == {}


def test_a_stalled_run_warns_once_in_the_log_and_in_the_report(catto, run_flags):
    # Pushing the chosen response's confidence down to z is all that this run does.
    catto("train", **run_flags | {"max_steps": 30}, dpo_weight=1e-4, beta=1e-4, gradient_steps=10)
    assert catto.log.count("has stalled 'dpo'") == 1
    assert "has stalled" in (run_flags["output_dir"] / "report.html").read_text()


@pytest.mark.parametrize(
    ("weight", "remedy"), [(0, "try `sft_weight=1`"), (1, "raise `sft_weight`")]
)
def test_a_remedy_is_not_one_that_the_run_has_taken(weight, remedy):
    options = dataclasses.replace(OPTIONS, sft_weight=weight)
    assert remedy in symptoms(history(gap=0.3), options)["runaway"]
    for taken in ({"dpo_scheduler_type": "cosine"}, {"dpo_weight": 0.0}):
        found = symptoms(history(gap=0.3), dataclasses.replace(options, **taken))
        assert "scheduler" not in found["runaway"]
