import math
import re
import threading

import numpy as np
import pytest

from catto_jax.data.records import OpenQuestion
from catto_jax.methods.litcab.claims import extract_claims, judge_claims
from catto_jax.methods.litcab.settings import ClaimsSettings
from catto_jax.predictions.claims import Claim, LongAnswer, find_span
from catto_jax.store import Store

import tiny
from endpoint import KEY, chat_reply, failure, written

PROBS = {"A": 0.5, "B": 0.2, " A": 0.1, "C": 0.05}


def number(request):
    return int(request["messages"][-1]["content"].split()[0])


@pytest.fixture
def server(server):
    server.answer = lambda _: chat_reply(PROBS)
    return server


@pytest.fixture
def flags(server, file, tmp_path):
    data = file(tiny.questions(6), "q.jsonl")
    return {"model": "m", "base_url": server.url, "data": data, "output": tmp_path / "out.jsonl"}


def test_spellings_of_a_letter_add_up(catto, server, flags):
    catto("score", **flags)
    lines = tiny.read_jsonl(flags["output"])
    assert [(line["id"], line["label"]) for line in lines] == [(f"q{i}", i % 3) for i in range(6)]
    assert np.exp(lines[0]["logits"]).tolist() == pytest.approx([0.6, 0.2, 0.05])
    wanted = {"path": "/v1/chat/completions", "key": f"Bearer {KEY}", "top_logprobs": 20}
    assert wanted.items() <= server.requests[0].items()
    assert sorted(path.name for path in flags["output"].parent.iterdir()) == [
        "out.jsonl",
        "q.jsonl",
    ]


def test_plain_prompts_use_the_completions_api(catto, server, flags):
    listed = {"top_logprobs": [{" A": -1.0, " B": -2.0, " C": -3.0}]}
    server.answer = lambda _: (200, {"choices": [{"text": " A", "logprobs": listed}]})
    catto("score", plain=True, **flags)
    assert tiny.read_jsonl(flags["output"])[0]["logits"] == [-1, -2, -3]
    assert server.requests[0]["path"] == "/v1/completions"
    assert server.requests[0]["prompt"].endswith("\nAnswer:")


def test_a_missing_option_is_bounded_counted_and_shown(catto, server, flags, tmp_path):
    tops = [{"A": 0.5, "C": 0.2}, {"A": 0.7, "B": 0.29}, {"The": 0.9}, PROBS, PROBS, PROBS]
    server.answer = lambda request: chat_reply(tops[number(request)])
    result = catto("score", **flags)
    assert (result["missing"], result["skipped"]) == (2, 1)
    least, rest, none, *_ = tiny.read_jsonl(flags["output"])
    assert (least["missing"], least["logits"][1]) == ([1], math.log(0.2))
    assert math.exp(rest["logits"][2]) == pytest.approx(0.01, abs=2e-4)
    assert none["logits"] is None and "no option" in none["skipped"]
    result = catto("evaluate", predictions=flags["output"], report=tmp_path / "r.html", resamples=0)
    assert (result["n"], result["missing_options"], result["skipped"]) == (5, 2, 1)
    page = (tmp_path / "r.html").read_text()
    shown = dict(
        zip(
            *(re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", page)[:4] for tag in ("th", "td")),
            strict=True,
        )
    )
    assert shown["Options missing"] == "2" and "hold an upper bound in its place" in page


def test_passing_failures_are_retried(catto, server, flags):
    faults = [failure(429), failure(503), None]
    server.answer = lambda _: faults.pop() if faults else chat_reply(PROBS)
    assert catto("score", concurrency=1, **flags)["skipped"] == 0
    assert len(server.requests) == 6 + 3


def test_as_many_requests_are_in_flight_as_asked_and_no_more(catto, server, flags):
    room, together = threading.Semaphore(3), threading.Barrier(3, timeout=20)

    def answer(_):
        if not room.acquire(blocking=False):
            return failure(401)
        together.wait()
        room.release()
        return chat_reply(PROBS)

    server.answer = answer
    assert catto("score", concurrency=3, max_retries=0, **flags)["rows"] == 6


def test_a_stopped_run_asks_only_for_the_rest(catto, server, flags):
    server.answer = lambda request: chat_reply(PROBS) if number(request) < 4 else failure(500)
    assert "4 replies are kept" in catto.refusal("score", concurrency=1, max_retries=1, **flags)
    assert not flags["output"].exists()
    journal = flags["output"].with_suffix(".jsonl.journal")
    journal.write_bytes(journal.read_bytes()[:-9])  # As a kill during the last write leaves it.

    server.requests, server.answer = [], lambda _: chat_reply(PROBS)
    catto("score", **flags)
    assert sorted(map(number, server.requests)) == [3, 4, 5]
    assert len({str(line["logits"]) for line in tiny.read_jsonl(flags["output"])}) == 1


def test_another_models_replies_are_not_reused(catto, server, flags):
    server.answer = lambda request: chat_reply(PROBS) if number(request) < 4 else failure(401)
    catto.refusal("score", concurrency=1, **flags)
    server.requests, server.answer = [], lambda _: chat_reply(PROBS)
    catto("score", **flags | {"model": "other"})
    assert len(server.requests) == 6


def test_a_refused_row_is_kept_with_its_reason_and_without_the_key(catto, server, flags):
    too_long = failure(400, f"too long for {KEY}")
    server.answer = lambda request: too_long if number(request) == 0 else chat_reply(PROBS)
    assert catto("score", concurrency=1, **flags)["skipped"] == 1
    assert tiny.read_jsonl(flags["output"])[0]["skipped"] == "HTTP 400, too long for [key]"
    assert KEY not in catto.log
    server.requests, server.answer = [], lambda _: chat_reply(PROBS)
    assert catto("score", **flags)["skipped"] == 0 and len(server.requests) == 1


def test_yes_in_any_case_and_a_stand_in_for_no(catto, server, flags, file):
    status, reply = chat_reply({"yes": 0.9, " Yes": 0.05, "No": 0.01})
    reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"][2]["logprob"] = -9999.0
    server.answer = lambda _: (status, reply)
    data = file([{"question": "Q", "answer": "Paris"}])
    catto("score", answer_by="yes_no", keep="answer", **flags | {"data": data})
    (line,) = tiny.read_jsonl(flags["output"])
    assert np.exp(line["logits"]).tolist() == pytest.approx([0.05, 0.95])
    assert (line["missing"], line["label"]) == ([0], None)


@pytest.mark.parametrize(
    ("answer", "named"),
    [
        (failure(401, f"Wrong key {KEY}"), "Wrong key [key]. Check the key in OPENAI_API_KEY"),
        (failure(404), "Check --model"),
        (failure(429), "Lower --concurrency"),
        (failure(400, "logprobs is not supported"), "No request was accepted: HTTP 400, logprobs"),
        ((200, {"choices": [{"message": {"content": "A"}}]}), "no top log-probabilities"),
        (failure(200, "no credit"), "no credit"),
        (chat_reply({"The": 0.9}), "No row could be scored"),
        ((200, b"<html>"), "not a JSON object"),
        (None, "No reply from the endpoint"),
    ],
)
def test_a_lasting_failure_gets_one_message(catto, server, flags, answer, named):
    server.answer = lambda _: answer
    assert named in catto.refusal("score", max_retries=0, **flags)


@pytest.mark.parametrize(
    "fault",
    [
        (200, b"<html>Wait</html>"),
        (403, b"<!DOCTYPE html>"),
        (200, b'{"choices": ['),
        failure(200, "overloaded"),
        (200, {"choices": [{"finish_reason": "error"}]}),
    ],
)
def test_a_gateways_passing_failure_is_retried(catto, server, flags, fault):
    faults = [fault]
    server.answer = lambda _: faults.pop() if faults else chat_reply(PROBS)
    assert catto("score", concurrency=1, **flags)["skipped"] == 0
    assert len(server.requests) == 6 + 1


def test_a_thinking_models_first_token_is_not_scored(catto, server, flags):
    apart = chat_reply({"Okay": 0.9, "A": 0.06})
    apart[1]["choices"][0]["message"] = {"content": None, "reasoning_content": "Okay"}
    replies = [
        chat_reply({"<think>": 0.99, "A": 1e-9}),
        apart,
        chat_reply({"So": 0.999, "A": 1e-5}),
    ]
    server.answer = lambda request: [*replies, *[chat_reply(PROBS)] * 3][number(request)]
    assert catto("score", **flags)["skipped"] == 2
    assert all("thought" in line["skipped"] for line in tiny.read_jsonl(flags["output"])[:2])
    assert "In 1 request(s) the options hold under 5%" in catto.log


def test_the_judges_thoughts_are_neither_claims_nor_verdicts(server, tmp_path):
    def answer(request):
        asked = request["messages"][0]["content"]
        assert "Maybe" not in asked
        final = "Ada wrote. | Ada wrote" if asked.startswith("Split") else "Yes"
        return written((f"No, let me see.\n</think>\n{final}", 0.5))

    server.answer = answer
    text = "<think>Maybe Ada wrote.</think>Ada wrote."
    long = LongAnswer(OpenQuestion(0, "", ""), text, None, "")
    options = ClaimsSettings(
        model="m", data="d", output_dir="o", base_url=server.url, judge_model="j"
    )
    for step in (extract_claims, judge_claims):
        step([long], options, Store(tmp_path))
    assert long.claims == [Claim("Ada wrote.", "Ada wrote", True)]
    assert find_span(text, long.claims[0])[0] == text.rindex("Ada")


RANKED = [("A", 0.6), ("B", 0.1), ("x", 0.1), ("B", 0.05), ("C", 0.03), ("A", 0.002)]
RANKED += [(f"w{i}", 0.001 - i * 1e-5) for i in range(30)]


def keyed(request, drawn):
    """As vLLM: the token that it wrote, and then the top ones, in a dict by their text."""
    count = request.get("top_logprobs") or request["logprobs"]
    written = drawn if request["temperature"] else 0
    ranks = dict.fromkeys([written, *range(count)])
    top = {RANKED[rank][0]: np.log(RANKED[rank][1]) for rank in ranks}
    text, p = RANKED[written]
    if "messages" in request:  # As SGLang.
        status, reply = chat_reply({text: np.exp(logp) for text, logp in top.items()})
        return status, {"choices": [reply["choices"][0] | {"matched_stop": None}]}
    listed = {"tokens": [text], "token_logprobs": [np.log(p)], "top_logprobs": [top]}
    return 200, {"choices": [{"text": text, "logprobs": listed}]}


@pytest.mark.parametrize(("plain", "drawn"), [(True, 0), (True, 5), (True, 30), (False, 0)])
def test_tokens_that_share_a_text_add_up_though_one_overwrites_the_other(
    catto, server, flags, plain, drawn
):
    server.answer = lambda request: keyed(request, drawn)
    catto("score", plain=plain, **flags)
    for line in tiny.read_jsonl(flags["output"]):
        assert np.exp(line["logits"]).tolist() == pytest.approx([0.602, 0.15, 0.03])
    assert len(server.requests) == 6 * (1 + 6)  # The last option's token is the sixth.


def test_an_overwritten_option_that_cannot_be_found_again_is_not_scored(catto, server, flags):
    server.answer = lambda request: keyed(
        request | {"logprobs": 20 if request["prompt"][0] == "0" else 5, "temperature": 1}, 1
    )
    catto("score", plain=True, **flags)
    first, second, *_ = tiny.read_jsonl(flags["output"])
    assert "two tokens under one text" in first["skipped"]
    assert np.exp(second["logits"]).tolist() == pytest.approx([0.6, 0.15, 0.03])


@pytest.mark.parametrize("space", "▁Ġ")
def test_a_vocabularys_own_spelling_of_a_space_is_read(catto, server, flags, space):
    server.answer = lambda _: chat_reply({f"{space}A": 0.7, f"{space}B": 0.2, "A": 0.05, "C": 0.01})
    catto("score", **flags)
    logits = tiny.read_jsonl(flags["output"])[0]["logits"]
    assert np.exp(logits).tolist() == pytest.approx([0.75, 0.2, 0.01])
