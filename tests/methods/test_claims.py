import math

import pytest

from catto_jax.predictions.claims import Claim, find_span, read_long_answers

import tiny
from endpoint import written

TEXT = "Dr. Ada Byron was born in 1815, in London. She wrote <b>notes</b>."


@pytest.mark.parametrize(
    ("claim", "words"),
    [
        (Claim("Ada wrote notes.", '"she wrote"'), "She wrote"),
        (Claim("She was born in London."), "born in 1815, in London"),
        (Claim("Dr. Byron was born.", "no such words"), "Dr. Ada Byron was born"),
        (Claim("Ada won a prize in Paris."), None),
        (Claim("Ada Byron liked cats."), None),
        (Claim("..."), None),
    ],
)
def test_spans(claim, words):
    span = find_span(TEXT, claim)
    assert (span and TEXT[slice(*span)]) == words


def test_a_claims_confidence_is_its_spans_and_none_is_made_up(catto, model, file, tmp_path):
    rows = [
        {"prompt": "Bio:", "text": "xy. 123.", "claims": ["123", "zz"], "correct": [1, "FALSE"]}
    ]
    given = {"model": model(), "dtype": "float32"}
    result = catto("claims", **given, data=file(rows), output_dir=tmp_path / "out")
    found, lost = tiny.read_jsonl(tmp_path / "out" / "claims.jsonl")
    assert (result["without_span"], result["n"], lost["confidence"]) == (1, 1, None)

    options = file([{"prompt": "Bio: xy. ", "choices": ["123", "4"]}], "q.jsonl")
    catto("score", **given, data=options, output=tmp_path / "s.jsonl", answer_by="text")
    (scored,) = tiny.read_jsonl(tmp_path / "s.jsonl")
    assert found["confidence"] == pytest.approx(math.exp(scored["logits"][0] / 3), rel=1e-4)


def test_an_endpoint_extracts_and_judges(catto, model, file, server, tmp_path):
    def answer(request):
        asked = request["messages"][0]["content"]
        if asked.startswith("Split"):
            return written(("Claims:\n1. Born in 1815 | in 1815\n- Wrote | She wrote\nLondon", 1))
        return written(
            ("**Yes**" if "1815" in asked else "No." if "Wrote" in asked else "Nobody knows", 1)
        )

    flags = {"model": model(), "data": file([{"bio": TEXT}]), "output_dir": tmp_path / "out"}
    assert "line 1: no 'claims'" in catto.refusal("claims", **flags)
    server.answer = answer
    result = catto("claims", **flags, base_url=server.url, judge_model="m")
    lines = tiny.read_jsonl(tmp_path / "out" / "claims.jsonl")
    wanted = [("in 1815", True), ("She wrote", False), ("London", None)]
    assert [(line["text"], line.get("correct")) for line in lines] == wanted
    page = (tmp_path / "out" / "report.html").read_text()
    assert result["not_judged"] == 1 and ')">in 1815</span>' in page and "<b>" not in page


def test_the_judged_biographies_are_read_as_they_are(shared_data):
    (path,) = (shared_data / "litcab" / "name_bio").glob("*.json")
    answers = read_long_answers(str(path), "")
    assert len(answers) == 183 and answers[0].claims[0].text.startswith("Kang Ji-hwan was born")
