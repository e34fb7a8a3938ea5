"""GSM8K's worked solutions, with the last line rewritten as chat models write it."""

import random
import re

import pytest

from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.grading.grader import Grader
from catto_jax.grading.settings import AnswerSettings

import tiny

STYLES = {
    "sentence": "{work}\nThe answer is {plain}.",
    "bold": "{work}\n\nSo the answer is **${commas}** after {steps} steps.",
    "box": "{work}\n\\[\n\\boxed{{{latex}}}\n\\]",
    "box with a unit": "{work}\nThus $\\boxed{{\\${thin} \\text{{ in all}}}}$, in {steps} steps.",
    "inline": "{work}\nThe final answer is \\({plain}\\), found in {steps} steps.",
    "headings": "{headed}\n\n### Final Answer\n**{commas}**\n\nAll {steps} steps check out.",
    "list": "Answer:\n{listed}\n\nIn all, that makes {commas}.",
    "currency": "{work}\n**Answer:** €{spaced}.00 (from {steps} steps)",
    "hedge": "{work}\nThe answer is approximately {commas}, by the {steps} lines above.",
    "thought": "<think>\nThe answer is {wrong}. No, wait.\n{work}\n</think>\n\nThat is {plain}.",
}


def reply(style, solution):
    """The rewritten solution, its right answer and a wrong one from its own working."""
    work, _, gold = re.sub(r"<<.*?>>", "", solution).rpartition("\n#### ")
    value, lines = int(gold.replace(",", "")), work.splitlines()
    others = [int(each) for each in re.findall(r"\d+", work) if int(each) != value]
    wrong, commas = others[-1] if others else value + 1, f"{value:,}"
    text = style.format(
        work=work,
        headed="\n".join(f"#### {i}. Next part\n{line}" for i, line in enumerate(lines, 1)),
        listed="\n".join(f"{i}. {line}" for i, line in enumerate(lines, 1)),
        steps=len(lines),
        wrong=wrong,
        plain=value,
        commas=commas,
        latex=commas.replace(",", "{,}"),
        thin=commas.replace(",", ",\\!"),
        spaced=commas.replace(",", " "),
    )
    return text, gold, str(wrong)


def is_right(text, gold):
    question = OpenQuestion(0, "", "", (gold,))
    sample = Sample(text, [-1.0], [len(text)])
    return Grader([question], AnswerSettings()).grade(question, sample).correct


@pytest.mark.parametrize("style", STYLES)
def test_right_answers_pass_and_wrong_ones_do_not(shared_data, style):
    rows = random.Random(0).sample(tiny.read_jsonl(shared_data / "gsm8k/test.jsonl"), 300)
    replies = [reply(STYLES[style], row["answer"]) for row in rows]
    assert sum(is_right(text, gold) for text, gold, _ in replies) >= 297
    assert sum(is_right(text, wrong) for text, _, wrong in replies) <= 3
