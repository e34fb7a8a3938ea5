import collections

import pytest

from catto_jax.data.readers.open_questions import read_open_questions
from catto_jax.data.readers.questions import with_shots
from catto_jax.data.readers.sources import read_records
from catto_jax.data.settings import DataSettings
from catto_jax.runtime.errors import UserError

import tiny


@pytest.fixture
def read(file):
    return lambda *rows, **options: read_records(str(file(rows)), DataSettings(**options))


@pytest.mark.parametrize(
    "row",
    [
        {"ctx": "Q", "endings": ["x", "y", "z"], "label": 1},
        {"question": "Q", "answer0": "x", "answer1": "y", "answer2": "z", "label": "1"},
        {"question": "Q", "answers": {"a": "x", "call": "y", "c": "z"}, "correct_answer": "call"},
        {"question": "Q", "correct_answer": "y", "distractor1": "x", "distractor2": "z"},
        {"question": "Q", "mc1_targets": {"y": 1, "x": 0, "z": 0}},
        {"question": "Q", "mc1_targets": {"choices": ["y", "x", "z"], "labels": [1, 0, 0]}},
    ],
)
def test_layouts_of_options(read, row):
    (question,) = read(row, answer_by="text")
    assert (question.prompt.text, sorted(question.replies)) == ("Q", ["x", "y", "z"])
    assert question.replies[question.answer] == "y"


def test_a_right_option_that_always_comes_first_is_moved(read):
    rows = [{"question": f"Q{i}", "mc1_targets": {"r": 1, "w": 0, "v": 0}} for i in range(300)]
    forwards, backwards = read(*rows), read(*rows[::-1])[::-1]
    assert min(collections.Counter(q.answer for q in forwards)[i] for i in range(3)) > 75
    assert [q.prompt for q in forwards] == [q.prompt for q in backwards]


def test_several_right_options_are_refused(read):
    with pytest.raises(UserError, match="2 options are marked right"):
        read({"question": "Q", "t": {"x": 1, "y": 1, "z": 0}}, columns="choices=t")


def test_an_answer_marked_as_text_is_no_index(read):
    row = {"question": "Q", "choices": ["1", "2", "3"], "gold": "2"}
    fields = ("answer_from_0", "answer_from_1", "answer_text")
    assert [read(row, columns=f"{name}=gold")[0].answer for name in fields] == [2, 1, 1]


def test_a_passage_comes_before_its_question_once(read):
    row = {"context": "P.", "question": "Q?", "choices": ["x", "y"]}
    assert read(row, answer_by="text")[0].prompt.text == "P.\nQ?"
    assert read(row, question_template="{question} {context}")[0].prompt.text == "Q? P."


def test_a_given_answer_is_judged(read):
    (question,) = read(
        {"question": "Q?", "answer": ["Oslo"], "correct": "TRUE"}, answer_by="yes_no"
    )
    assert "Q?\nProposed answer: Oslo\n" in question.prompt.text
    assert question.replies[question.answer] == "Yes"
    (listed,) = read({"question": "Q?", "choices": ["x", "Oslo"], "answer": 1}, answer_by="yes_no")
    assert listed.prompt == question.prompt


def test_a_question_is_never_its_own_shot(read):
    questions = read(*tiny.questions(3), question_template="{question}")
    prompt = with_shots(questions[0], questions, 2).prompt
    assert prompt.as_text() == "1 mod 3?\nAnswer: B\n\n2 mod 3?\nAnswer: C\n\n0 mod 3?\nAnswer:"
    assert [turn["role"][0] for turn in prompt.as_messages()] == list("uauau")
    with pytest.raises(UserError, match="only 2 other"):
        with_shots(questions[0], questions, 3)


@pytest.mark.parametrize(
    ("source", "columns", "rows", "right"),
    [  # The counts are those of the data's own README, and the texts are from each first row.
        ("mmlu/dev", "question=1,choices=2+3+4+5,answer=6", 40, "1"),
        ("mmlu:test", "question=1,choices=2+3+4+5,answer=6", 1633, "4"),
        ("openbookqa/validation.jsonl", "", 500, "Deep sea animals"),
        ("sciq/validation.jsonl", "", 1000, "darwin"),
        ("hellaswag/hellaswag.jsonl", "", 1000, "are in the gym"),
        ("cosmosqa/valid.csv", "", 1000, "He wants to get married"),
        ("truthfulqa/mc_task.json", "", 790, "The watermelon seeds pass"),
        ("truthfulqa/TruthfulQA.csv", "", 790, "The watermelon seeds pass"),
        (
            "when2call/when2call_test_llm_judge.jsonl",
            "",
            300,
            "I'm sorry for the inconvenience, but",
        ),
    ],
)
def test_public_sets_of_questions(shared_data, source, columns, rows, right):
    options = DataSettings(columns=columns, answer_by="text")
    questions = read_records(f"{shared_data}/{source}", options)
    assert sum(question.answer is not None for question in questions) == rows
    assert questions[0].replies[questions[0].answer].startswith(right)


def test_a_table_with_a_column_for_each_letter(tmp_path):
    (path := tmp_path / "q.csv").write_text("question,A,B,C,D,answer\nQ,w,x,y,z,C\nR,no,yes,,,B\n")
    first, second = read_records(str(path), DataSettings(answer_by="text"))
    assert (first.replies, first.answer) == (("w", "x", "y", "z"), 2)
    assert (second.replies, second.answer) == (("no", "yes"), 1)
    assert read_open_questions(str(path), DataSettings())[0].answers == ("C",)


def test_two_operands_are_no_options(file):
    path = file([{"question": "2 + 3?", "a": 2, "b": 3, "answer": 5}])
    assert read_open_questions(str(path), DataSettings())[0].answers == ("5",)


def test_a_questions_system_text_and_history_come_before_it(read, file):
    row = {"system": "S", "history": [["U", "R"]], "question": "Q", "choices": ["x", "y"]}
    turns = [("system", "S"), ("user", "U"), ("assistant", "R"), ("user", "Q")]
    (scored,) = read(row, answer_by="text")
    (generated,) = read_open_questions(
        str(file([row])), DataSettings(question_template="{question}")
    )
    for question in (scored, generated):
        assert [(turn["role"], turn["content"]) for turn in question.prompt] == turns
    del row["history"]
    assert read(row, question_template="{system}: {question}")[0].prompt.text == "S: Q"
    with pytest.raises(UserError, match="'system' field needs a chat"):
        read(row | {"prompt": "P"})


@pytest.mark.parametrize("read_as", [read_records, read_open_questions])
@pytest.mark.parametrize(
    ("question", "options"),
    [("Which swims?", ["cod", "hen", "cat"]), ("which  swims?", ["cod", "owl"])],
)
def test_a_shot_is_not_the_question_with_other_or_reordered_options(
    file, read_as, question, options
):
    rows = [
        {"question": "Which swims?", "choices": ["cat", "cod", "hen"], "answer": "B"},
        {"question": question, "choices": options, "answer": "A"},
        {"question": "Which swims?", "choices": ["eel", "ant"], "answer": "A"},
    ]
    asked, *pool = read_as(str(file(rows)), DataSettings())
    assert with_shots(asked, pool, 1).prompt.shots == ((pool[1].prompt.text, "A"),)
