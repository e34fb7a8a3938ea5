"""Every text in a row reaches the model, is known not to be for it, or stops the command."""

import csv
import re

import pytest

from catto_jax.benchmarks import read_set
from catto_jax.data.readers.open_questions import read_open_questions
from catto_jax.data.readers.sources import read_records
from catto_jax.data.readers.storage import InMemory
from catto_jax.data.records import Request, prompt_identity
from catto_jax.data.streaming import StreamedRecords
from catto_jax.inference.scoring import ToScore
from catto_jax.options import DataOptions, ScoreOptions
from catto_jax.runtime.errors import UserError

TEXT = "The mill turns only when the pond is full."
QUESTION = {"question": "When?", "choices": ["dry", "full"], "answer": "B"}
SIDES = {"chosen": "Then.", "rejected": "Never."}


def turn(role, content):
    return {"role": role, "content": content}


CHATS = {name: [turn("user", "When?"), turn("assistant", reply)] for name, reply in SIDES.items()}
# For each kind of row: the row, its reader and its flags.
KINDS = {
    "letter": (QUESTION, read_records, {}),
    "text": (QUESTION, read_records, {"answer_by": "text"}),
    "yes_no": (QUESTION, read_records, {"answer_by": "yes_no"}),
    "template": (QUESTION, read_records, {"question_template": "Q: {question}\n{choices}"}),
    "no question": (
        {"word": "x", "choices": [*"ab"]},
        read_records,
        {"question_template": "{word}"},
    ),
    "own prompt": ({"prompt": "When?", "choices": [*"ab"]}, read_records, {}),
    "open": ({"question": "When?", "answer": "full"}, read_open_questions, {}),
    "with a system": (QUESTION | {"system": "Brief."}, read_open_questions, {}),
    "plain pair": ({"prompt": "When?", **SIDES}, read_records, {}),
    "request": ({"instruction": "When?", **SIDES}, read_records, {}),
    "chats": (CHATS, read_records, {}),
    "one response": ({"messages": CHATS["chosen"]}, read_records, {}),
}


@pytest.fixture(params=KINDS)
def prompt_with(request):
    row, read, flags = KINDS[request.param]

    def prompt(fields, columns=""):
        (record,) = read(InMemory("rows", [row | fields]), DataOptions(columns=columns, **flags))
        return repr(record.prompt)

    return prompt


def one(row, **flags):
    return read_records(InMemory("rows", [row]), DataOptions(**flags))[0]


def test_a_passage_reaches_the_prompt_once(prompt_with):
    for name in ("passage", "Article", "story", "input", "context", "paragraph", "document"):
        assert prompt_with({name: TEXT}).count(TEXT) == 1
        assert prompt_with({name: TEXT}, f"ignore={name}") == prompt_with({})
    assert prompt_with({"passage": TEXT, "context": TEXT}).count(TEXT) == 1
    assert prompt_with({"passages": [TEXT, "Tea."]}).count(f"{TEXT}\\nTea.") == 1
    assert prompt_with({"passage": "", "input": None, "article": 1207}) == prompt_with({})


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"notes": TEXT}, "notes"),
        ({"text": TEXT}, "text"),
        ({"hypothesis": "It is full."}, "hypothesis"),
        ({"sentence2": "Mills turn"}, "sentence2"),
        ({"gold_passage": TEXT}, "gold_passage"),
        ({"source": TEXT}, "source"),
        ({"clue": "池の水がいっぱいの時だけ回る"}, "clue"),
        ({"found": [{"rank": 1, "body": TEXT}]}, "found.body"),
        ({"context": {"sentences": [TEXT]}}, "context.sentences"),
        ({"context": "Tea.", "notes": TEXT}, "notes"),
    ],
)
def test_text_that_is_not_understood_stops_with_flags_that_work(prompt_with, fields, path):
    with pytest.raises(UserError, match=f"row 1: the field '{path}' holds text") as stop:
        prompt_with(fields)
    use, ignore = re.findall("--columns '(.*?)'", str(stop.value))
    (quoted,) = re.findall(r"shown \('(.*)'\)", str(stop.value))
    assert quoted in prompt_with(fields, use)
    assert quoted not in prompt_with(fields, ignore)


def test_labels_and_the_answers_side_pass_and_are_not_shown(prompt_with):
    labels = {"subject": "the history of water mills in Wales", "exam": "Spring paper 2", "year": 4}
    labels |= {"model_a": "mill 3 (large, tuned, June)", "title": "Who Turns the Mill?"}
    answering = ("support", "explanation", "solution", "reply", "rationale", "gold_answer")
    fields = labels | dict.fromkeys(answering, TEXT) | {"metadata": {"note": TEXT}}
    assert prompt_with(fields) == prompt_with({})


def test_where_a_passage_and_an_input_go():
    row = QUESTION | {"passage": "P.", "input": "7"}
    assert one(row, answer_by="text").prompt == Request("P.\nWhen?\n\n7")
    assert one(row, question_template="{input}|{question}|{passage}").prompt.text == "7|When?|P."
    assert one({"prompt": "It is", "input": "7", **SIDES}).prompt == "7\nIt is"
    assert one({"prompt": "Halve 70:", "input": "70", **SIDES}).prompt == "Halve 70:"
    assert one({"prompt": "Halve 70:", "input": "7", **SIDES}).prompt == "7\nHalve 70:"


@pytest.mark.parametrize("name", ["query", "context", "input"])
def test_a_row_with_no_other_request_is_asked_by_that_field(name):
    assert one({name: "When?", **SIDES}).prompt == Request("When?")
    assert one({name: CHATS["chosen"][:1], **SIDES}).prompt == CHATS["chosen"][:1]


def test_a_field_that_columns_makes_the_answer_is_no_passage():
    row = {"question": "When?", "choices": ["dry", "full"], "input": "full"}
    assert one(row, columns="answer=input", answer_by="text").prompt == Request("When?")
    row = {"instruction": "When?", "passage": TEXT, "rejected": "Never."}
    assert one(row, columns="chosen=passage").prompt == Request("When?")


def test_a_prompt_that_columns_makes_the_question_gets_its_options():
    row = {"prompt": "When?", "choices": ["dry", "full"]}
    assert one(row, columns="question=prompt").prompt == one(QUESTION).prompt


def test_alpacas_rendering_of_a_row_passes():
    row = {"instruction": "When?", "output": "Then.", "text": "Do this task. When? Reply: Then."}
    assert one(row).prompt == Request("When?")


def test_only_some_rows_need_have_the_field_for_the_context():
    rows = InMemory("rows", [QUESTION, QUESTION | {"notes": TEXT}])
    found = read_records(rows, DataOptions(columns="context=notes,ignore=a,ignore=b"))
    assert [TEXT in each.prompt.text for each in found] == [False, True]


def test_a_tables_unnamed_text_column_stops(tmp_path):
    with (path := tmp_path / "q.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([["no", "When?", TEXT], ["yes", "Why?", TEXT]])
    flags = {"choices": "no,yes", "answer_by": "text"}
    with pytest.raises(UserError, match="line 1: the field '3'"):
        read_records(str(path), DataOptions(columns="answer=1,question=2", **flags))
    found = read_records(str(path), DataOptions(columns="answer=1,question=2,ignore=3", **flags))
    assert found[0].prompt == Request("When?")


@pytest.mark.parametrize("columns", ["", "ignore=notes"])
def test_a_kept_field_passes_and_a_shot_has_its_passage(columns):
    row = QUESTION | {"notes": TEXT}
    options = ScoreOptions(keep=("notes",), columns=columns, shots=1, shot_data="shots")
    shots = InMemory("shots", [row | {"story": "Once."}])
    content = ToScore.read(InMemory("rows", [row]), shots, options)
    assert content.kept == [{"notes": TEXT}] and TEXT not in repr(content.records)
    assert content.records[0].prompt.shots[0][0].startswith("Once.\nWhen?")


def test_evaluation_sets_and_streamed_pairs_are_read_alike(file):
    path = str(file([{"prompt": "When?", "notes": TEXT, **SIDES}]))
    with pytest.raises(UserError, match="The set 'dev'.*'notes'"):
        read_set("dev", path)
    with pytest.raises(UserError, match="line 1: the field 'notes'"):
        StreamedRecords.of(path, DataOptions(), 1).check(None)
    for columns, prompt in {"context=notes": f"{TEXT}\nWhen?", "ignore=notes": "When?"}.items():
        assert read_set("dev", path, {"columns": columns}).content.records[0].prompt == prompt
        assert StreamedRecords.of(path, DataOptions(columns=columns), 1)[0].prompt == prompt


def test_a_question_is_known_again_with_its_options_reordered():
    reordered, other = QUESTION | {"choices": ["full", "dry"]}, QUESTION | {"choices": [*"ab"]}
    for flags in ({}, {"answer_by": "text"}, {"question_template": "{question} Pick: {choices}"}):
        first, *rest = (prompt_identity(one(x, **flags)) for x in (QUESTION, reordered, other))
        assert [each == first for each in rest] == [True, False]


def test_plain_is_refused_where_it_cannot_hold():
    rows = InMemory("rows", [QUESTION | {"system": "Brief."}])
    with pytest.raises(UserError, match="row 1: .*need the chat template"):
        ToScore.read(rows, "", ScoreOptions(plain=True)).askings()


@pytest.mark.parametrize(
    "name",
    [
        *("graded_replies/mmlu_pro.jsonl", "graded_replies/triviaqa.jsonl"),
        *("sampled_answers/llama2_7b_triviaqa.jsonl", "simpleqa/simple_qa_test_set.csv"),
        *("protoqa/dev.crowdsourced.jsonl", "litcab/factuality_prompt/test.jsonl"),
    ],
)
def test_public_files_with_further_fields_need_no_flag(shared_data, name):
    assert len(read_open_questions(str(shared_data / name), DataOptions())) > 50
