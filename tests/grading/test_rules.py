import math
import random
from pathlib import Path

import pytest

from catto_jax.data.readers.open_questions import read_open_questions
from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.data.settings import QuestionSettings
from catto_jax.grading.grader import Grader
from catto_jax.grading.settings import AnswerSettings

import tiny


def grade(text, answers, options=(), pieces=None, **flags):
    pieces = pieces or [(text, 0.5)]
    ends = [len("".join(token for token, _ in pieces[: i + 1])) for i in range(len(pieces))]
    sample = Sample(text, [math.log(p) for _, p in pieces], ends)
    question = OpenQuestion(0, "", "", tuple(answers), tuple(options))
    graded = Grader([question], AnswerSettings(**flags)).grade(question, sample)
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
        ("16-3=13", "13"),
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
    questions = read_open_questions(str(shared_data / name), QuestionSettings())
    assert (len(questions), questions[0].answers[0]) == (rows, answer)


@pytest.mark.parametrize(
    "row", tiny.read_jsonl(Path(__file__).with_name("replies.jsonl")), ids=lambda row: row["reply"]
)
def test_replies_of_chat_models(row):
    choices = row.get("choices", ())
    gold = "ABCD"[row["answer"]] if choices else row["answer"]
    assert grade(row["reply"], [gold], choices)[2] == row["right"]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        # LaTeX.
        (r"\boxed{\dfrac{3}{4}} of 8", "3/4"),
        (r"\boxed{\tfrac12}", "1/2"),
        (r"\boxed{2\frac{1}{2}}", "5/2"),
        (r"\boxed{-2\frac{1}{2}}", "-5/2"),
        (r"\boxed{\frac{1}{-2}}", "-1/2"),
        (r"\boxed{\frac{1{,}000}{8}}", "125"),
        (r"\boxed{2^{10}}", "1024"),
        (r"\boxed{\sqrt{16}}", "4"),
        (r"\boxed{1.5 \times 10^{-3}}", "3/2000"),
        (r"\boxed{x = 3 \cdot 6 = 18}", "18"),
        (r"\boxed{3 + 4}", "7"),
        (r"\boxed{18 \text{ cm}^2}", "18"),
        (r"\boxed{18\,\mathrm{km/h}}", "18"),
        (r"\boxed{90^\circ}", "90"),
        (r"\boxed{90^{\circ}}", "90"),
        (r"\boxed{\textbf{\$1,250.50}} for 2", "2501/2"),
        (r"\boxed{\text{She pays 18 dollars}} for 2", "18"),
        (r"\boxed{25\%}", "25"),
        (r"\boxed{- 5}", "-5"),
        (r"\boxed{18}. Put the answer in \boxed{}", "18"),
        (r"The answer is $\mathbf{18}$ for 9", "18"),
        (r"It is \(\frac{3}{4}\).", "3/4"),
        (r"The area is 18 m^2", "18"),
        (r"The area is $18\text{ m}^{2}$", "18"),
        (r"\boxed{2\pi}", "2*pi"),
        (r"\boxed{2x}", "2*x"),
        (r"\boxed{x+2}", "x + 2"),
        (r"\boxed{5!}", "120"),
        (r"\boxed{\frac{\sqrt{3}}{2}}", "sqrt(3)/2"),
        (r"The answer is $2\sqrt{3}$", "2*sqrt(3)"),
        ("It is 2√3", "2*sqrt(3)"),
        # Currencies, signs and separators.
        ("The answer is £18 for 9", "18"),
        ("The answer is ₹1,25,000 for 9", "125000"),
        ("The answer is US$18 for 9", "18"),
        ("The answer is Rs. 18 for 9", "18"),
        ("The answer is -€18 for 9", "-18"),
        ("The answer is $-18 for 9", "-18"),
        ("The answer is 1.250,50 € for 9", "2501/2"),
        ("It is 3,5", "7/2"),
        ("They are 1,2,3", "3"),
        ("It is 1\u202f000\u202f000", "1000000"),
        ("It is 1'000", "1000"),
        (r"It is 1\,000", "1000"),
        ("It is ‑5", "-5"),
        ("It is negative 5", "-5"),
        ("pages 10–15", None),
        ("The total—18", "18"),
        ("It is 2.5E-2", "1/40"),
        ("It is 3 × 10⁴", "30000"),
        ("It is $1.5 million.", "1500000"),
        ("It is 2½", "5/2"),
        ("答案是１８。", "18"),
        ("The answer is twelve. I took 2 steps.", "12"),
        ("No one knows.", None),
        # Markdown.
        ("### Final Answer\n\n**18** eggs in 2 days", "18"),
        ("**Final Answer:** She pays $18.\n\nThat took 3 steps.", "18"),
        ("Answer:\n- 18 eggs in 2 days", "18"),
        ("Answer:\n18. That took 3 steps.", "18"),
        ("Answer: 1. That took 3 steps.", "1"),
        ("Answer: 1. Each costs 6.\n2. Three cost 18.", "18"),
        ("1) Each costs 6.\n2) Three cost 18.\n3) Done.", "18"),
        ("#### 2 Conclude\nShe pays 18.\n### Step 3: done", "18"),
        ("#### **1. Cost**\nShe pays 18.", "18"),
        ("#### 18 dollars\nChecked 2 times.", "18"),
        ("So she pays **$18** for 9 eggs.", "18"),
        ("#### Answer\n£18 over 2 days", "18"),
        ("She pays 18.\n\nI hope these 3 steps help!", "18"),
        ("**Day 2:** she pays 18", "18"),
        ("She pays $18 (for 9 eggs).", "18"),
        ("She pays 18.\nConfidence: 90%", "18"),
        ('{"answer": "18", "steps": 3}', "18"),
        ("<answer>18</answer> in 3 steps", "18"),
        ("The answer is 18 = 3 × 6", "18"),
        ("The answer is x = 18 for 9", "18"),
    ],
)
def test_ways_to_write_a_number(text, number):
    assert grade(text, ["7"])[0] == number


@pytest.mark.parametrize(
    ("text", "gold", "right"),
    [
        ("It is 50%", "0.5", True),
        ("It is 50%", "50", True),
        ("It is 0.5%", "50%", False),
        ("It is 18.00 for sure", "$18", True),
        ("It is 0.5", r"\frac{1}{2}", True),
        (r"\boxed{2 \sqrt 3}", r"2\sqrt{3}", True),
        (r"\boxed{2\sqrt{3}}", r"\sqrt{3}", False),
        (r"Not Oslo: \boxed{\text{Bergen}}", "Oslo", False),
        ("Oslo is east.\n## Answer\nBergen", "Oslo", False),
        ("It is −5 degrees", "5 degrees", False),
    ],
)
def test_ways_to_write_a_right_answer(text, gold, right):
    assert grade(text, [gold])[2] == right


@pytest.mark.parametrize(
    "text",
    [r"\boxed{\text{B}}", r"\boxed{ \textbf{(B) } whale}", r"The answer is \(B\)", "Answer: $B$"],
)
def test_letters_in_latex(text):
    assert grade(text, "B", ["trout", "whale", "cod"])[0] == "B"


def test_a_row_is_graded_alike_whatever_the_other_rows_are():
    number, word = OpenQuestion(0, "", "", ("18",)), OpenQuestion(1, "", "", ("none",))
    year = OpenQuestion(2, "", "When did they land?", ("1969",))
    grader = Grader([number, word, year], AnswerSettings())
    replies = [(number, "18 less 3 is 15"), (number, "$18.00"), (year, "In 1969, on Apollo 11")]
    found = [grader.grade(asked, Sample(text, [-1], [len(text)])) for asked, text in replies]
    assert [each.correct for each in found] == [False, True, True]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("The answer is 12.</think>15", "15"),
        ("<think>12</think>15<think>The answer is 12", "15"),
        ("<think>1</think>The answer is 15.<think>Answer: 12</think>", "15"),
        ("<thinking>Answer: 12\nQuestion: is it?</thinking>15", "15"),
        ("[THINK]Answer: 12[/THINK]15", "15"),
        ("<think>The answer is 15", None),
        ("The answer is 15</think>", None),
    ],
)
def test_thoughts_are_not_read(text, answer):
    assert grade(text, ["15"])[0] == answer


def test_a_thought_that_the_prompt_opened_and_the_limit_cut_is_no_answer():
    question = OpenQuestion(0, "", "How many?\n<think>\n", ("15",))
    sample = Sample("Maybe 15", [-1], [8], cut=True)
    assert Grader([question], AnswerSettings()).grade(question, sample).answer is None


def test_a_thought_has_no_part_in_the_confidence():
    pieces = [("<think>Oslo", 0.1), ("</think>", 0.2), ("\n\n", 0.3), ("Oslo", 0.8)]
    text = "".join(token for token, _ in pieces)
    assert grade(text, ["Oslo"], pieces=pieces) == ("oslo", pytest.approx(0.8), True)


def test_any_text_can_be_graded():
    rng = random.Random(0)
    parts = [
        *"0129.,/^{}()$-−e½²√ \n%=*",
        r"\frac",
        r"\boxed{",
        r"\sqrt",
        "Answer:",
        "#### ",
        "1. ",
    ]
    parts += ["final answer is", "</think>", "<think>", r"\text{", " million", "000"]
    for _ in range(2000):
        text = "".join(rng.choices(parts, k=rng.randint(1, 14)))
        assert grade(text, ["12"])[2] in (True, False)


@pytest.mark.parametrize(
    "text",
    [
        "**Answer:** She has 18 left after 4 days",
        "**Final Answer:** She makes $18 from 9 eggs in 2 days.",
        "She works 3 days for $18.",
        "The first option is 12 dollars and the second 30, so she saves 18.",
        "His guess is 12. The total is 18.",
        "Guess: 18\nProbability: 0.9",
        "Answer: 3 eggs × $6 = $18",
        "Answer: 9 eggs * $2/egg = $18.",
        "Answer: 20% of 90 = 18",
        "Answer: 18 (3 × 3 = 9 eggs at $2)",
        "The answer is 18. 20 - 18 = 2 are left.",
        "The answer is 36 / 2",
        "**18**\n\nShe sells 9 eggs at $2 each.",
        "1.\nShe sells 9 eggs, which makes 18.",
        "She has 18 eggs.\n\nCheck: 18 - 9 = 9",
        "Note: she has 18.",
        "She pays 18. Confidence: 90%",
        "She pays 18.\n\nWould you like 2 more examples?",
        "### ✅ Final Answer\n18 eggs, 2 days",
        "Ans: 18 eggs, 2 days",
        r"\textbf{Answer:} 18 eggs, 2 days",
        r"\boxed{\color{red}{18}}",
        "<|begin_of_thought|>The answer is 12<|end_of_thought|> 18",
    ],
)
def test_the_answer_among_other_numbers(text):
    assert grade(text, ["18"])[0] == "18"


@pytest.mark.parametrize(
    ("asked", "number"),
    [
        ("She has 12 books. When is she done?", "4"),
        ("She has 3 shelves. How many days does she need?", "4"),
        ("How many books does she read in 4 days?", "12"),
    ],
)
def test_the_question_shows_which_number_of_a_sentence_is_the_answer(asked, number):
    question, text = OpenQuestion(0, "", asked, ("4",)), "She reads 12 books in 4 days."
    sample = Sample(text, [-1], [len(text)])
    assert Grader([question], AnswerSettings()).grade(question, sample).answer == number


@pytest.mark.parametrize(
    ("text", "gold", "right"),
    [
        (r"\boxed{x-2}", "x+2", False),
        (r"\boxed{y = x + 2}", "x+2", True),
        (r"\boxed{2x+5}", "2x", False),
        (r"\boxed{[2,3)}", "(2, 3)", False),
        (r"\boxed{\left(2,3\right)}", "(2, 3)", True),
        (r"\boxed{45^{\circ}}", r"45^\circ", True),
        ("The answer is $x^2-1$", "x^2+1", False),
        ("The answer is $x^2 + 1$.", "x^2+1", True),
        (r"\boxed{\text{the 1990s}}", "1990s", True),
        ("The answer is minus 5", "5", False),
        ("Paris. My answer is based on maps.", "Paris", True),
    ],
)
def test_signs_and_brackets_count_in_a_formula(text, gold, right):
    assert grade(text, [gold])[2] == right


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("I would go with B.", "B"),
        ("B - whale", "B"),
        ("Therefore, **B**.", "B"),
        ("The correct letter is B.", "B"),
        ("Answer: ✅ B", "B"),
        ("The answer is A? No. The final answer is B.", "B"),
        ("It is not **A**.", None),
        ("It is A fish.", None),
    ],
)
def test_letters_in_sentences(text, letter):
    assert grade(text, "B", ["trout", "whale", "cod"])[0] == letter
