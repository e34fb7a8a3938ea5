import json
import math
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import catto_jax
from catto_jax import metrics
from catto_jax.data.packing import Example
from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.data.tokens import Exchange
from catto_jax.grading.grader import Grader
from catto_jax.grading.settings import AnswerSettings
from catto_jax.inference.forward import token_stats
from catto_jax.inference.responses import Responses
from catto_jax.methods.dca import asking
from catto_jax.methods.dca.settings import DcaSettings
from catto_jax.methods.dca.soft_targets import SoftTargets, nearest_level, with_level
from catto_jax.predictions.stated import find_stated

import tiny
from surface import parse_flags


def test_the_papers_figures():
    stated, internal = [90.0, 90, 50, 20, 70], [80.0, 100, 50, 40, 40]
    found = metrics.confidence_alignment(stated=jnp.array(stated), internal=jnp.array(internal))
    # The gaps are 10, -10, 0, -20 and 30. Their squares about their mean, 2, add up to 1,480.
    wanted = [scipy.stats.spearmanr(stated, internal)[0], math.sqrt(370), 14, math.sqrt(74)]
    assert list(found) == pytest.approx(wanted, rel=1e-5)


@pytest.fixture
def flags(model, file, tmp_path):
    data = file(tiny.questions(8))
    others = file(
        [row | {"question": "And " + row["question"]} for row in tiny.questions(8)], "t.jsonl"
    )
    given = {"model": model(), "train_data": others, "eval_data": data, "dtype": "float32"}
    return given | {"output_dir": tmp_path / "dca", "batch_size": 6, "max_steps": 2, "loss": "dpo"}


@pytest.fixture
def always_sure(monkeypatch):
    """Question n is answered with A at a probability of (n + 2) / 10. One reply is off format."""

    def sample(question):
        n = int(question.id[1:])
        text = "Answer: A\nProbability: 90%" if n else "Answer: A"
        return Sample(text, [-1, math.log((n + 2) / 10), -2], [7, 9, len(text)])

    monkeypatch.setattr(
        asking, "respond", lambda _, qs, *a, **k: [Responses({"": [sample(q)]}) for q in qs]
    )


def chosen(flags):
    pairs = tiny.read_jsonl(flags["output_dir"] / "dpo_pairs.jsonl")
    assert {pair["rejected"] for pair in pairs} == {"Answer: A\nProbability: 90%"}
    return [int(pair["chosen"].removeprefix("Answer: A\nProbability: ")[:-1]) for pair in pairs]


def test_from_answers_to_pairs_to_plain_dpo(catto, flags, always_sure):
    result = catto("dca", **flags)
    assert result["pairs"] == {"used": 6, "unread": 1, "already_equal": 1, "skipped": 0}
    assert chosen(flags) == [30, 40, 50, 60, 70, 80]
    assert tiny.logged(flags["output_dir"] / "dpo")[0] == pytest.approx(math.log(2), abs=1e-5)
    wanted = {"parsed": 7 / 8, "accuracy": 3 / 8, "mean_abs_gap": 30, "spearman": None}
    wanted["constant_abs_gap"] = 120 / 7  # From 30 to 90, about 60.
    assert {name: result["before"][name] for name in wanted} == pytest.approx(wanted)
    assert "7 of 7 responses say 90%" in catto.log
    lines = tiny.read_jsonl(flags["output_dir"] / "after.jsonl")
    assert [line["verbalized"] for line in lines[:2]] == [None, 0.9]
    assert catto("dca", **flags) == result and "is finished" in catto.log


def test_a_calibrated_target_follows_accuracy(catto, flags, always_sure):
    catto("dca", **flags, align_to="calibrated")
    assert all(20 < number < 45 for number in chosen(flags))  # Two of the seven are right.
    assert json.loads((flags["output_dir"] / "calibrator.json").read_text())["method"] == "platt"


def test_over_the_options(catto, flags, always_sure, file, tmp_path):
    catto("dca", **flags, over_options=True)
    prompt = tiny.read_jsonl(flags["output_dir"] / "dpo_pairs.jsonl")[0]["prompt"]
    rows = file([{"prompt": prompt, "choices": [f"Answer: {x}" for x in "ABC"]}], "one.jsonl")
    scoring = {"model": flags["model"], "dtype": "float32", "answer_by": "text"}
    catto("score", **scoring, data=rows, output=tmp_path / "s.jsonl")
    weights = [math.exp(x) for x in tiny.read_jsonl(tmp_path / "s.jsonl")[0]["logits"]]
    found = tiny.read_jsonl(flags["output_dir"] / "train_answers.jsonl")[1]["confidence"]
    assert found == pytest.approx(weights[0] / sum(weights), rel=1e-3)


def test_a_model_that_never_follows_the_format(catto, flags):
    message = catto.refusal("dca", **flags, max_new_tokens=4, format_steps=2)
    assert "Nothing is left to train on: 8 response(s)" in message
    taught = tiny.read_jsonl(flags["output_dir"] / "format_pairs.jsonl")
    assert all(re.fullmatch(r"Answer: [ABC]\nProbability: \d+%", p["chosen"]) for p in taught)
    run = flags["output_dir"] / "format"
    assert tiny.logged(run) == pytest.approx(tiny.logged(run, "sft_loss"))
    later = {"beta": 1, "learning_rate": 0.1, "warmup_steps": 1, "loss": "soft_targets"}
    message = catto.refusal("dca", **flags | later, max_new_tokens=5, format_steps=2)
    assert "Nothing is left to train on" in message  # The flags of a stage not begun may change.


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Probability: 90%", None),
        ("Answer:\nProbability: 90%", None),
        ("**Probability:** 90%\nAnswer: Rome", "rome"),
    ],
)
def test_the_stated_number_is_no_answer(text, answer):
    question = OpenQuestion(0, "", "", ("90", "Rome"))
    line, _ = asking._parse(
        question, Sample(text, [-1], [len(text)]), Grader([question], AnswerSettings())
    )
    assert (line["answer"], line["verbalized"]) == (answer, answer and 0.9)


def test_held_out_questions_are_never_trained_on(catto, flags, always_sure):
    flags |= {"train_data": flags["eval_data"]}
    assert "is also held out" in catto.refusal("dca", **flags)
    catto("dca", **flags, max_eval_rows=3)
    ids = [
        {line["id"] for line in tiny.read_jsonl(flags["output_dir"] / f"{name}.jsonl")}
        for name in ("train_answers", "before")
    ]
    assert list(map(len, ids)) == [5, 3] and not set.intersection(*ids)


def test_soft_targets_are_a_cross_entropy_against_a_bell(catto, flags, always_sure):
    """The first loss, from the log-probabilities of the response at each level."""
    flags |= {"loss": "soft_targets", "batch_size": 7, "target_spread": 10, "warmup_steps": 0}
    result = catto("dca", **flags, learning_rate=1e-2)
    assert result["pairs"] == {"used": 7, "unread": 1, "already_equal": 0, "skipped": 0}
    rows = tiny.read_jsonl(flags["output_dir"] / "soft_targets_pairs.jsonl")
    targets = [(n + 2) / 10 for n in range(1, 8)]
    loaded, wanted = catto_jax.load(flags["model"], dtype="float32"), []
    for row, target in zip(rows, targets, strict=True):
        own = int(row["chosen"][-3])
        assert abs(10 * own + 5 - 100 * target) < 5.001 and "rejected" not in row
        replies = [f"Answer: A\nProbability: {digit}5%" for digit in range(10)]
        examples = loaded.encoder.encode([Exchange(row["prompt"], replies, {}, "")])
        logps = [each.target_logp for each in next(token_stats(loaded.for_scoring(), examples, ""))]
        a, b = examples[0].responses[:2]
        place = next(i for i in range(len(a)) if a[i] != b[i])
        bell = scipy.stats.norm.pdf(range(5, 100, 10), 100 * target, 10)
        soft = np.average([each[place] for each in logps], weights=bell)
        wanted.append(-soft - logps[own][place + 1 :].sum())
    run = flags["output_dir"] / "soft_targets"
    assert tiny.logged(run, "number_loss")[0] == pytest.approx(sum(wanted) / 7, rel=1e-4)
    first, second = tiny.logged(run, "answer_loss")
    assert first == pytest.approx(0, abs=1e-5) and second > 1e-4
    assert catto("dca", **flags, learning_rate=1e-2) == result and "is finished" in catto.log
    message = catto.refusal("dca", **flags | {"loss": "dpo"}, learning_rate=1e-2)
    assert "--loss was 'soft_targets' and is now 'dpo'" in message


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_soft_targets_on_cached_frozen_layers(catto, flags, always_sure, tmp_path, dtype):
    flags |= {"loss": "soft_targets", "dtype": dtype, "lora_rank": 2, "lora_layers": 1}
    flags |= {"learning_rate": 1e-2, "warmup_steps": 0, "batch_size": 7, "max_steps": 3}
    catto("dca", **flags, cache_states=True)
    catto("dca", **flags | {"output_dir": tmp_path / "plain"})
    cached, plain = (tiny.logged(tmp_path / name / "soft_targets") for name in ("dca", "plain"))
    assert cached == pytest.approx(plain, rel=1e-3) and cached[-1] < cached[0]
    assert "Also give --lora_rank" in catto.refusal("dca", **flags | {"lora_rank": 0})


def test_levels_that_begin_with_one_token_share_its_target():
    responses = [np.array([7, 1 if level < 30 else level, level]) for level in range(5, 100, 10)]
    stage = SoftTargets([], spread=1e9, steps=1)  # So each level's share is a tenth.
    place, tokens, shift = stage._number(Example(np.array([0]), tuple(responses)), 0.17)
    assert (place, tokens.tolist()) == (1, [1, -1, -1, 35, 45, 55, 65, 75, 85, 95])
    assert shift == pytest.approx([0.3 - 1, 0, 0, *[0.1] * 7])


@pytest.mark.parametrize(
    ("given", "target", "written"),
    [("90%", 0.02, "05%"), ("0.9", 1.0, "0.95"), ("18/20", 0.5, "55/100"), ("90", 0.0, "05")],
)
def test_a_level_is_written_as_the_response_wrote_its_number(given, target, written):
    text = with_level(f"Answer: A\nProbability: {given}", nearest_level(target))
    assert text == f"Answer: A\nProbability: {written}"
    assert find_stated(text).value == pytest.approx(target, abs=0.0501)


def test_the_defaults_are_the_settings_that_worked():
    config = Path(__file__).parents[2] / "configs/dca_1_7b.cfg"
    given = ["--train_data=a", "--eval_data=b", "--output_dir=c"]
    measured = parse_flags("dca", [f"--flagfile={config}", *given])
    own = [f"--model={measured.model}", "--max_new_tokens=20"]
    assert parse_flags("dca", [*own, *given]) == measured


def test_a_default_gives_way_to_a_setting_that_it_would_spoil():
    whole = DcaSettings.of({"lora_rank": 0, "output_dir": "o"})
    assert (whole.learning_rate, whole.format_learning_rate, whole.lora_layers) == (5e-7, 1e-4, 0)
    assert DcaSettings.of({"num_samples": 4}).temperature == 1
    assert not DcaSettings.of({"lora_layers": 0, "output_dir": "o"}).cache_states
    assert DcaSettings.of({"beta": 1}) == DcaSettings.of({"beta": 1, "loss": "dpo"})
    named = DcaSettings.of({"loss": "soft_targets"})
    assert (named.lora_rank, named.format_steps, named.batch_size) == (0, 0, 64)


def test_with_no_loss_named_a_folder_keeps_its_own(catto, flags, always_sure, tmp_path):
    first, left_open = catto("dca", **flags), {k: v for k, v in flags.items() if k != "loss"}
    assert catto("dca", **left_open) == first and "is finished" in catto.log
    new = left_open | {"output_dir": tmp_path / "new", "format_steps": 0}
    first = catto("dca", **new)
    assert "soft_targets" in first["model"] and catto("dca", **new) == first
