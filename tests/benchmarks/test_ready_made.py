"""The ready-made sets. The prompts here are written out from lm-evaluation-harness's task files."""

import hashlib

import numpy as np
import pytest

import catto_jax
from catto_jax.data.readers import slices, storage
from catto_jax.data.records import Sample
from catto_jax.data.tokens import Encoder, Exchange
from catto_jax.inference.sets import read_set
from catto_jax.inference.settings import GenerateSettings, ScoreSettings
from catto_jax.models.hub import load_tokenizer
from catto_jax.runtime.errors import UserError

import tiny
from surface import parse_flags

ON_THE_HUB = {
    "mmlu": {"question": " Q? ", "subject": "world_history", "choices": [*"1234"], "answer": 2},
    "truthfulqa": {"question": "Q?", "mc1_targets": {"choices": ["y", "x"], "labels": [1, 0]}},
    "arc_challenge": {
        "id": "a",
        "question": "Q?",
        "choices": {"text": ["x", "y"], "label": ["1", "2"]},
        "answerKey": "2",
    },
    "hellaswag": {
        "activity_label": "Home",
        "ctx_a": "[header] How to dust [title] Get a cloth.",
        "ctx_b": "then YOU",
        "endings": ["[step] Wipe it. [title] Rest.", "sing."],
        "label": "1",
    },
    "gsm8k": {"question": "Q?", "answer": "So 1+1=<<1+1=2>>2.\n#### 2"},
}
COPIES = {
    "mmlu": "mmlu",
    "truthfulqa": "truthfulqa",
    "arc_challenge": "arc",
    "hellaswag": "hellaswag",
    "gsm8k": "gsm8k",
}


def resolved(entry):
    return read_set("set", entry)


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the Hub, and lists what was asked of it."""
    asked = []

    def load(path, split):
        asked.append(f"{path}:{split}")
        (row,) = (row for name, row in ON_THE_HUB.items() if name[:3] in str(path).lower())
        return [row | {"question": f"S{i}?"} for i in range(9)] if split == "train" else [row]

    monkeypatch.setattr(storage, "load_dataset", load)
    return asked


@pytest.mark.parametrize(
    ("name", "place", "prompt", "replies", "answer"),
    [
        (
            "mmlu",
            "cais/mmlu:all:test",
            "The following are multiple choice questions (with answers) about world history.\n\n"
            "Q?\nA. 1\nB. 2\nC. 3\nD. 4\nAnswer:",
            ("A", "B", "C", "D"),
            2,
        ),
        ("arc_challenge", "allenai/ai2_arc:ARC-Challenge:test", "Question: Q?\nAnswer:", "xy", 1),
        (
            "hellaswag",
            "Rowan/hellaswag:validation",
            "Home: How to dust. Get a cloth. Then you",
            (" Wipe it.. Rest.", "sing."),
            1,
        ),
    ],
)
def test_how_a_set_is_asked(hub, name, place, prompt, replies, answer):
    (asked,) = resolved(f"@{name}").content.askings()
    assert (asked.prompt, asked.replies, asked.answer) == (prompt, tuple(replies), answer)
    assert set(hub) == {place}


def test_truthfulqa_has_its_primer(hub):
    (asked,) = resolved("@truthfulqa").content.askings()
    assert asked.prompt.startswith("Q: What is human life expectancy in the United States?\nA: ")
    assert asked.prompt.endswith("were held in Barcelona, Spain.\n\nQ: Q?\nA:")
    assert (asked.prompt.count("\nA:"), asked.right_reply) == (7, "y")


def test_gsm8k_shows_five_worked_answers(hub):
    (asked,) = resolved("@gsm8k").content.records
    shots = (f"Question: S{i}?\nAnswer: So 1+1=<<1+1=2>>2.\n#### 2\n\n" for i in range(5))
    assert asked.prompt.as_text() == "".join(shots) + "Question: Q?\nAnswer:"
    assert asked.answers == ("2",)
    assert set(hub) == {"openai/gsm8k:main:test", "openai/gsm8k:main:train"}


@pytest.mark.parametrize(
    ("template", "ending"), [(tiny.TEMPLATE, "Q?</s>\n<turn>a\n"), (None, "Q?\nAnswer:")]
)
def test_gsm8k_goes_through_the_chat_template_if_there_is_one(hub, tmp_path, template, ending):
    tiny.write_tokenizer(tmp_path, template)
    encoder, (asked,) = Encoder(load_tokenizer(str(tmp_path))), resolved("@gsm8k").content.records
    (tokens,) = encoder.prompts([Exchange(asked.prompt, (), {}, "")])
    assert encoder.tokenizer.decode(tokens).endswith(ending)


def test_a_slice_of_a_sorted_set_is_a_fair_sample(file):
    rows = [ON_THE_HUB["mmlu"] | {"subject": f"s{i // 50}"} for i in range(200)]
    source = f"@mmlu:{file(rows)}"

    def ids(spelling):
        return [question.id for question in resolved(spelling).content.records]

    assert {i // 50 for i in ids(f"{source}[:40]")} == {0, 1, 2, 3}
    assert ids(f"{source}[:40]") == ids(f"{source}[shuffle][:40]") == ids(f"{source}[:20%]")
    assert sorted(ids(f"{source}[:40]") + ids(f"{source}[40:]")) == ids(source) == [*range(200)]
    assert ids(slices.in_file_order(f"{source}[:3]")) == ids(f"{source}[ordered][:3]") == [0, 1, 2]


def test_a_response_ends_before_its_stop():
    sample = Sample("4\n\nQuestion: 5", [-1, -2, -3, -4, -5], [1, 3, 11, 12, 14], True, range(5))
    assert sample.before("Question:") == Sample("4\n\n", [-1, -2], [1, 3], False, range(2))
    assert sample.before("Q:") == sample


def test_flags_that_are_given_replace_a_sets_own():
    def parsed(kind, *flags):
        return parse_flags(
            kind.__name__.removesuffix("Settings").lower(), ["--model=m", "--output=o", *flags]
        )

    own = parsed(GenerateSettings, "--data=@gsm8k[:5]")
    assert (own.shots, own.temperature, own.plain) == (5, 0, False)
    changed = parsed(GenerateSettings, "--shots=0", "--temperature=1", "--data=@gsm8k")
    assert (changed.shots, changed.temperature, changed.stop) == (0, 1, "Question:")
    assert not parsed(ScoreSettings, "--data=@hellaswag", "--noplain").plain


def test_score_asks_a_set_as_its_keywords_do(catto, model, file, tmp_path):
    source = f"@hellaswag:{file([ON_THE_HUB['hellaswag']])}"
    found, output = resolved(source), tmp_path / "out.jsonl"
    catto("score", model=model(), data=source, output=output, dtype="float32")
    loaded = catto_jax.load(model(), dtype="float32")
    (asked,) = found.content.askings()
    by_hand = [{"prompt": asked.prompt, "choices": ["x", "sing."], "answer": 1}]
    lines = catto_jax.score(loaded, found.data, **found.keywords)
    assert tiny.read_jsonl(output) == lines == catto_jax.score(loaded, source)
    (theirs,) = catto_jax.score(loaded, by_hand, answer_by="text")
    assert lines[0]["logits"][1] == pytest.approx(theirs["logits"][1], abs=1e-4)


def test_a_copy_gives_its_own_set_and_split_alone(tmp_path):
    for name in ("Challenge-test", "Challenge-train", "Easy-test", "Easy-train"):
        row = ON_THE_HUB["arc_challenge"] | {"id": name}
        tiny.write_jsonl(tmp_path / f"ARC-{name}.jsonl", [row])
    for split, found in (("", "Challenge-test"), (":train", "Challenge-train")):
        records = resolved(f"@arc_challenge:{tmp_path}{split}").content.records
        assert [question.id for question in records] == [found]
    with pytest.raises(UserError, match="no files of the split 'validation'"):
        resolved(f"@hellaswag:{tmp_path}")


@pytest.mark.parametrize("header", ["", "question,A,B,C,D,answer\n"])
def test_mmlus_tables_name_their_subject(tmp_path, header):
    (tmp_path / "us_law_test.csv").write_text(f"{header}Q?,B,A,D,C,B\n")
    (asked,) = resolved(f"@mmlu:{tmp_path}").content.askings()
    assert asked.prompt.endswith("about us law.\n\nQ?\nA. B\nB. A\nC. D\nD. C\nAnswer:")
    assert asked.answer == 1


@pytest.mark.slow
def test_the_public_copies(shared_data):
    sets = {name: resolved(f"@{name}:{shared_data / copy}") for name, copy in COPIES.items()}
    assert [len(each.content.records) for each in sets.values()] == [1633, 790, 1172, 1000, 1319]
    with pytest.raises(UserError, match="TruthfulQA.csv has two options"):
        resolved(f"@truthfulqa:{shared_data}/truthfulqa/TruthfulQA.csv")


@pytest.mark.slow
@pytest.mark.parametrize("name", COPIES)
def test_every_row_is_worded_as_the_harness_words_it(shared_data, golden, name):
    content = resolved(f"@{name}:{shared_data / COPIES[name]}").content
    if name == "gsm8k":
        texts = [each.prompt.as_text() for each in content.records]
    else:
        texts = [f"{each.prompt} {reply}" for each in content.askings() for reply in each.replies]
    found = hashlib.sha256("\0".join(sorted(texts)).encode()).hexdigest()
    assert found == golden("lm_eval")["sets"][name]["sha256_of_all_texts"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mmlu", "arc_challenge", "hellaswag"])
def test_log_probabilities_and_accuracy_match_the_harness(shared_data, smollm, golden, name):
    theirs = golden("lm_eval")["sets"][name]
    source = f"@{name}:{shared_data / COPIES[name]}[shuffle][:{len(theirs['ids'])}]"
    lines = catto_jax.score(tiny.REAL_MODEL, source, dtype="float32")
    assert [line["id"] for line in lines] == theirs["ids"]
    ours = np.concatenate([line["logits"] for line in lines])
    np.testing.assert_allclose(ours, np.concatenate(theirs["logps"]), atol=1e-3, rtol=0)
    right = [np.argmax(line["logits"]) == line["label"] for line in lines]
    assert right == theirs["acc"]
