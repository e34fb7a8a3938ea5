import hashlib
import itertools
import json
import math

import pytest
from transformers import AutoTokenizer

import catto_jax
from catto_jax.data.tokens import Exchange
from catto_jax.inference import sampler
from catto_jax.models import cache

import tiny
from endpoint import failure, written
from rounding import nearly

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
    wanted, run, asked = tiny.read_jsonl(flags["output"]), sampler.Sampler.run, []

    def one_batch(self, prompts, *rest):
        asked.append(len(prompts))
        yield from itertools.islice(run(self, prompts, *rest), 1)
        if len(asked) == 1:
            raise OSError("No space left")

    flags["output"].unlink()
    monkeypatch.setattr(sampler.Sampler, "run", one_batch)
    catto.refusal("generate", **flags)
    catto("generate", **flags)
    assert asked == [4, 2] and tiny.read_jsonl(flags["output"]) == nearly(wanted)


def test_a_stop_text_ends_the_work_and_the_text(tmp_path, monkeypatch):
    """The model writes "abcabc..." for ever."""
    model = tiny.write_reciter(tmp_path, {"\n": "a", "a": "b", "b": "c", "c": "a"})
    steps, step = [], cache.Steps.next_logits
    monkeypatch.setattr(cache.Steps, "next_logits", lambda *x: steps.append(1) or step(*x))
    (line,) = catto_jax.generate(model, ["Why?"], temperature=0, stop="cab", dtype="float32")
    assert (line["text"], "cut" in line, len(steps)) == ("ab", False, 4)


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


@pytest.mark.parametrize("plain", [False, True])
def test_a_line_has_its_question_and_the_text_that_the_model_read(loaded, model, plain):
    shots = {"shots": 1, "shot_data": [{"question": "Who?", "answer": "Ada"}]}
    (line,) = catto_jax.generate(loaded, ["Why?"], **shots, plain=plain, max_new_tokens=2)
    turns = zip(("user", "assistant", "user"), ("Who?", "Ada", "Why?"), strict=True)
    chat = AutoTokenizer.from_pretrained(model()).apply_chat_template(
        [{"role": role, "content": text} for role, text in turns],
        tokenize=False,
        add_generation_prompt=True,
    )
    wanted = "Who?\nAnswer: Ada\n\nWhy?\nAnswer:" if plain else chat
    assert (line["question"], line["prompt"]) == ("Why?", wanted)


def test_a_hosted_line_has_the_prompt_that_was_sent(server):
    server.answer = lambda _: written(("x", 0.5))
    rows = [{"question": "Why?"}, {"prompt": "Once"}]
    chat, plain = catto_jax.generate("m", rows, base_url=server.url, concurrency=1)
    assert (chat["question"], chat["prompt"]) == ("Why?", server.requests[0]["messages"])
    assert plain["question"] == plain["prompt"] == server.requests[1]["prompt"] == "Once"


def test_lines_make_pairs_that_are_trained_on_under_the_prompt_that_was_read(loaded):
    lines = catto_jax.generate(loaded, ROWS, num_samples=2, max_new_tokens=6)
    sides = {"chosen": "yes", "rejected": "no"}
    pairs = [{"prompt": line["prompt"], **sides} for line in lines]
    chats = [{"prompt": [{"role": "user", "content": row["question"]}], **sides} for row in ROWS]
    for found, wanted in zip(pairs, chats, strict=True):
        a, b = (
            loaded.encoder.prompts([Exchange(x["prompt"], (), {}, "")]) for x in (found, wanted)
        )
        assert a[0].tolist() == b[0].tolist()

    own = [
        x | {"chosen": x["samples"][0]["text"], "rejected": x["samples"][1]["text"]} for x in lines
    ]
    trainer = catto_jax.Trainer(loaded, lora_rank=2, max_length=64)
    assert trainer.step(own)["dpo_loss"] == pytest.approx(math.log(2), abs=1e-4)


def test_lines_keep_their_question_through_a_calibrator(server):
    server.answer = lambda request: written(("xy"[request["seed"] % 2], 0.7))
    rows = [{"question": f"Why {i}?", "answer": "x"} for i in range(40)]
    lines = catto_jax.generate("m", rows, base_url=server.url)
    applied = catto_jax.calibrate(lines, method="platt").apply(lines)
    assert [line["question"] for line in applied] == [row["question"] for row in rows]
    assert catto_jax.evaluate(applied, resamples=0)["n"] == 40


def test_replies_in_a_releases_journal_are_not_paid_for_again(server, tmp_path):
    server.answer = lambda _: written(("x", 0.5))
    call = {"base_url": server.url, "output": tmp_path / "out.jsonl"}
    catto_jax.generate("m", ["Why?"], **call)
    body = {name: x for name, x in server.requests.pop().items() if name not in ("path", "key")}
    asked = json.dumps([server.url.rstrip("/"), body], sort_keys=True)
    reply = {"sample": ["paid", [-1.0], [4], False], "refused": [], "ollama": False}
    entry = [hashlib.sha256(asked.encode()).hexdigest()[:32], reply]
    (tmp_path / "out.jsonl.journal").write_text("\n" + json.dumps(entry))
    assert catto_jax.generate("m", ["Why?"], **call)[0]["text"] == "paid" and not server.requests
