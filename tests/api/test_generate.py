import itertools

import pytest

from catto_jax.inference import sampler

import tiny
from endpoint import failure, written

ROWS = [{"id": f"q{i}", "question": "Why" + " so" * i, "answers": ["x"]} for i in (3, 0, 4, 1)]


@pytest.fixture
def flags(model, file, tmp_path):
    given = {"model": model(), "data": file(ROWS), "output": tmp_path / "out.jsonl"}
    return given | {"dtype": "float32", "max_new_tokens": 6, "num_samples": 3, "batch_size": 2}


def texts(flags):
    lines = tiny.read_jsonl(flags["output"])
    return {line["id"]: [each["text"] for each in line["samples"]] for line in lines}


def test_samples_depend_on_the_seed_and_not_on_other_rows(catto, flags, file):
    catto("generate", **flags)
    first = texts(flags)
    assert list(first) == ["q3", "q0", "q4", "q1"]
    assert catto("evaluate", predictions=flags["output"], resamples=0)["n"] == 4
    catto("generate", **flags | {"data": file(ROWS[::-2], "two.jsonl")})
    assert texts(flags).items() < first.items()
    catto("generate", **flags, seed=1)
    assert all(texts(flags)[name] != first[name] for name in first)


def test_an_interrupted_run_keeps_its_finished_rows(catto, flags, monkeypatch):
    catto("generate", **flags)
    wanted, run, asked = flags["output"].read_text(), sampler.Sampler.run, []

    def one_batch(self, prompts, *rest):
        asked.append(len(prompts))
        yield from itertools.islice(run(self, prompts, *rest), 1)
        if len(asked) == 1:
            raise OSError("No space left")

    flags["output"].unlink()
    monkeypatch.setattr(sampler.Sampler, "run", one_batch)
    catto.refusal("generate", **flags)
    catto("generate", **flags)
    assert asked == [4, 2] and flags["output"].read_text() == wanted


def test_a_prompt_past_the_context_is_skipped_and_named(catto, flags, file):
    long = {"prompt": "x" * 2043}
    assert catto("generate", **flags | {"data": file([long, *ROWS])})["skipped"] == 1
    assert "line 1: its 2044 tokens and 6 new ones pass" in catto.log
    assert "context of 2048" in catto.refusal("generate", **flags | {"data": file([long])})


def test_confidence_at_k_beside_the_other_picks(catto, flags, file, server):
    # Greedy is wrong; the majority is wrong on the first question; the surest is right on both.
    replies = {
        "one": [("B", 0.5), ("B", 0.6), ("A", 0.7)],
        "two": [("A", 0.4), ("A", 0.3), ("hmm", 0.9)],
    }

    def answer(request):
        own = replies[request["messages"][0]["content"][:3]]
        return written(own[request["seed"] % 3] if request["temperature"] else ("B", 0.9))

    server.answer = answer
    rows = [{"question": name, "choices": ["x", "y"], "answer": 0} for name in replies]
    result = catto("generate", **flags | {"data": file(rows), "base_url": server.url})
    assert result["accuracy_of"] == {
        "one_sample": 0.5,
        "greedy": 0,
        "majority_vote": 0.5,
        "confidence_at_k": 1,
        "best_of_k": 1,
    }
    assert (result["unread"], result["mean_confidence"]) == (1, pytest.approx(0.55))
    assert "'hmm'" in catto.log
    assert [line["text"] for line in tiny.read_jsonl(flags["output"])] == ["A", "A"]


def test_a_request_that_is_refused_skips_only_its_row(catto, flags, server):
    def answer(request):
        return failure(400, "too long") if "Why" in request["messages"][0].values() else None

    server.answer = lambda request: answer(request) or written(("x", 0.5), reason="length")
    result = catto("generate", **flags, base_url=server.url)
    assert (result["skipped"], result["cut"], result["accuracy"]) == (1, 9, 1)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"num_beams": 2}, "Choose one of"),
        ({"top_p": 95}, "a fraction"),
        ({"answer_pattern": "("}, "Correct the expression"),
        ({"grade": "letter"}, "line 1: --grade=letter needs"),
        ({"num_samples": 1, "num_beams": 2, "base_url": "http://127.0.0.1:9"}, "only sample"),
    ],
)
def test_mistakes(catto, flags, change, named):
    assert named in catto.refusal("generate", **flags | change)
