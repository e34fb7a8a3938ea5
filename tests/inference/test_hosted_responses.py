from pathlib import Path

import pytest

from catto_jax.data.records import Sample
from catto_jax.inference.hosted.tokens import ListedToken, match_tokens

import tiny
from endpoint import chat_reply, failure, written

EXTRAS = {"top_k", "min_p", "repetition_penalty", "repeat_penalty"}


@pytest.fixture
def flags(server, file, tmp_path):
    rows = [{"question": name, "choices": ["x", "y"], "answer": 1} for name in ("one", "two")]
    given = {"model": "m", "base_url": server.url, "data": file(rows), "concurrency": 1}
    return given | {"output": tmp_path / "out.jsonl"}


def listing(text, tokens):
    names = ("token", "logprob", "bytes")
    content = [dict(zip(names, token, strict=False)) for token in tokens]
    return 200, {"choices": [{"message": {"content": text}, "logprobs": {"content": content}}]}


def is_first(request):
    return request["messages"][0]["content"].startswith("one")


@pytest.mark.parametrize("row", tiny.read_jsonl(Path(__file__).with_name("listed_tokens.jsonl")))
def test_confidence_is_of_the_answers_own_token(catto, server, flags, row):
    server.answer = lambda _: listing(row["text"], row["tokens"])
    catto("generate", **flags)
    line = tiny.read_jsonl(flags["output"])[0]
    assert (line["answer"], line["confidence"]) == ("B", pytest.approx(row["confidence"]))


@pytest.mark.parametrize(
    ("text", "answer", "before", "own", "after"),
    [
        ("B", "B", ["B", " or", "</", "think", ">\n\n"], ["B"], ["<|im_end|>"]),
        ("B", "B", ["<think>", "B", "</think>", "\n\n"], ["B"], [""]),
        ("<think>A</think>B", "B", ["A", "</think>"], ["B"], []),
        ("<think>A</think>B", "B", ["<think>", "A", "</think>"], ["B"], []),
        ("B.", "B", ["\n", " "], [" B"], [".\nSo"]),
        ("B.", "B", [], ["B"], []),
        ("So B", "B", ["So"], ["▁B"], ["</s>"]),
        ("So B", "B", ["So"], ["B"], []),
        ("B😊", "B", [], ["B"], ["", "", "😊"]),
        ("B😊", "B", [], ["B"], ["�", "�", "😊"]),
        ("😊😊 B", "B", ["", "😊", "", "😊"], [" B"], []),
        ("a 😊B", "B", ["a", "�", "�"], ["B"], []),
        ("😊B", "B", ["bytes:\\xf0\\x9f", "bytes:\\x98\\x8a"], ["B"], []),
        ("é is", "é", [], ["<0xC3>", "<0xA9>"], [" is"]),
        ("是谢谢。", "谢谢", ["是"], ["�", "�", "谢"], ["。"]),
    ],
)
def test_tokens_that_do_not_spell_the_text_as_they_stand(text, answer, before, own, after):
    tokens = [ListedToken(each, -9) for each in before]
    tokens += [ListedToken(each, -i) for i, each in enumerate(own, 1)]
    tokens += [ListedToken(each, -9) for each in after]
    sample, start = Sample(text, *match_tokens(text, tokens)), text.rindex(answer)
    assert sample.logps[sample.spelling(start, start + len(answer))] == [-1, -2, -3][: len(own)]


@pytest.mark.parametrize(
    "tokens",
    [["Answer"], ["Answer", ":", " C"], ["Answer", ":", " B", " or", " C"], ["token_id:7"], ["�"]],
)
def test_tokens_of_another_text_give_no_confidence_and_a_reason(catto, server, flags, tokens):
    other = listing("Answer: B", [(token, -1) for token in tokens])
    server.answer = lambda request: other if is_first(request) else written(("B", 0.5))
    assert catto("generate", **flags)["skipped"] == 1
    line = tiny.read_jsonl(flags["output"])[0]
    assert line["confidence"] is None and "do not spell" in line["skipped"]


def test_a_thought_that_the_template_opened_and_the_limit_cut_is_no_answer(catto, server, flags):
    cut, whole = written(("Answer: B", 0.9), reason="length"), written(("A</think>B", 0.5))
    server.answer = lambda request: cut if is_first(request) else whole
    result = catto("generate", **flags)
    assert (result["unread"], result["cut"], result["accuracy"]) == (1, 1, 0.5)


def test_the_whole_distribution_is_asked_for(catto, server, flags):
    server.answer = lambda _: written(("B", 0.5))
    catto("generate", **flags)
    wanted = {"top_k": -1, "min_p": 0, "top_p": 1, "repetition_penalty": 1, "repeat_penalty": 1}
    assert wanted.items() <= server.requests[0].items() and "whole distribution" not in catto.log


def test_a_server_that_writes_all_as_zero(catto, server, flags):
    refusal = failure(422, "top_k must be at least 0")
    server.answer = lambda request: refusal if request["top_k"] < 0 else written(("B", 0.5))
    catto("generate", **flags)
    assert [request["top_k"] for request in server.requests] == [-1, 0, 0]
    assert server.requests[-1]["min_p"] == 0 and "whole" not in catto.log


@pytest.mark.parametrize("message", ["Unknown parameter: '{}'.", "Bad request"])
def test_a_server_that_refuses_unknown_fields(catto, server, flags, message):
    def answer(request):
        if unknown := sorted(EXTRAS & set(request)):
            return failure(400, message.format(unknown[0]))
        if "max_tokens" in request:
            return failure(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.")
        return written(("B", 0.5))

    server.answer = answer
    assert catto("generate", **flags, max_new_tokens=9)["accuracy"] == 1
    assert "refuses min_p and top_k" in catto.log
    (second,) = (request for request in server.requests if not is_first(request))
    assert second["max_completion_tokens"] == 9
    assert "No request was accepted" in catto.refusal("generate", **flags, top_k=5)


def test_a_row_that_is_too_long_changes_no_other_request(catto, server, flags):
    server.answer = lambda request: failure(400) if is_first(request) else written(("B", 0.5))
    assert catto("generate", **flags)["skipped"] == 1
    assert set(server.requests[-1]) >= EXTRAS


def test_ollamas_limits_are_named(catto, server, flags):
    mark = {"system_fingerprint": "fp_ollama"}
    server.answer = lambda _: (200, written(("B", 0.5))[1] | mark)
    catto("generate", **flags)
    assert "Ollama ignores --top_k" in catto.log
    server.answer = lambda _: (200, {"choices": [{"text": "B"}]} | mark)
    for command in ("generate", "score"):
        assert "Ollama lists no log-probabilities" in catto.refusal(command, **flags, plain=True)


@pytest.mark.parametrize("limit", [{"max_new_tokens": 4}, {"one_line": True}])
@pytest.mark.parametrize(("ending", "unread"), [("</think>A", 2), (".", 0)])
def test_if_every_reply_is_stopped_a_longer_one_shows_whether_they_were_thoughts(
    catto, server, flags, limit, ending, unread
):
    def answer(request):
        if request["max_tokens"] > 1000:
            return written(("Answer: B\n", 0.9), (ending, 0.9))
        return written(("Answer: B", 0.9), reason="stop" if "stop" in request else "length")

    server.answer = answer
    assert catto("generate", **flags | limit).get("unread", 0) == unread


@pytest.mark.parametrize("temperature", [0.7, 1.5])
@pytest.mark.parametrize("is_tempered", [True, False])
def test_probabilities_after_the_temperature_are_no_confidence(
    catto, server, flags, temperature, is_tempered
):
    def answer(request):
        power = 1 / (request["temperature"] or 1) if is_tempered else 1
        a, b = 0.2**power, 0.8**power
        return chat_reply({"B": b / (a + b), "A": a / (a + b)})

    server.answer = answer
    if is_tempered:
        assert "SGLANG_RETURN" in catto.refusal("generate", **flags | {"temperature": temperature})
    catto("generate", **flags | {"temperature": 1 if is_tempered else temperature})
    assert tiny.read_jsonl(flags["output"])[0]["confidence"] == pytest.approx(0.8)
