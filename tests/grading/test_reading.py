"""Which part of a reply is its answer, in the ways that chat models write."""

import math

import pytest

from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.grading.grader import Grader
from catto_jax.grading.settings import AnswerSettings

SPIDER = "How many legs has a spider?"
PENS = "Ana has 12 pens and gives 4 away. She buys 10 more. How many pens does Ana have?"


def graded(reply, *answers, question="", options=(), sample=None):
    asked = OpenQuestion(0, "", question, answers, options, unanswerable=not answers)
    sample = sample or Sample(reply, [-1], [len(reply)])
    return Grader([asked], AnswerSettings()).grade(asked, sample)


@pytest.mark.parametrize(
    ("reply", "part", "whole"),
    [
        (r"The answer is 2 + \sqrt{3}", "2", r"2+\sqrt3"),
        (r"So we get 2 + \sqrt{9}.", "3", "5"),
        ("The answer is sqrt(2)", "2", r"\sqrt{2}"),
        ("It is sqrt(16).", "16", "4"),
        ("It is the square root of 9.", "9", "3"),
        ("The answer is 2, 4", "2", "2, 4"),
        ("The roots are 2 and 4.", "4", "2, 4"),
        ("x = 2 or x = 4", "4", "2, 4"),
        (r"\boxed{2ab}", "2", r"2 \cdot a \cdot b"),
        (r"\boxed{3xy}", "3", r"3 \cdot x \cdot y"),
        (r"\boxed{5t}", "5", r"t \cdot 5"),
        ("The answer is 5x.", "5", "5x"),
        ("The answer is 3:4", "3", "0.75"),
        ("The ratio is 3:4.", "4", "0.75"),
        ("The answer is x + 2", "2", "x+2"),
        ("The answer is 2(x+1).", "2", "2x+2"),
        ("The answer is 3 - 4i", "3", "3-4i"),
        ("The answer is 2^n", "2", "2^n"),
        ("The answer is 4 pi", "4", r"4\pi"),
        ("The answer is ln 2", "2", r"\ln 2"),
        ("The answer is n/2.", "2", r"\frac{n}{2}"),
        ("The answer is 5 squared", "5", "25"),
        ("It takes 5 and a half hours.", "5", "5.5"),
        (r"The answer is \sqrt[3]{8}", "8", "2"),
        (r"The answer is 5\theta", "5", r"5\theta"),
        ("Profit: 70k", "70", "70000"),
        ("The answer is twenty-five.", "20", "25"),
        ("One hundred", "1", "100"),
        ("It seats two thousand three hundred and six.", "6", "2306"),
        ("It is minus four.", "4", "-4"),
    ],
)
def test_a_number_is_not_read_apart_from_its_formula(reply, part, whole):
    assert [graded(reply, gold).correct for gold in (part, whole)] == [False, True]


@pytest.mark.parametrize(
    "reply",
    [
        *(f"The answer is 5{rest}" for rest in (" apples", " cm", "cm", "kg.", " m/s", "th", "!")),
        "The answer is $5/hour.",
        "The answer is 5 - a prime.",
        "The answer is 5, 2 more than before.",
        "The answer is 5:00 pm",
        "The answer is five apples.",
        r"\boxed{5\text{ m}}",
        r"\boxed{5 \text{ cm}^2}",
        r"\boxed{5\,\mathrm{m/s}}",
        r"\boxed{5 km}",
        r"\boxed{5m}",
        "It is a 5-day trip.",
    ],
)
def test_units_and_words_are_no_part_of_a_formula(reply):
    assert graded(reply, "5").correct


@pytest.mark.parametrize(
    "reply",
    [
        "That one is hard; I don't know.",
        "What a tricky one!",
        "One cannot be certain.",
        "The answer is 1-2 days.",
        "It is 1 cm or 2 cm.",
        "The answer is 1 to 2 days.",
        "One third",
    ],
)
def test_replies_with_no_single_number_are_unread(reply):
    assert graded(reply, "1").answer is None


@pytest.mark.parametrize(
    ("question", "reply", "number"),
    [
        (SPIDER, "8. Insects have 6.", "8"),
        (SPIDER, "Eight. Insects have 6.", "8"),
        (SPIDER, "**8 legs**. Insects have 6 legs.", "8"),
        (SPIDER, "8, unlike insects, which have 6.", "8"),
        (SPIDER, "Spiders have 8 legs. Insects have 6.", "8"),
        (SPIDER, "Sure! A spider has eight legs. They come in 4 pairs.", "8"),
        (SPIDER, "Spiders have 8 legs, while insects have 6 legs.", "8"),
        (SPIDER, "It has 8. I am 95% sure.", "8"),
        (SPIDER, "I am 95% confident that it has 8.", "8"),
        (SPIDER, "My confidence is 0.9 in saying that it has 8, as any book will tell.", "8"),
        (SPIDER, "Insects have 6 legs. Spiders have 8.", "8"),
        (SPIDER, "A spider has 4 pairs of legs. That makes 8.", "8"),
        (SPIDER, "6. Wait, that is an insect. It has 8.", "8"),
        ("How many moons has Earth?", "1. Mars has 2.", "1"),
        ("Year of the Battle of Hastings?", "It was fought in 1066 on 14 October.", "1066"),
        ("Year of the landing?", "It was on July 20, 1969.", "1969"),
        ("Year of the peace?", "The war ended in 1945, after 6 years.", "1945"),
        ("How many episodes has season 3?", "Season 3 has 12 episodes. Season 4 has 9.", "12"),
        ("How many legs have 3 spiders?", "A spider has 8 legs. Three have 24.", "24"),
        ("What is 6 times 7?", "42, because 6 sevens are 7 more than 35.", "42"),
        (PENS, "Ana has 12 pens. She keeps 8. She ends with 18.", "18"),
        (PENS, "Ana has 8 pens at first. She ends with 18.", "18"),
        (PENS, "It is 8 after the gift. With the new pens, 18.", "18"),
        (PENS, "18\n\nShe keeps 12 - 4 = 8, and buys 10.", "18"),
        (PENS, "It's 8, and with the new pens it's 18.", "18"),
        (PENS, "She has 18, of which 8 are old.", "18"),
        (PENS, "We round 17.6 to 18.", "18"),
        (PENS, "12 - 4 = 8\n8 + 10 = 18", "18"),
        (PENS, "1. She keeps 8.\n2. She ends with 18.", "18"),
        (PENS, "After giving 4 away she has 8, and after buying 10 she has 18.", "18"),
        (PENS, "- Kept: 8\n- Bought: 10\n- **Total: 18 pens**", "18"),
        (PENS, "\\[\n12 - 4 + 10 = 18\n\\]\nAna has \\(18\\) pens.", "18"),
        (PENS, "Ana has **18** pens: the 8 that she kept and 10 new ones.", "18"),
        (PENS, "Ana has 18 pens.\n\nHere's why: she keeps 8 of her 12 and buys 10.", "18"),
    ],
)
def test_the_answer_may_come_first_or_last_whatever_the_right_one_is(question, reply, number):
    assert {graded(reply, gold, question=question).answer for gold in ("6", number)} == {number}


def test_the_confidence_is_that_of_the_answer_that_came_first():
    sample = Sample("8. Insects have 6.", [math.log(0.75), -2, -3], [1, 15, 18])
    assert graded("", "8", question=SPIDER, sample=sample).confidence == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("reply", "declines"),
    [
        ("The context does not provide this information.", True),
        ("The passage does not contain the answer.", True),
        ("There is no information about who burned it.", True),
        ("There is no mention of that.", True),
        ("Not provided.", True),
        ("N/A", True),
        ("Answer: unknown", True),
        ("I'm sorry, but I couldn't find that in the given text.", True),
        ("This cannot be determined from the passage.", True),
        ("The Orls built it, but the text doesn't say who burned it.", True),
        ("It isn't stated. However, the passage says that the Orls built it.", True),
        ("I don't have enough information, but I can help if you tell me more.", True),
        ("Hmm, I'm not sure.", True),
        ("I'm not sure, but it was the Orl family.", False),
        ("The Orl family, though I am not sure.", False),
        ("The passage does not say. It was probably the Orls.", False),
        ("I don't know for certain, but the Orls did.", False),
        ("It is not stated. However, it was the Orl family.", False),
        ("According to the passage, the Orl family.", False),
        ("The Orls, who did not provide grain.", False),
        ("An unknown soldier.", False),
    ],
)
def test_declining(reply, declines):
    assert graded(reply).correct == declines


@pytest.mark.parametrize(
    ("reply", "gold", "right"),
    [
        ("Paris. The answer is well known.", "Paris", True),
        ("The answer is a bit tricky.\n\nIt is Paris.", "Paris", True),
        ("It's Paris. Let me know if the answer is unclear.", "Paris", True),
        ("Here is the answer:\n\nThe capital is:\nParis", "Paris", True),
        ("Paris is larger. The answer is simple: Lyon.", "Paris", False),
        ("Paris is larger. The answer is Lyon. The answer is well known.", "Paris", False),
        ("A whale is larger. The answer is a shark.", "whale", False),
        ("It isn't Paris; it's Lyon.", "Paris", False),
        ("It isn't Lyon; it's Paris.", "Paris", True),
        ("It was not in Paris.", "Paris", False),
        ("Lyon, rather than Paris.", "Paris", False),
        ("Paris is incorrect.", "Paris", False),
        ("Not only Paris has one.", "Paris", True),
        ("I ran out of ideas", "Iran", False),
        ("I am not able to say.", "Notable", False),
        ("She sells sea shells.", "seashells", True),
        ("July 4th, 1776", "July 4, 1776", True),
        ("On the 4th of July, 1776.", "July 4, 1776", True),
        ("July 14th, 1776", "July 4, 1776", False),
        ("It lasted twenty-five years.", "25 years", True),
        ("It lasted twenty-five years.", "5 years", False),
    ],
)
def test_words(reply, gold, right):
    assert graded(reply, gold).correct == right


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("The answer is E. coli", "B"),
        ("E. coli is the usual cause.", "B"),
        ("Answer: **C. difficile**, which is common.", "D"),
        ("The answer is B. E. coli", "B"),
        ("The answer is (D) C. difficile.", "D"),
        ("The answer is E.", "E"),
        ("The answer is E. Vibrio", "E"),
        ("The usual cause is Listeria.", "A"),
        ("The usual cause is not Listeria.", None),
        ("It's Vibrio, so E", "E"),
        ("Vibrio (E) lives in the sea, unlike Listeria (A).", "E"),
    ],
)
def test_an_options_text_is_not_taken_for_a_letter(reply, letter):
    options = ("Listeria", "E. coli", "Shigella", "C. difficile", "Vibrio")
    assert graded(reply, "B", options=options).answer == letter


@pytest.mark.parametrize(
    ("reply", "gold", "right"),
    [
        (r"Thus $x \in \boxed{(-\infty, 3]}$.", r"(-\infty,3]", True),
        (r"\boxed{(-\infty, 3)}", r"(-\infty,3]", False),
        (r"\boxed{x \le 3}", r"(-\infty,3]", True),
        (r"The domain is $[0, 1) \cup (1, \infty)$.", r"[0,1)\cup(1,\infty)", True),
        ("The answer is (-∞, 3].", r"(-\infty,3]", True),
        ("The answer is [2, 5).", "[2,5)", True),
        ("The solution set is {1, 2, 3}.", r"\{3,2,1\}", True),
        (r"\boxed{\{1, 2\}}", r"\{1,2,3\}", False),
        (r"\boxed{\emptyset}", r"\varnothing", True),
        (r"\boxed{x = \pm 2}", "-2, 2", True),
        (r"\boxed{\pm 2}", "2", False),
        ("The answer is ±2.", "2", False),
        ("The answer is x > 2.", "2", False),
        ("The point is (1, 2).", "2", False),
        ("The point is (1, 2).", "(1,2)", True),
        (r"Final Answer: The final answer is $\frac{3}{8}$. I hope it is correct.", "3/8", True),
        (r"\boxed{\dfrac{\pi}{4}}", r"\frac{\pi}4", True),
        ("The answer is pi/4.", r"\frac{\pi}{4}", True),
        ("The answer is π/4.", r"\frac{\pi}{4}", True),
        ("The answer is 2*sqrt(3).", r"2\sqrt{3}", True),
        ("The answer is sqrt(3)/2", r"\frac{\sqrt{3}}{2}", True),
        (r"\boxed{1\frac{1}{4}}", r"\frac{5}{4}", True),
        (r"\boxed{\frac{5}{4}}", r"\frac{4}{5}", False),
        (r"\boxed{(x-1)(x+1)}", "x^2 - 1", True),
        (r"\boxed{4i+3}", "3+4i", True),
        (r"\boxed{c + b + a}", "a+b+c", True),
        (r"\boxed{x + 2y}", "2y+x", True),
        (r"\boxed{\frac{1}{2}t}", r"\frac{1}{2}", False),
        (r"\boxed{5k}", "5k", True),
        (r"\boxed{6 - 5i}", "6+5i", False),
        (r"\boxed{\log_2 8}", "3", True),
        (r"\boxed{\binom{5}{2}}", "10", True),
        (r"\boxed{\text{even}}", r"\text{even}", True),
        (r"\boxed{\$32.50}", r"\$32.5", True),
        (r"$$\boxed{120^\circ}$$", "120", True),
        (
            r"\boxed{\begin{pmatrix} 2 \\ 1 \end{pmatrix}}",
            r"\begin{pmatrix}1\\2\end{pmatrix}",
            False,
        ),
        (r"Therefore, $a + b = \boxed{11}$.", "11", True),
        (r"The area is $\frac{1}{2} \cdot 4 \cdot 3 = 6$ square units.", "6", True),
        (r"So $x = \frac{7}{2} \approx 3.5$.", "3.5", True),
    ],
)
def test_competition_maths(reply, gold, right):
    assert graded(reply, gold).correct == right
