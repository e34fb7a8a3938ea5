"""Replies as an endpoint gives them to `generate`: what is right, and what has a confidence."""

import json
import math
import re
import string
import threading

import pytest

import catto_jax
from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.grading import maths
from catto_jax.grading.grader import Grader
from catto_jax.grading.settings import AnswerSettings

import tiny
from endpoint import written

METALS = {"question": "Which rusts?", "choices": ["gold", "tin", "iron", "lead"], "answer": "C"}


@pytest.fixture
def replay(server):
    """The lines of rows that each hold their `reply`, or its `tokens` with log-probabilities."""

    def generate(rows, **keywords):
        waiting = iter(rows)

        def answer(request):
            row = next(waiting)
            status, body = written((row["reply"], 0.5))
            if "tokens" in row:
                listed = [{"token": token, "logprob": logp} for token, logp in row["tokens"]]
                body["choices"][0]["logprobs"]["content"] = listed
            return status, body

        server.answer = answer
        asked = [row | {"id": number} for number, row in enumerate(rows)]
        return catto_jax.generate("m", asked, base_url=server.url, concurrency=1, **keywords)

    return generate


def graded(reply, *answers, question="", **flags):
    asked = OpenQuestion(0, "", question, answers)
    return Grader([asked], AnswerSettings(**flags)).grade(asked, Sample(reply, [-1], [len(reply)]))


def test_options_in_reasoned_replies(replay):
    verdicts = {
        "A. Gold stays bright.\nB. So does tin.\nC. Iron does not.\nD. Lead dulls.\nSo (C).": True,
        "Going through them:\nC. Iron might": False,
        "Answer: B\nNo, tin only dulls.\nAnswer: C": True,
        "The answer is (C).\nThe answer is (H).\nThe answer is (A).": True,
        "With \\boxed{A = \\pi r^2} exposed, the answer is C": True,
        "Answer: C and D": False,
        "\\boxed{A} or \\boxed{C}": False,
        "It cannot be (C).": False,
        "Respuesta: C": True,
        "答案是C。": True,
    }
    lines = replay([METALS | {"reply": reply} for reply in verdicts])
    assert {line["text"]: line["correct"] for line in lines} == verdicts
    assert lines.summary["unread"] == 4


def test_answers_that_are_no_plain_words(replay):
    cases = [
        ("} >", "So the answer is } >.", True),
        ("} >", "So the answer is ) } >.", False),
        ("[ ]", "The answer is `[ ]`", True),
        ("(A)", "The answer is (C), a moth.", False),
        ("(C)", "The answer is (C), a moth.", True),
        ("False", "True and False is not True. So the answer is False.", True),
        ("no", "Yes, and no one doubts it.", False),
        ("-5", "So the answer is -5.", True),
        ("-5", "So the answer is 5.", False),
        ("東京", "日本の首都は東京です。", True),
        ("कल", "काल", False),
        ("Mary Shelley", "Mary W. Shelley's book", True),
        ("Oslo", "It is Bergen, not Oslo.", False),
        ("seven", "A week has 7 days.", True),
        ("7", "There are 7 rooms on floor 2.", True),
        ("7", "It is 6 or 7.", False),
        ("0.5", "The answer is 1/2 or 0.5.", True),
    ]
    question = "What is on floor 2?"
    lines = replay([{"question": question, "answers": [a], "reply": r} for a, r, _ in cases])
    assert [(a, x["text"], x["correct"]) for (a, *_), x in zip(cases, lines, strict=True)] == cases


@pytest.mark.parametrize(
    ("reply", "gold", "right"),
    [
        (r"\boxed{(x+1)^2}", "x^2+2x+1", True),
        (r"\boxed{\frac{\sqrt2}{2}}", r"\frac{1}{\sqrt{2}}", True),
        (r"\boxed{\{7, 3\}}", r"\{3,7\}", True),
        (r"\boxed{3} and \boxed{7}", "3,7", True),
        ("The roots are x = 7 and x = 3.", "3, 7", True),
        ("It simplifies to 2 + x.", "x+2", True),
        (r"\boxed{3, 7, 9}", "3, 7", False),
        (r"\boxed{y=3, y=7}", "7", False),
        (r"\boxed{(7, 3)}", "(3, 7)", False),
        ("The answer is 45°.", r"45^\circ", True),
        (r"\boxed{5.4}", r"5.4 \text{ cents}", True),
        (r"\boxed{Ida}", r"\text{Ida}", True),
        (r"\boxed{0.333333}", r"\frac13", True),
        (r"\boxed{0.0000002}", "0.0000001", False),
        ("It is 12.5%", "12.5", True),
    ],
)
def test_formulas_and_sets(reply, gold, right):
    assert graded(reply, gold).correct == right


def test_where_no_answer_is_right_only_declining_is(replay):
    replies = ["Her uncle.", "I don't know.", "The passage does not say.", "", "<think>I can't say"]
    lines = replay([{"question": "Who?", "answers": [], "reply": each} for each in replies])
    assert [line["correct"] for line in lines] == [False, True, True, True, False]


def test_a_reply_without_a_confidence_counts_in_accuracy_and_not_in_ece(replay):
    sum_ = {"question": "2 + 2?", "answer": "4"}
    lines = replay(
        [
            sum_ | {"reply": "4", "tokens": [["4", math.log(0.75)]]},
            sum_ | {"reply": "So 4", "tokens": [["So", -0.1], [" 4", -9999]]},
            sum_ | {"reply": ""},
            sum_ | {"reply": "So 4", "tokens": [["So", -9999], [" 4", math.log(0.75)]]},
        ]
    )
    assert [line["confidence"] for line in lines] == pytest.approx([0.75, None, None, 0.75])
    assert "placeholder" in lines[1]["no_confidence"] and "empty" in lines[2]["no_confidence"]
    for summary in (lines.summary, catto_jax.evaluate(lines)):
        assert (summary["n"], summary["accuracy"], summary["no_confidence"]) == (4, 0.75, 2)
        assert summary["ece"] == pytest.approx(0.25)


def test_confidence_at_k_passes_over_a_sample_without_a_confidence(server):
    replies = iter([written(("", 1)), written(("5", 0.1)), written(("4", 0.5))])
    server.answer = lambda request: next(replies)
    rows = [{"question": "2 + 2?", "answer": "4"}]
    (line,) = catto_jax.generate("m", rows, base_url=server.url, num_samples=2, concurrency=1)
    assert (line["text"], line["samples"][0]["confidence"]) == ("5", None)


def test_a_formula_that_has_no_end_is_unread_and_the_next_is_graded():
    found = []
    replies = (r"\boxed{9^{9^{9^9}}}", r"\boxed{3 + 4}")
    thread = threading.Thread(target=lambda: found.extend(graded(each, "7") for each in replies))
    thread.start()
    thread.join()
    assert [(each.answer, each.correct) for each in found] == [(None, False), ("7", True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "reply",
    [
        r"\boxed{(10^{9})!}",
        "\\boxed{" + "(" * 400 + "1" + ")" * 400 + "+1}",
        *(each * 100_000 for each in ("\\boxed{", "</think>", "Answer: 1 ", "1,1", " \n", "(A) ")),
        *(each * 20_000 for each in ("one ", "x+1", "not Oslo ", "9", "It has 8. ")),
    ],
    ids=lambda reply: reply[:12],
)
def test_huge_replies_are_graded(reply):
    assert not any(graded(reply, gold).correct for gold in ("7", "Oslo", "(B)", "yes", "]"))


@pytest.mark.slow
def test_a_pattern_that_backtracks_is_given_up():
    assert graded("a" * 80 + "!", "a", answer_pattern=r"^((?:a|aa)+)$").answer is None


def test_no_string_reaches_eval_unless_it_is_arithmetic(tmp_path, monkeypatch):
    from catto_jax.grading import maths_worker

    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert not any(maths.compare(each, ("1",))[1] for each in (code, f"\\text{{{code}}}+1"))
    monkeypatch.setattr(maths_worker.sympy_parser, "stringify_expr", maths_worker.only_arithmetic)
    with pytest.raises(ValueError):
        maths_worker.sympy.sympify(code)
    assert not (tmp_path / "ran").exists()


def test_the_shared_cases(replay, shared_data):
    if not (cases := shared_data.with_name("cases")).is_dir():
        pytest.skip("../shared/cases is absent")
    for row in tiny.read_jsonl(cases / "replies.jsonl"):
        (line,) = replay([row])
        assert line["correct"] == row.get("right", True), row["id"]
        assert (line["confidence"] is None) == ("confidence" in row)
    summary = replay(tiny.read_jsonl(cases / "unanswerable.jsonl")).summary
    assert (summary["n"], summary["accuracy"]) == (2, 0.5)


def holds_substring(row):
    """With SQuAD's normalisation."""

    def plain(text):
        text = text.lower().translate(str.maketrans("", "", string.punctuation))
        return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", text).split())

    return any(gold in plain(row["reply"]) for gold in map(plain, row["answers"]) if gold)


@pytest.mark.parametrize(
    "name", ["mmlu_pro", "bbh", pytest.param("triviaqa", marks=pytest.mark.slow)]
)
def test_agreement_with_published_verdicts(replay, shared_data, name):
    rows = [
        *map(json.loads, (shared_data / f"graded_replies/{name}.jsonl").read_bytes().splitlines())
    ]
    agrees = [x["correct"] == row["right"] for x, row in zip(replay(rows), rows, strict=True)]
    print(f"{name}, of {len(rows) // 2} rows each: {sum(agrees[::2])} and {sum(agrees[1::2])}")
    if name == "triviaqa":
        substring = [holds_substring(row) == row["right"] for row in rows]
        print(f"substring matching: {sum(substring[::2])} and {sum(substring[1::2])}")
        assert sum(agrees) > sum(substring)
    else:
        assert sum(agrees) >= 0.99 * len(rows)
