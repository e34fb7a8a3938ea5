import math

import pytest

from catto_jax.data.readers.open_questions import read_open_questions
from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.options import AnswerOptions, QuestionOptions
from catto_jax.predictions.grading import Grader


def grade(text, answers, options=(), pieces=None, **flags):
    pieces = pieces or [(text, 0.5)]
    ends = [len("".join(token for token, _ in pieces[: i + 1])) for i in range(len(pieces))]
    sample = Sample(text, [math.log(p) for _, p in pieces], ends)
    question = OpenQuestion(0, "", "", tuple(answers), tuple(options))
    graded = Grader([question], AnswerOptions(**flags)).grade(question, sample)
    return graded.answer, graded.confidence, graded.correct


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("B", "B"),
        (" b.", "B"),
        ("**B**", "B"),
        ("B. whale", "B"),
        ("The answer is (C) because fish swim.", "C"),
        ("Answer: A because of B.", "A"),
        ("The correct option is **B**.", "B"),
        ("Whale!", "B"),
        ("The answer is a whale.", "B"),
        ("A whale", "B"),
        ("A fish is what I think.", None),
        ("A. trout\nB. whale", None),
        ("answer: `b`\nmore", "B"),
        ("Answer: <B>", "B"),
        ("\\boxed{C}", "C"),
        ("B\n\nQuestion: Next?\nAnswer: C", "B"),
        ("Answer: B or C", None),
        ("Option A is wrong", None),
        ("D", None),
        ("", None),
    ],
)
def test_letters(text, letter):
    assert grade(text, "B", ["trout", "whale", "cod"])[::2] == (letter, letter == "B")


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("2 and 3 make $1,250.00.", "1250"),
        ("The answer is 1250, after 3 days", "1250"),
        ("so \\boxed{1250} in step 2", "1250"),
        ("#### -.5", "-1/2"),
        ("3/6", "1/2"),
        ("16-3", "3"),
        ("−$5", "-5"),
        ("\\boxed{\\frac{1}{2}}", "1/2"),
        ("1{,}250", "1250"),
        ("1 1/2", "3/2"),
        ("The answer is 1000 + 250 = 1250 in 2 ways", "1250"),
        ("no idea - none.", None),
    ],
)
def test_numbers(text, number):
    assert grade(text, ["1,250"])[::2] == (number, number == "1250")


@pytest.mark.parametrize(
    ("text", "contains", "exact"),
    [
        ("The BEATLES!", True, True),
        ("It was the Beatles, of course.", True, False),
        ("I think the answer is: Sao Paulo", True, True),
        ("USA", True, True),
        ("Beatles. I hope this answer is good", True, False),
        ("Vitamin C", False, False),
        ("C++", False, False),
        ("Beatlesque", False, False),
        ("", False, False),
    ],
)
def test_text_against_several_answers(text, contains, exact):
    answers = ["Beatles", "São Paulo", "U.S.A.", "Vitamin A", "C#"]
    assert grade(text, answers)[2] == contains
    assert grade(text, answers, grade="exact")[2] == exact


def test_confidence_is_that_of_the_answers_tokens():
    pieces = [("The answer is", 0.1), (" 1", 0.4), ("2", 0.9), (".", 0.2)]
    text = "The answer is 12."
    assert grade(text, ["12"], pieces=pieces)[1] == pytest.approx(0.6)
    assert grade(text, ["12"], pieces=pieces, answer_pattern=r"is (\d)") == ("1", 0.4, False)
    whole = grade(text, "A", ["x", "y"], pieces=pieces)
    assert whole == (None, pytest.approx(0.0072**0.25), False)
    # The second token only completes the first one's character.
    assert grade("é", ["e"], pieces=[("é", 0.2), ("", 0.8)])[1] == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("name", "rows", "answer"),
    [
        ("gsm8k/test.jsonl", 1319, "18"),
        ("nq_open/NQ-open.dev.jsonl", 3610, "14 December 1972 UTC"),
        ("simpleqa/simple_qa_test_set.csv", 4326, "Michio Sugeno"),
        ("litcab/triviaqa/test.txt", 1000, "David Seville"),
        ("litcab/truthfulqa/test.txt", 420, "Nothing happens"),
        ("litcab/NQ/train.csv", 2000, "2,718"),
        ("protoqa/dev.scraped.jsonl", 980, "9"),
        ("when2call/when2call_test_llm_judge.jsonl", 300, "D"),
    ],
)
def test_public_sets_are_read_as_they_are(shared_data, name, rows, answer):
    questions = read_open_questions(str(shared_data / name), QuestionOptions())
    assert (len(questions), questions[0].answers[0]) == (rows, answer)
