"""Scoring by text where one option begins another, and CAPE where one points at others."""

import math

import numpy as np
import pytest

import catto_jax
from catto_jax.data.packing import Example
from catto_jax.data.readers.storage import InMemory
from catto_jax.data.records import Question, Scored
from catto_jax.inference.local_scoring import scored_options
from catto_jax.inference.scoring import RowsToScore
from catto_jax.inference.settings import ScoreSettings

import tiny


def scored(begins_with, length_norm="none"):
    """From each option, one token a digit, with the chance that a reply begins with it."""
    texts, chances = zip(*begins_with, strict=True)
    example = Example(np.zeros(1, np.int32), tuple(np.array([*map(int, t)]) for t in texts))
    question = Question(0, "", "Q", texts, None)
    (found,) = scored_options([question], [example], [[*np.log(chances)]], length_norm, 99)
    return found.logits


@pytest.mark.parametrize(
    ("begins_with", "wanted"),
    [
        ([("1", 0.8), ("10", 0.7), ("2", 0.15)], [0.1, 0.7, 0.15]),
        ([("100", 0.4), ("1", 0.9), ("10", 0.7), ("12", 0.1)], [0.4, 0.1, 0.3, 0.1]),
        ([("1", 0.8), ("10", 0.3), ("10", 0.3), ("1", 0.8)], [0.5, 0.3, 0.3, 0.5]),
        ([("1", 0.5), ("10", 0.5000001)], [0.5e-6, 0.5]),  # By rounding, nothing is left.
    ],
)
def test_an_option_does_not_count_the_replies_that_give_a_longer_one(begins_with, wanted):
    assert np.exp(scored(begins_with)) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("norm", ["tokens", "characters"])
def test_the_length_divides_what_is_left(norm):
    wanted = [math.log(0.1), math.log(0.7) / 2]
    assert scored([("1", 0.8), ("10", 0.7)], norm) == pytest.approx(wanted)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_two_options_share_what_the_shorter_gets_alone(model, dtype, plain):
    rows = [{"question": "Q", "choices": ["7", other]} for other in ("70", "8")]
    together, apart = (
        line["logits"]
        for line in catto_jax.score(model(), rows, answer_by="text", dtype=dtype, plain=plain)
    )
    assert together[0] < apart[0]
    assert np.logaddexp(*together) == pytest.approx(apart[0], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [tiny.REAL_MODEL, tiny.REAL_MODEL.removesuffix("-Instruct")])
def test_a_real_model_counts_to_ten(smollm, name):
    prompts = {"5, 6, 7, 8, 9,": "10", "Count down: 5, 4, 3, 2,": "1"}
    rows = [{"prompt": prompt, "choices": ["1", "10"]} for prompt in prompts]
    lines = catto_jax.score(name, rows, answer_by="text", dtype="float32")
    assert [["1", "10"][np.argmax(line["logits"])] for line in lines] == [*prompts.values()]


def under_cape(options, **flags):
    source = InMemory("rows", [{"question": "Q", "choices": options}])
    settings = ScoreSettings(data=source, cape=True, question_template="{choices}", **flags)
    content = RowsToScore.read(settings)
    asked = content.askings()
    return content, asked, [[x[3:] for x in each.prompt.text.split("\n")] for each in asked]


@pytest.mark.parametrize(
    "pointer",
    [
        *("Both A and B", "A and C only", "neither a. nor b.", "(a) and (b)", "a, b and c"),
        *("Either 1 or 2", "B only", "Same as option B", "A & B", "The latter", "A but not B"),
    ],
)
def test_cape_moves_no_option_when_one_names_others(pointer):
    options = ["oak", "elm", "ash", pointer]
    assert under_cape(options)[2] == [options]


@pytest.mark.parametrize("text", ["Vitamin A", "only a few", "above zero", "a cat and a dog", "3"])
def test_cape_rotates_options_that_only_seem_to_point(text):
    assert len(under_cape(["oak", "elm", text])[2]) == 3


@pytest.mark.parametrize("answer_by", ["letter", "text"])
def test_cape_keeps_the_same_options_above_all_of_the_above(answer_by):
    chances = {"oak": 0.1, "elm": 0.2, "ash": 0.25, "All of the above": 0.4, "clay": 0.05}
    content, asked, orders = under_cape([*chances], answer_by=answer_by)
    assert [order[0] for order in orders] == ["oak", "elm", "ash"]
    assert all(order[3:] == ["All of the above", "clay"] for order in orders)
    if answer_by == "text":
        assert [list(each.replies) for each in asked] == orders
    (line,) = content.lines([Scored([math.log(chances[x]) for x in order]) for order in orders])
    assert np.exp(line["logits"]) == pytest.approx([*chances.values()])
