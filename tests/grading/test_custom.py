"""A user's own grader, and a judge."""

import pytest

import catto_jax
from catto_jax.grading.function import FunctionGrader
from catto_jax.inference.sets import read_set

import endpoint
import tiny
from endpoint import failure, written

ROWS = [{"question": f"{name}?", "answer": "Rome"} for name in ("one", "two", "three", "four")]


def asked(request):
    return request["messages"][-1]["content"]


@pytest.fixture
def flags(server, file, tmp_path):
    server.answer = lambda request: written(("<think>Hm.</think>", 0.1), ("The capital", 0.5))
    output = tmp_path / "out" / "answers.jsonl"
    return {"model": "m", "data": file(ROWS), "base_url": server.url, "output": output}


def test_a_function_gets_the_question_and_the_reply(flags):
    def grade(question, reply):
        assert (question.answers, question.options, reply) == (("Rome",), (), "The capital")
        return {"one": True, "two": False, "three": None}[question.text.split()[-1][:-1]]

    lines = catto_jax.generate(**flags, grade=grade)
    assert [line.get("correct") for line in lines] == [True, False, None, None]
    assert "no verdict" in lines[2]["ungraded"] and "KeyError" in lines[3]["ungraded"]
    assert (lines.summary["n"], lines.summary["accuracy"], lines.summary["ungraded"]) == (2, 0.5, 2)
    assert lines[0]["confidence"] == pytest.approx(0.5)
    with pytest.raises(catto_jax.UserError, match="line 1: the grader .* returned 'yes'"):
        catto_jax.generate(**flags, grade=lambda question, reply: "yes")


def test_a_file_that_is_changed_grades_anew(catto, flags, tmp_path):
    path = tmp_path / "grader.py"
    for verdict in (True, False):
        path.write_text(f"def grade(question, reply):\n    return {verdict}\n")
        assert catto("generate", **flags, grade=path)["accuracy"] == verdict
    path.write_text("grader = 1")
    assert "defines no 'grade'" in catto.refusal("generate", **flags, grade=path)


def test_graders_that_differ_only_in_a_value_have_different_identities():
    def longer_than(limit):
        return FunctionGrader(lambda question, reply: len(reply) > limit, "longer").identity

    assert longer_than(1) == longer_than(1) != longer_than(2)


def test_a_judge_that_fails_leaves_its_row_ungraded(catto, flags, server):
    answering = server.answer
    verdicts = {"one": written(("**Yes**, it is.", 1)), "two": written(("No", 1))}
    verdicts |= {"three": written(("No idea", 1)), "four": failure(500, f"bad {endpoint.KEY}")}

    def answer(request):
        if request["model"] == "m":
            return answering(request)
        assert "Rome" in asked(request) and "Hm." not in asked(request)
        return next(reply for name, reply in verdicts.items() if f"{name}?" in asked(request))

    server.answer = answer
    flags |= {"grade": "judge", "judge_model": "j", "max_retries": 0}
    result = catto("generate", **flags)
    assert (result["n"], result["accuracy"], result["ungraded"]) == (2, 0.5, 2)
    unread, failed = tiny.read_jsonl(flags["output"])[2:]
    assert "cannot be read" in unread["ungraded"] and "HTTP 500" in failed["ungraded"]
    assert not any(endpoint.KEY in each.read_text() for each in flags["output"].parent.iterdir())
    assert catto("evaluate", predictions=flags["output"])["ungraded"] == 2

    verdicts["four"], server.requests = verdicts["one"], []
    assert catto("generate", **flags)["ungraded"] == 1
    assert len(server.requests) == 1


def test_a_judge_on_another_host_is_not_sent_the_models_key(catto, flags, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "the-judges")
    with endpoint.Endpoint() as other:
        other.answer = lambda request: failure(401)
        result = catto(
            "generate", **flags, grade="judge", judge_model="j", judge_base_url=other.url
        )
        other.shutdown()
    assert {request["key"] for request in other.requests} == {"Bearer the-judges"}
    assert result["ungraded"] == 4 and "accuracy" not in result


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_loaded_model_judges(flags, model, dtype, monkeypatch):
    judge = catto_jax.load(model(), dtype=dtype)
    monkeypatch.setattr("catto_jax.inference.judge._COMPARE", "{question} {answers} {reply}")
    lines = catto_jax.generate(**flags, grade="judge", judge_model=judge)
    assert all("cannot be read" in line["ungraded"] for line in lines)  # Its weights are random.


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"grade": "nearly"}, "must be one of"),
        ({"grade": "absent.py"}, "not a file"),
        ({"grade": "judge"}, "--judge_model"),
        ({"judge_model": "j"}, "for --grade=judge"),
        ({"grade": "judge", "judge_model": "j", "judge_base_url": "http://a:b@c"}, "no password"),
    ],
)
def test_mistakes_cost_no_request(catto, flags, server, change, named):
    assert named in catto.refusal("generate", **flags | change)
    assert not server.requests


def test_a_run_measures_a_set_anew_with_another_grader(run_flags):
    def after(verdict):
        rows = {"data": ROWS, "max_new_tokens": 2, "grade": lambda question, reply: verdict}
        return catto_jax.train(**run_flags, eval_data={"q": rows}).evaluations["q"]["after"]

    assert [after(verdict)["accuracy"] for verdict in (True, False)] == [1, 0]
    assert after(None)["ungraded"] == 4


def test_a_tables_set_changes_with_its_graders_file(file, tmp_path):
    def fingerprint(verdict):
        (tmp_path / "grader.py").write_text(f"def grade(question, reply):\n    return {verdict}\n")
        return read_set("q", str(tmp_path / "q.cfg")).content_key

    (tmp_path / "q.cfg").write_text(f"--data={file(ROWS)}\n--grade=grader.py\n")
    assert fingerprint(True) == fingerprint(True) != fingerprint(False)
