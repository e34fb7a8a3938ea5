"""Every text in a row reaches the model, is known not to be for it, or stops the command."""

import ast
import csv
import re
import shlex

import pytest

from catto_jax.cli.flags import spelled
from catto_jax.data.readers.open_questions import read_open_questions
from catto_jax.data.readers.sources import read_records
from catto_jax.data.readers.storage import InMemory
from catto_jax.data.records import Request, prompt_identity
from catto_jax.data.settings import DataSettings
from catto_jax.data.streaming import StreamedRecords
from catto_jax.inference.scoring import RowsToScore
from catto_jax.inference.sets import read_set
from catto_jax.inference.settings import ScoreSettings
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
        (record,) = read(InMemory("rows", [row | fields]), DataSettings(columns=columns, **flags))
        return repr(record.prompt)

    return prompt


def one(row, **flags):
    return read_records(InMemory("rows", [row]), DataSettings(**flags))[0]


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
        ({"found": [{"is_gold": 1, "body": TEXT}]}, "found.body"),
        ({"found": [[{"body": TEXT}], []]}, "found"),
        ({"context": {"sentences": [[TEXT]], "answer": "full"}}, "context.sentences"),
        ({"context": {"Ann": "30 years", "is_older": True}}, "context.ann"),
        ({"table": [["name", "age"], ["Ann", 30]]}, "table"),
        ({"code": "print(1+2)"}, "code"),
        ({"text": "Utterly dreadful"}, "text"),
        ({"student_answer": TEXT}, "student_answer"),
        ({"program_output": "Killed"}, "program_output"),
        ({"context": "Tea.", "notes": TEXT}, "notes"),
    ],
)
def test_text_that_is_not_understood_stops_with_flags_that_work(prompt_with, fields, path):
    with pytest.raises(UserError, match=f"row 1: the field '{path}' holds text") as stop:
        prompt_with(fields)
    use, ignore = re.findall("`columns='(.*?)'`", str(stop.value))
    (quoted,) = re.findall(r"shown \('(.*)'\)", str(stop.value))
    assert quoted in prompt_with(fields, use)
    assert quoted not in prompt_with(fields, ignore)


def test_labels_and_the_answers_side_pass_and_are_not_shown(prompt_with):
    labels = {"subject": "the history of water mills in Wales", "exam": "Spring paper 2", "year": 4}
    labels |= {"kind": "easy", "note": "checked twice", "code": "en", "label_text": "full"}
    labels |= {"model_a": "mill 3 (large, tuned, June)", "title": "Who Turns the Mill?"}
    answering = ("support", "explanation", "solution", "reply", "rationale", "gold_answer")
    fields = labels | dict.fromkeys(answering, TEXT) | {"metadata": {"note": TEXT}}
    assert prompt_with(fields) == prompt_with({})


def test_where_a_passage_and_an_input_go():
    row = QUESTION | {"passage": "P.", "input": "7"}
    assert one(row, answer_by="text").prompt == Request("P.\nWhen?\n\n7")
    assert one(row, question_template="{input}|{question}|{passage}").prompt.text == "7|When?|P."
    assert one({"prompt": "It is", "input": "7", **SIDES}).prompt == "7\nIt is"
    assert one({"prompt": "Halve: 70", "input": "70", **SIDES}).prompt == "Halve: 70"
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
    found = read_records(rows, DataSettings(columns="context=notes,ignore=a,ignore=b"))
    assert [TEXT in each.prompt.text for each in found] == [False, True]


def test_a_tables_unnamed_text_column_stops(tmp_path):
    with (path := tmp_path / "q.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([["no", "When?", TEXT], ["yes", "Why?", TEXT]])
    flags = {"choices": "no,yes", "answer_by": "text"}
    with pytest.raises(UserError, match="line 1: the field '3'"):
        read_records(str(path), DataSettings(columns="answer=1,question=2", **flags))
    found = read_records(str(path), DataSettings(columns="answer=1,question=2,ignore=3", **flags))
    assert found[0].prompt == Request("When?")


@pytest.mark.parametrize("columns", ["", "ignore=notes"])
def test_a_kept_field_passes_and_a_shot_has_its_passage(columns):
    row = QUESTION | {"notes": TEXT}
    shots = {"shots": 1, "shot_data": [row | {"story": "Once."}]}
    content = RowsToScore.read(ScoreSettings(data=[row], keep="notes", columns=columns, **shots))
    assert content.kept == [{"notes": TEXT}] and TEXT not in repr(content.records)
    assert content.records[0].prompt.shots[0][0].startswith("Once.\nWhen?")


def test_evaluation_sets_and_streamed_pairs_are_read_alike(file):
    path = str(file([{"prompt": "When?", "notes": TEXT, **SIDES}]))
    with pytest.raises(UserError, match="The set 'dev'.*'notes'"):
        read_set("dev", path)
    with pytest.raises(UserError, match="line 1: the field 'notes'"):
        StreamedRecords.of(path, DataSettings(), 1).check()
    for columns, prompt in {"context=notes": f"{TEXT}\nWhen?", "ignore=notes": "When?"}.items():
        assert read_set("dev", path, {"columns": columns}).content.records[0].prompt == prompt
        assert StreamedRecords.of(path, DataSettings(columns=columns), 1)[0].prompt == prompt


def test_a_question_is_known_again_with_its_options_reordered():
    reordered, other = QUESTION | {"choices": ["full", "dry"]}, QUESTION | {"choices": [*"ab"]}
    for flags in ({}, {"answer_by": "text"}, {"question_template": "{question} Pick: {choices}"}):
        first, *rest = (prompt_identity(one(x, **flags)) for x in (QUESTION, reordered, other))
        assert [each == first for each in rest] == [True, False]


def test_plain_is_refused_where_it_cannot_hold():
    rows = InMemory("rows", [QUESTION | {"system": "Brief."}])
    with pytest.raises(UserError, match="row 1: .*need the chat template"):
        RowsToScore.read(ScoreSettings(data=rows, plain=True)).askings()


@pytest.mark.parametrize(
    "name",
    [
        *("graded_replies/mmlu_pro.jsonl", "graded_replies/triviaqa.jsonl"),
        *("sampled_answers/llama2_7b_triviaqa.jsonl", "simpleqa/simple_qa_test_set.csv"),
        *("protoqa/dev.crowdsourced.jsonl", "litcab/factuality_prompt/test.jsonl"),
    ],
)
def test_public_files_with_further_fields_need_no_flag(shared_data, name):
    assert len(read_open_questions(str(shared_data / name), DataSettings())) > 50


def many(rows, **flags):
    return read_records(InMemory("rows", rows), DataSettings(**flags))


@pytest.mark.parametrize(
    ("request_", "text", "is_copy"),
    [
        ("Add 2 to this number.", "2", False),
        ("Multiply this number by 2.", "2", False),
        ("Double it.\nA. 2\nB. 4", "2", False),
        ("A dog runs in the park", "A dog runs", False),
        ("Some say the old brown dog runs .", "the old brown dog runs .", False),
        ("Double this number: 2", "2", True),
        ("Put 'cat' into French.", "cat", True),
        ("<p>A dog runs</p> Who runs?", "A dog runs", True),
        ("Premise: A dog runs Hypothesis: It moves", "A dog runs", True),
        (f"Read this. {TEXT} When?", TEXT, True),
        (f"Passage:\n{TEXT.replace(' ', '  ')}\nWhen?", TEXT, True),
        (f"Given that {TEXT} {TEXT} say when.", f"{TEXT} {TEXT}", True),
    ],
)
def test_a_passage_is_left_out_only_if_the_prompt_has_a_copy(file, request_, text, is_copy):
    row = {"question": request_, "input": text}
    wanted = Request(request_ if is_copy else f"{request_}\n\n{text}")
    assert one(row | {"choices": [*"ab"]}, answer_by="text").prompt == wanted
    path = str(file([row | SIDES]))
    assert read_records(path, DataSettings())[0].prompt == wanted
    assert StreamedRecords.of(path, DataSettings(), 1)[0].prompt == wanted
    plain = one({"prompt": request_, "context": text, **SIDES}).prompt
    assert plain == (request_ if is_copy else f"{text}\n{request_}")


@pytest.mark.parametrize("hypothesis", ["A dog runs ?", "A dog runs ? Yes"])
def test_a_premise_is_shown_though_the_hypothesis_repeats_it(hypothesis):
    row = {"premise": "A dog runs ?", "hypothesis": hypothesis, "choices": [*"ab"]}
    for flags in ({"columns": "question=hypothesis"}, {"question_template": "{hypothesis}"}):
        assert one(row, answer_by="text", **flags).prompt.text == f"A dog runs ?\n{hypothesis}"


def test_every_premise_of_mnli_is_shown(shared_data):
    flags = {"choices": "entailment,neutral,contradiction", "answer_by": "text"}
    for path in (shared_data / "mnli").glob("*.tsv"):
        options = DataSettings(columns="answer=1,premise=2,question=3", **flags)
        assert all("\n" in each.prompt.text for each in read_records(str(path), options))


@pytest.mark.parametrize(
    ("context", "shown"),
    [
        ({"Ann": "30 years", "Bob": 41}, "Ann: 30 years\nBob: 41"),
        ([["name", "age"], ["Ann", 30]], "name | age\nAnn | 30"),
        ([["Mill", ["It turns.", " It is old."]]], "Mill | It turns. It is old."),
        (
            {"title": ["Mill", "Pond"], "sentences": [["It turns.", " It is old."], ["Full."]]},
            "title: Mill | sentences: It turns. It is old.\ntitle: Pond | sentences: Full.",
        ),
    ],
)
def test_lists_and_mappings_are_shown_as_plain_text(tmp_path, context, shown):
    wanted = Request(f"{shown}\nWhen?")
    assert one(QUESTION | {"context": context}, answer_by="text").prompt == wanted
    assert one(QUESTION | {"x": context}, question_template="{x}\n{question}").prompt == wanted
    row = QUESTION | {"x": {"y": context}, "z": "Tea."}
    assert one(row, columns="context=x.y", answer_by="text").prompt == wanted
    joined = one(row, columns="context=z+x.y", answer_by="text").prompt.text
    assert joined.replace(" | ", "\n") == f"Tea.\n{wanted.text}".replace(" | ", "\n")
    assert one({"instruction": "When?", "input": context, **SIDES}).prompt.text.endswith(shown)
    with (path := tmp_path / "q.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([["question", "context"], ["When?", context]])
    assert read_open_questions(str(path), DataSettings())[0].prompt == wanted


def test_a_passages_part_that_tells_the_answer_is_never_shown():
    row = {"input": {"ask": "When?", "key": "full"}, "choices": ["dry", "full"]}
    found = one(row, columns="question=input.ask,answer=input.key", answer_by="text")
    assert found.prompt == Request("When?")
    with pytest.raises(UserError, match="'context=context.YOUR_FIELD'"):
        one(QUESTION | {"context": [{"answer": "full"}]}, question_template="{context}{question}")


@pytest.mark.parametrize("base", [QUESTION, {"prompt": "When?", **SIDES}])
def test_a_few_words_that_differ_in_every_row_are_content_unless_an_id(file, base):
    labels = [
        {"key": f"q-{i}", "seen": f"2020-01-0{i} 12:00", "kind": "ab"[i % 2]} for i in range(9)
    ]
    assert len(many([base | each for each in labels])) == 9
    rows = [base | {"age": f"{i} years"} for i in range(9)]
    with pytest.raises(UserError, match="row 1: the field 'age'"):
        many(rows)
    if "chosen" in base:
        with pytest.raises(UserError, match="line 1: the field 'age'"):
            StreamedRecords.of(str(file(rows)), DataSettings(), 1).check()


def test_a_response_stops_only_where_the_questions_are_about_it():
    asking = QUESTION | {"question": "Is the response below helpful?", "response": TEXT}
    with pytest.raises(UserError, match="the field 'response'"):
        one(asking)
    assert one(asking, columns="context=response").prompt.text.startswith(TEXT)
    found = many([asking, *[QUESTION | {"response": TEXT}] * 2])
    assert TEXT not in repr(found)


def test_one_remedy_ignores_all_unknown_fields_and_keeps_the_columns_given():
    row = {"ask": "When?", "choices": [*"ab"], "old": TEXT}
    rows = [row | {"notes": TEXT, "writer's view": TEXT}, row | {"late": TEXT}]
    with pytest.raises(UserError, match="fields 'notes', \"writer's_view\", 'late' hold") as stop:
        many(rows, columns="question=ask,ignore=old")
    (in_python,) = re.findall("leave it out, `columns=(.+?)`", str(stop.value))
    (in_shell,) = re.findall(r"leave it out, --columns=(\S+)\.", spelled(str(stop.value)))
    assert shlex.split(in_shell) == [columns := ast.literal_eval(in_python)]
    found = many(rows, columns=columns, answer_by="text")
    assert [each.prompt for each in found] == [Request("When?")] * 2


def test_public_sets_notes_pass():
    names = ("labelling_prompt", "generation_prompt", "o_aliases", "metamap_phrases", "fact2")
    assert one(QUESTION | dict.fromkeys(names, TEXT)).prompt == one(QUESTION).prompt
    assert one({"prompt": "When?", "constraints": [TEXT], **SIDES}).prompt == "When?"
    with pytest.raises(UserError, match="'constraints'"):
        one(QUESTION | {"constraints": [TEXT]})


@pytest.mark.parametrize("name", ["instruction", "prompt"])
def test_a_wholly_empty_column_of_prompts_is_refused(name):
    with pytest.raises(UserError, match=f"row 1: '{name}' is empty"):
        many([{name: "", **SIDES}] * 2)
    assert len(many([{name: "", **SIDES}, {name: "When?", **SIDES}])) == 2
