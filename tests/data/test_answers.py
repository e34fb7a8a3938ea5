import pytest

from catto_jax.data.readers.open_questions import read_open_questions
from catto_jax.data.readers.sources import read_records
from catto_jax.data.readers.storage import InMemory
from catto_jax.data.settings import DataSettings, QuestionSettings
from catto_jax.runtime.errors import UserError

import tiny

BLOOD, DIGITS, WORDS = ["O", "A", "B", "AB"], ["1", "2", "3", "4"], ["w", "x", "y", "z"]


def rows(options, *answers):
    return [{"question": "Q", "choices": options, "answer": answer} for answer in answers]


def as_scored(rows, columns=""):
    return [q.answer for q in read_records(InMemory("rows", rows), DataSettings(columns=columns))]


def as_generated(rows, columns=""):
    questions = read_open_questions(InMemory("rows", rows), QuestionSettings(columns=columns))
    return ["ABCD".index(question.answers[0]) for question in questions]


def as_judged(rows, columns=""):
    options = DataSettings(columns=columns, answer_by="yes_no", question_template="{answer}")
    questions = zip(rows, read_records(InMemory("rows", rows), options), strict=True)
    return [[*map(str, row["choices"])].index(q.prompt.text) for row, q in questions]


@pytest.fixture(params=[as_scored, as_generated, as_judged])
def read(request):
    return request.param


@pytest.mark.parametrize(
    ("given", "wanted", "said"),
    [
        (rows(BLOOD, "A", "O", "B"), [1, 0, 2], ""),
        (rows(BLOOD, "A", "D", "B"), [0, 3, 1], ""),
        (rows(BLOOD, "A") + rows(WORDS, "B"), [0, 1], ""),
        (rows(BLOOD, "A") + rows(WORDS, "y"), [1, 2], ""),
        (rows(DIGITS, "2", "4"), [1, 3], ""),
        (rows(DIGITS, "2", "0"), [2, 0], ""),
        (rows(DIGITS, "2") + rows(["7", "42"], "42"), [1, 1], ""),
        (rows(DIGITS, 2), [2], "also an option's text"),
        (tiny.questions(3), [0, 1, 2], ""),
        (tiny.questions(3)[1:], [1, 2], ""),
        (rows(WORDS, 1, 4, 2), [0, 3, 1], "counting from 1,"),
        (rows(WORDS, "1", "3") + rows(["p", "q"], "2.0"), [0, 2, 1], "counting from 1,"),
        (rows(WORDS, 1, 3), [1, 3], "no answer is 0"),
        (rows(WORDS, 0, "B", "y"), [0, 1, 2], ""),
        (rows(["Co", "CO"], "CO", "Co"), [1, 0], ""),
    ],
)
def test_the_whole_file_decides_how_answers_are_read(read, caplog, given, wanted, said):
    assert read(given) == wanted
    assert said in caplog.text and bool(said) == bool(caplog.text)


@pytest.mark.parametrize(
    ("given", "settled"),
    [
        (rows(BLOOD, "A", "B"), {"answer_text": [1, 2], "answer_letter": [0, 1]}),
        (rows(DIGITS, "2"), {"answer_text": [1], "answer_from_0": [2]}),
        (rows([1, 2, 3, 4], 2), {"answer_text": [1], "answer_from_0": [2]}),
        (rows(DIGITS[::-1], "1", "4"), {"answer_text": [3, 0], "answer_from_1": [0, 3]}),
        (rows(BLOOD, "A", "O", "D"), {}),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_flags_that_settle_it(read, given, settled):
    with pytest.raises(UserError, match="row 1: .* is ambiguous") as refusal:
        read(given)
    for field, wanted in settled.items():
        assert f"`columns='{field}=answer'`" in str(refusal.value)
        assert read(given, f"{field}=answer") == wanted


@pytest.mark.parametrize(
    ("options", "other", "wanted"),
    [(WORDS, "answer_from_1", [0, 1, 2]), (DIGITS[::-1], "answer_text", [3, 2, 1])],
)
def test_many_numbers_that_may_not_count_from_0_are_refused(read, options, other, wanted):
    given = rows(options, 1, 2, 3) * 3
    with pytest.raises(UserError, match=f"'{other}=answer'.*'answer_from_0=answer'"):
        read(given)
    assert read(given, f"{other}=answer") == wanted * 3
    assert read(given, "answer_from_0=answer") == [1, 2, 3] * 3


@pytest.mark.parametrize("given", [rows(WORDS, 0, 4), rows(WORDS, 4, 5), rows(DIGITS, "0", "4")])
def test_numbers_that_count_in_no_one_way_are_refused(given):
    with pytest.raises(UserError, match="row 2: .* names none of the 4"):
        as_scored(given)


AI2 = {
    "question": {"stem": "Q", "choices": [{"text": t, "label": n} for t, n in ("x1", "y2")]},
    "answerKey": "2",
}


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (AI2, ""),
        ({f"question.{k}": v for k, v in AI2["question"].items()} | {"answerKey": "2"}, ""),
        ({"it": AI2}, "question=it.question.stem,choices=it.question.choices,answer=it.answerKey"),
        (
            {"a.b": {"Q": ["Q"], "o": [{"t": "x"}, {"t": "y"}], "gold": [1]}},
            "question=a.b.q.0,choices=a.b.o.t,answer=a.b.gold.0",
        ),
    ],
)
def test_nested_fields(row, columns):
    source, prompt = InMemory("rows", [row]), "Q\nA. x\nB. y\nAnswer with one letter."
    (closed,) = read_records(source, DataSettings(columns=columns))
    (opened,) = read_open_questions(source, QuestionSettings(columns=columns))
    assert (closed.prompt.text, closed.answer) == (prompt, 1)
    assert (opened.prompt.text, opened.answers) == (prompt, ("B",))


def test_a_nested_field_that_is_absent_is_named():
    with pytest.raises(UserError, match="no 'question.text' field"):
        as_scored([AI2], "context=question.text")


def test_a_right_option_that_is_empty_cannot_be_scored_by_its_text():
    with pytest.raises(UserError, match="right option is empty"):
        read_records(InMemory("rows", rows(["", "x"], 0)), DataSettings(answer_by="text"))


def test_lettered_options_that_are_0_and_1_are_no_marks():
    assert as_scored(rows({"A": 0, "B": 1}, "A", "B")) == [0, 1]


def test_a_text_that_two_options_have_names_the_first():
    assert as_scored(rows(["B", "C", "B"], "B") + rows(BLOOD, "O")) == [0, 0]


def test_a_template_with_no_field_is_refused():
    with pytest.raises(UserError, match="would ask every row the same"):
        read_records(InMemory("rows", rows(WORDS, 0)), DataSettings(question_template="Exercise"))
