import json
import math

import numpy as np
import pandas
import pytest

import catto_jax
from catto_jax.predictions import reading as prediction_files
from catto_jax.predictions.arrays import match
from catto_jax.runtime.errors import UserError

import tiny


@pytest.fixture
def read(tmp_path):
    def predictions(content, name="p.jsonl", columns="", **more):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_text(text, encoding="utf-8")
        return prediction_files.read_predictions(str(tmp_path / name), columns, **more)

    return predictions


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ('id,probs,label\na,"[0.2, 0.8]",1\nb,"[0.5, 0.25, 0.25]",2', ""),
        (
            "\ufeffRun\r\n\r\nID;Prob_A;Prob_B;Prob_C;Answer\r\na;0,2;0,8;;b\r\nb;0,5;0,25;0,25;C",
            "",
        ),
        (",id,p2,p0,p1,label\n0,a,,0.2,0.8,1.0\n1,b,0.25,0.5,0.25,2.0\n", ""),
        ("id,p0,p1,p2,label\na,2e-01,8e-01,,1.000000e+00\nb,.5,.25,.25,2E+00", ""),
        ("k,cat,dog,fox,y\na,.2,.8,,Dog\nb,.5,.25,.25,fox", "id=k,probs=cat+dog+fox,label=y"),
        ("id,prob_1,prob_2,prob_3,label\na,.2,.8,,2\nb,.5,.25,.25,3", ""),
        (",0,1,2,id,label\n0,.2,.8,,a,1\n1,.5,.25,.25,b,2", "probs=0+1+2"),
        ("a\t1\t0.2\t0.8\t\nb\t2\t0.5\t0.25\t0.25\n", "id=1,label=2,probs=3+4+5"),
    ],
)
def test_tables_in_any_layout(read, text, columns):
    found = read(text, "p.csv", columns)
    assert (found.ids.tolist(), found.labels.tolist()) == (["a", "b"], [1, 2])
    np.testing.assert_allclose(np.exp(found.log_probs()), [[0.2, 0.8, 0], [0.5, 0.25, 0.25]])


@pytest.mark.parametrize(
    ("first", "row", "named"),
    [
        ("confidence", {"confidence": 85, "correct": 1}, "not percentages"),
        ("confidence", {"confidence": "85%", "correct": 1}, "not a percentage"),
        ("confidence", {"confidence": "nan", "correct": 1}, "NaN"),
        ("confidence", {"confidence": 0.5, "correct": "maybe"}, "true or false"),
        ("confidence", {"probs": [0.5, 0.5]}, "Use one form"),
        ("probs", {"probs": [0.5, 0.3], "label": 0}, "sum to 0.8"),
        ("probs", {"probs": [60, 40], "label": 0}, "not percentages"),
        ("probs", {"probs": [1.5, -0.5], "label": 0}, "fractions from 0 to 1"),
        ("logits", {"logits": [math.nan, 1], "label": 0}, "NaN"),
        ("logits", {"logits": [None, 1], "label": 0}, "plain number"),
        ("logits", {"logits": [math.inf, 1], "label": 0}, "finite"),
        ("logits", {"logits": [0, 1], "label": 2}, "Count classes from 0"),
        ("logits", {"logits": [0, 1], "label": -1}, "Count classes from 0"),
        ("logits", {"logits": [0, 1], "label": 0.5}, "Count classes from 0"),
        ("logits", {"logits": [0, 1], "label": "1,000"}, "Count classes from 0"),
        ("logits", {"logits": [0] * 10_001}, "over the limit of 10,000"),
        ("logits", {"id": "7", "logits": [0, 1]}, "'7' is also that of .*line 1"),
        ("logits", {"logits": [2.0]}, "holds one class"),
        ("logits", {"logit_1": 0, "logit_0": 0, "logit_-1": 1}, "name your fields"),
        ("logits", {"chosen_logp": -1}, "Score questions"),
    ],
)
def test_a_bad_row_is_named(read, first, row, named):
    good = {"id": 7, first: 1 if first == "confidence" else [0, 1]}
    with pytest.raises(UserError, match=f"p.jsonl, line 2: .*{named}"):
        read([good, row])


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("confidence correct\n0.9 Correct\n0.25 Wrong\n", ""),
        ("My run\n\n id  Confidence   Correct \n  a    0,9  right\n  b   0,25  INCORRECT", ""),
        ('"confidence" "correct"\n"1" 0.9 "Correct"\n"2" 0.25 "Wrong"', ""),
        ('q p result\n"a b" 0.9 Correct\n"c, d" 0.25 Wrong', "confidence=p,correct=result"),
        ("Confidence Result\n0.9 Correct\n0.25 Wrong\n", ""),
        ("Correct 0.9\nWrong   0.25\n", "confidence=2,correct=1"),
        ("0,9 Correct\n0,25 Wrong\n", "confidence=1,correct=2"),
        ("Correct 0,9\nWrong 0,25\n", "confidence=2,correct=1"),
    ],
)
def test_a_table_separated_by_spaces(read, text, columns):
    found = read(text, "p.txt", columns)
    assert (found.values.tolist(), found.labels.tolist()) == ([0.9, 0.25], [1, 0])


@pytest.mark.parametrize(
    ("given", "wanted", "said"),
    [([1, 3], [0, 2], "counting from 1,"), ([1, 2], [1, 2], "no label is 0"), ("BC", [1, 2], "")],
)
def test_labels_that_count_from_one(read, caplog, given, wanted, said):
    assert read([{"logits": [0, 1, 2], "label": x} for x in given]).labels.tolist() == wanted
    assert said in caplog.text and bool(said) == bool(caplog.text)


def test_a_spreadsheets_minus_is_read_and_its_totals_are_not(read):
    table = "id,logit_a,logit_b,label\na,−1.5,２,０\n"
    assert read(table, "p.csv").values.tolist() == [[-1.5, 2]]
    with pytest.raises(UserError, match="line 3: 'Total' looks like a row of totals"):
        read(f"{table}Total,-1.5,2,0\n", "p.csv")


def test_columns_decide_the_form(read):
    row = {"logits": [5, 0], "label": 0, "cal": [0.6, 0.4], "said": 0.3, "ok": False}
    assert read([row], columns="probs=cal").outcomes().confidence == [0.6]
    assert read([row], columns="confidence=said,correct=ok").outcomes()[:2] == ([0.3], [0])


@pytest.mark.parametrize("fields", [{"correct": False}, {"label": None}])
def test_an_answer_that_may_be_the_models_own_is_no_label(read, fields):
    assert read([{"probs": [0.6, 0.4], "answer": "A"} | fields]).labels == [-1]


def test_labels_that_may_count_either_way_are_refused(read):
    with pytest.raises(UserError, match="no label shows whether"):
        read("prob_1,prob_2,prob_3,label\n.8,.1,.1,1\n.1,.8,.1,2", "p.csv")


def rows(*ids, **fields):
    return [{"id": id_, "logits": [0, id_], **fields} for id_ in ids]


def test_files_are_matched_by_id_and_a_skipped_row_leaves_both(read):
    skipped = {"id": 3, "logits": None, "skipped": "long"}
    first, second = match(read(rows(1, 3, 2)), read([*rows(2, 1), skipped], "b.jsonl"))
    assert first.values.tolist() == second.values.tolist() == [[0, 1], [0, 2]]
    assert first.skipped == ("3",)


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (rows(1), "p.jsonl, line 2: the id '2' is not in .*b.jsonl"),
        (rows(1, 2, 3), "b.jsonl, line 3: the id '3' is not in .*p.jsonl"),
        ([{"logits": [0, 1]}] * 2, "b.jsonl, line 1: no 'id'"),
        (rows(2, 1, label=1), "b.jsonl, line 2: its label .*p.jsonl, line 1"),
        (rows(1, 2, logits=[0, 1, 2]), "number of options"),
    ],
)
def test_files_that_do_not_match(read, other, named):
    with pytest.raises(UserError, match=named):
        match(read(rows(1, 2, label=0)), read(other, "b.jsonl"))


def sample(target, acc, doc_id=0, options=(" 7", " no", " so")):
    """A line as lm-evaluation-harness 0.4 writes it: numbers in responses are text."""
    calls = {f"gen_args_{i}": {"arg_0": "Q:", "arg_1": text} for i, text in enumerate(options)}
    responses = [[logp, "False"] for logp in ("-3.5", "-0.5", "-2.0")[: len(options)]]
    line = {"doc_id": doc_id, "doc": {"Topic": "t", "id": "x", "label": 9}, "target": target}
    return line | {"arguments": calls, "filtered_resps": responses, "acc": acc}


@pytest.mark.parametrize(
    ("line", "label"),
    [
        (sample("1", 1.0), 1),
        (sample("so", 0.0), 2),
        (sample("[2]", 0.0), 2),
        (sample([1], 1.0), 1),
        (sample(1.0, "1.0", doc_id=0.0), 1),
        (sample("['so']", 0.0), 2),
        (sample("7", 0.0), 0),
        (sample("is big.", 0.0, options=(" is big.", " is big.")), 0),
    ],
)
def test_a_harness_log(read, line, label):
    found = read([line], by="topic")
    assert (found.ids[0], found.labels[0], found.groups[0]) == ("0", label, "t")
    assert found.values[0, :2].tolist() == [-3.5, -0.5]


@pytest.mark.parametrize("form", ["named", "listed", "absent", "with a context"])
def test_the_requests_for_mutual_information_are_no_options(read, form):
    line = sample("1", 1.0) | {"acc_mutual_info": 0.0}
    calls = [(context, text) for context in ("Q:", "") for text in (" 7", " no", " so")]
    named = {f"gen_args_{i}": {"arg_0": a, "arg_1": b} for i, (a, b) in enumerate(calls)}
    prompted = [(context or "A:", text) for context, text in calls]
    forms = {"named": named, "listed": calls, "absent": None, "with a context": prompted}
    line["arguments"] = forms[form]
    line["filtered_resps"] += [["-9.0", "False"]] * 3
    assert read([line]).values.tolist() == [[-3.5, -0.5, -2.0]]


def test_other_lines_show_whether_a_target_is_an_index_or_a_text(read):
    # The model picks " 3". Of the first line, both readings fit acc=0.
    options = (" 2", " 3", " 0")
    first = sample("2", 0.0, 0, options)
    assert read([first, sample("3", 1.0, 1, options)]).labels.tolist() == [0, 1]
    assert read([first, sample("1", 1.0, 1, options)]).labels.tolist() == [2, 1]


def test_a_folder_of_harness_logs_keeps_its_tasks_apart(tmp_path):
    (tmp_path / "results_2026-01-02T03-04-05.6.json").write_text('{"results": {}}')
    for task in ("mmlu_law", "arc"):
        tiny.write_jsonl(tmp_path / f"samples_{task}_2026-01-02T03-04-05.6.jsonl", [sample("1", 1)])
    found = prediction_files.read_predictions(str(tmp_path), "", by="task")
    assert found.ids.tolist() == ["arc/0", "mmlu_law/0"]
    assert found.groups.tolist() == ["arc", "mmlu_law"]


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (sample("0", 0.37), "one right option"),
        (sample("[0, 1]", 1.0, options=(" a", " b")), "2 targets"),
        (sample("0", 1.0), "fits acc=1.0"),
        (sample("1", 1.0) | {"filtered_resps": ["42"]}, "multiple_choice"),
    ],
)
def test_harness_logs_that_cannot_be_read(read, line, named):
    with pytest.raises(UserError, match=f"line 1: .*{named}"):
        read([line])


@pytest.mark.parametrize(
    "prompt", ['User: "Sum", or 0.9?\nAnswer:', [{"role": "user", "content": "?"}]]
)
def test_a_generated_lines_question_and_prompt_are_only_carried_along(prompt, tmp_path):
    asked = {"question": "Total", "prompt": prompt, "text": "4", "answer": "4"}
    rows = [{"id": i, **asked, "confidence": 0.75, "correct": i > 0} for i in range(4)]
    pandas.DataFrame(rows).to_csv(tmp_path / "p.csv", index=False)
    for source in (rows, pandas.DataFrame(rows), tmp_path / "p.csv"):
        found = catto_jax.evaluate(source, resamples=0, by="question")
        assert (found["ece"], found["groups"]["Total"]["n"]) == (pytest.approx(0), 4)
    (line, *_) = catto_jax.decide(rows, resamples=0)
    assert line == rows[0] | {"decision": 1, "expected_loss": pytest.approx(0.25)}
