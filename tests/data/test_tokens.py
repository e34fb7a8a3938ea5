from pathlib import Path

import pytest

from catto_jax.data.examples import as_pairs, option_examples
from catto_jax.data.records import Question, Request
from catto_jax.data.tokens import MAX_TEXT_CHARACTERS, Encoder, Exchange
from catto_jax.models.hub import load_tokenizer
from catto_jax.runtime.errors import UserError

import tiny

USER = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def encoder(tmp_path):
    def with_template(template=tiny.TEMPLATE):
        tiny.write_tokenizer(Path(tmp_path), template)
        return Encoder(load_tokenizer(str(tmp_path)))

    return with_template


def spell(encoder, example):
    return [encoder.tokenizer.decode(part) for part in (example.prompt, *example.responses)]


def split(encoder, prompt, *responses):
    return spell(encoder, encoder.encode([Exchange(prompt, responses, {}, "row 1")])[0])


def test_plain_text_gets_one_bos_and_one_eos(encoder):
    wanted = ["<s>ab", "c</s>", "d</s>"]
    assert split(encoder(), "ab", "c", "d") == split(encoder(), "<s>ab", "c</s>", "d") == wanted


def test_a_chat_gets_only_what_its_template_writes(encoder):
    wanted = ["<s><turn>u\nHi</s>\n<turn>a\n", "x</s>\n", "y</s>\n"]
    assert split(encoder(), USER, "x", "y") == wanted


def test_a_token_across_the_join_goes_to_both_responses(encoder):
    # "in" is one token, so the first response takes the prompt's "i", and the second must too.
    assert split(encoder(), "p i", "n", "ll") == ["<s>p ", "in</s>", "ill</s>"]


def test_a_template_without_a_system_role_gets_it_in_the_first_turn(encoder):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    turns = [{"role": "system", "content": "Be kind."}, *USER]
    prompt, *_ = split(encoder(refusal + tiny.TEMPLATE), turns, "x", "y")
    assert prompt == "<s><turn>u\nBe kind.\n\nHi</s>\n<turn>a\n"


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        (tiny.TEMPLATE, ["<s><turn>u\nQ</s>\n<turn>a\n", "A", "B", "C"]),
        (None, ["<s>Q\nAnswer:", " A", " B", " C"]),
    ],
)
def test_options_are_the_letters_as_the_model_would_write_them(encoder, template, wanted):
    (example,) = option_examples(
        [Question(0, "", Request("Q"), tuple("ABC"), 0)], encoder(template)
    )
    assert spell(encoder(template), example) == wanted
    assert [len(response) for response in example.responses] == [1, 1, 1]


def test_a_question_rejects_any_wrong_option_and_never_the_right_one():
    pairs = as_pairs([Question(0, "", Request("Q"), tuple("ABCD"), 2)] * 60, seed=0)
    assert {pair.responses for pair in pairs} == {("C", "A"), ("C", "B"), ("C", "D")}


@pytest.mark.parametrize(
    ("prompt", "named"),
    [(USER, "no chat template"), ("\ud83d", "surrogate"), ("x" * MAX_TEXT_CHARACTERS, "the limit")],
    ids=["messages", "surrogate", "huge"],
)
def test_text_that_cannot_be_tokenised_is_refused_with_its_row(encoder, prompt, named):
    with pytest.raises(UserError, match=f"row 1.*{named}"):
        split(encoder(None), prompt, "a", "b")
