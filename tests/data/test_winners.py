"""Two responses and a label that says which won."""

import re

import pytest

import catto_jax
from catto_jax.data.examples import usable_pairs
from catto_jax.data.readers.sources import read_records
from catto_jax.data.readers.storage import InMemory
from catto_jax.data.settings import DataSettings
from catto_jax.data.streaming import StreamedExamples, StreamedRecords
from catto_jax.data.tokens import Encoder
from catto_jax.models.hub import load_tokenizer
from catto_jax.runtime.errors import UserError
from catto_jax.store import NO_STORE

FROM_1, FROM_0, LETTERED = ("response1", "response2"), ("response_0", "response_1"), ("x_a", "x_b")
FLAG = "responses=response1+response2,winner=winner"


def rows(names, labels, field="winner"):
    sides = dict(zip(names, ("first", "second"), strict=True))
    return [{"instruction": f"Q{i}", **sides, field: label} for i, label in enumerate(labels)]


def winners(given, columns):
    pairs = read_records(InMemory("rows", given), DataSettings(columns=columns))
    assert all(pair.tied or {*pair.responses} == {"first", "second"} for pair in pairs)
    return " ".join("tie" if pair.tied else pair.chosen for pair in pairs)


@pytest.mark.parametrize(
    "columns",
    [
        FLAG,
        "responses=response1+response2",
        "responses=response2+response1,label=winner",
        "winner=winner",
        "winner_from_1=winner",
        "response_a=response1,response_b=response2,winner=winner",
        "chosen=response1,rejected=response2,winner=winner",
        "prompt=instruction,chosen=response1,rejected=response2,label=winner",
    ],
)
def test_spellings_of_the_columns(columns):
    assert winners(rows(FROM_1, [2, 1, 0]), columns) == "second first tie"


@pytest.mark.parametrize(
    ("names", "labels", "wanted"),
    [
        (FROM_0, [1, 0], "second first"),
        (FROM_0, [1, 1], "second second"),
        (FROM_1, ["2.0", "Tie", "response1"], "second tie first"),
        (LETTERED, ["model_b", "model_a", "tie (bothbad)"], "second first tie"),
        (LETTERED, ["B", "a"], "second first"),
        (LETTERED, [2, 1], "second first"),
        (LETTERED, [[3, 7.5], [1, 0], [0, 0]], "second first tie"),
    ],
)
def test_labels_that_can_be_read_in_one_way(names, labels, wanted):
    assert winners(rows(names, labels), f"responses={'+'.join(names)}") == wanted


@pytest.mark.parametrize(
    ("names", "labels", "from_1", "from_0"),
    [
        (FROM_1, [1, 0], "first tie", "second first"),
        (FROM_0, [1, 2], "first second", "second tie"),
        (LETTERED, [1, 0], "first tie", "second first"),
        (LETTERED, [0, 1, 2], "tie first second", "first second tie"),
    ],
)
def test_numbers_that_may_count_either_way_are_refused(names, labels, from_1, from_0):
    given, responses = rows(names, labels, "vote"), f"responses={'+'.join(names)}"
    with pytest.raises(UserError, match="'winner_from_1=vote' if.*'winner_from_0=vote' if"):
        winners(given, f"{responses},winner=vote")
    assert winners(given, f"{responses},winner_from_1=vote") == from_1
    assert winners(given, f"{responses},winner_from_0=vote") == from_0


@pytest.mark.parametrize("label", [7, True, "best", None, -1])
def test_a_label_that_names_neither_is_refused(label):
    with pytest.raises(UserError, match="row 2: the winner"):
        winners(rows(FROM_1, [2, label]), "winner_from_1=winner")


@pytest.mark.parametrize(
    ("given", "columns"),
    [
        (rows(FROM_1, [2, 1]), ""),
        (rows(FROM_1, [2, 1]), "chosen=response1,rejected=response2"),
        (rows(FROM_0, [1, 0], "better_response_id"), ""),
        (rows(("output_a", "output_b"), "BA", "vote"), "label=vote"),
    ],
)
def test_without_the_flag_the_refusal_gives_it(given, columns):
    with pytest.raises(UserError) as refusal:
        winners(given, columns)
    (flag,) = re.findall("`columns='(.*?)'`", str(refusal.value))
    assert winners(given, flag) == "second first"


def test_whole_conversations_as_an_arena_has_them():
    ask = {"role": "user", "content": "Q"}
    a, b = ({"role": "assistant", "content": text} for text in "ab")
    row = {"conversation_a": [ask, a], "conversation_b": [ask, b], "winner": "model_b"}
    (pair,) = read_records(InMemory("rows", [row]), DataSettings(columns="winner=winner"))
    assert (pair.prompt, pair.chosen, pair.rejected) == ([ask], [b], [a])


def test_training_leaves_ties_out_and_counts_them_held_or_streamed(file, model):
    path, options = str(file(rows(FROM_1, [0, 1, 2]))), DataSettings(columns=FLAG)
    encoder = Encoder(load_tokenizer(str(model())))
    held, tally = usable_pairs(path, read_records(path, options), encoder, 99, NO_STORE, seed=0)
    streamed = StreamedExamples(StreamedRecords.of(path, options, 1), encoder, 99, lambda _: None)
    for pairs, counted in ((held, tally), ([*streamed][1:], streamed.tally)):
        chosen = [encoder.tokenizer.decode(pair.responses[0]) for pair in pairs]
        assert chosen == ["first</s>\n", "second</s>\n"]
        assert "2 of 3 rows used; 1 left out, a tie (line 1)" in str(counted)


def test_score_leaves_ties_out_and_counts_them(catto, model, file, tmp_path):
    given = rows(FROM_1, [2, 0, 1])
    lines = catto_jax.score(model(), given, columns=FLAG, keep="winner", dtype="float32")
    assert [(line["id"], line["winner"]) for line in lines] == [(0, 2), (2, 1)]
    flags = {"model": model(), "columns": FLAG, "dtype": "float32", "output": tmp_path / "out"}
    assert catto("score", data=file(given), **flags)["ties"] == 1


@pytest.mark.parametrize("label", ["NaN", "n/a"])
def test_a_bad_cell_among_numbers_is_named(label):
    with pytest.raises(UserError, match=f"row 3: the winner '{label}'"):
        winners(rows(FROM_1, [0, 1, label]), FLAG)


@pytest.mark.parametrize(
    ("labels", "wanted"),
    [("AB", "first second"), ([1, 2], "first second"), (["chosen", "rejected"], "first second")],
)
def test_a_winner_that_may_contradict_chosen_is_refused(labels, wanted):
    given = rows(("chosen", "rejected"), labels)
    with pytest.raises(UserError, match="row 2: 'winner' is") as refusal:
        winners(given, "")
    follow, ignore = re.findall("`columns='(.*?)'`", str(refusal.value))
    assert winners(given, follow) == wanted
    assert winners(given, ignore) == "first first"


@pytest.mark.parametrize(
    "fields",
    [
        {"winner": "A"},
        {"winner": 1},
        {"winner": "mill-7b"},
        {"winner": "model_b", "model_a": "x", "model_b": "y"},
        {"winner": "B", "response_a": "second", "response_b": "first"},
    ],
)
def test_a_winner_that_tells_where_chosen_came_from_passes(fields):
    assert (
        winners([{"prompt": "Q", "chosen": "first", "rejected": "second"} | fields], "") == "first"
    )
