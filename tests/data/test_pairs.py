import csv
import json

import numpy as np
import pytest

from catto_jax.data import examples
from catto_jax.data.packing import Shape, pack
from catto_jax.data.readers.sources import read_records
from catto_jax.data.readers.storage import InMemory
from catto_jax.data.settings import DataSettings
from catto_jax.data.tokens import Encoder
from catto_jax.models.hub import load_tokenizer
from catto_jax.runtime.errors import UserError
from catto_jax.store import NO_STORE

import tiny


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


BRIEF, TOLD, NOTED = turn("system", "Brief."), turn("user", "I am Al."), turn("assistant", "Noted.")
ASK, YES, NO = turn("user", "Who?"), turn("assistant", "Al."), turn("assistant", "No.")
CALL = turn("assistant", None, tool_calls=[{"function": {"name": "who", "arguments": {}}}])
RESULT = turn("tool", "Al, 42")
ORDINARY = {"prompt": [ASK], "chosen": [YES], "rejected": [NO]}
REPLIES = {"chosen": "Al.", "rejected": "No."}
WITH_CALLS = tiny.TEMPLATE.replace(
    "</s>", "{% for c in m.tool_calls or [] %}call {{ c.function.name }}{% endfor %}</s>"
)
# As Qwen 3's does, it writes the last turn in another way than earlier ones.
THINKING = WITH_CALLS.replace(
    "{{ m.content }}",
    "{% if loop.last and m.role == 'assistant' %}<think>{% endif %}{{ m.content }}",
).replace("call {{", "a call of the tool named {{")
ALTERNATING = (
    "{% for m in messages if m.role == 'tool' %}{{ raise_exception('no') }}{% endfor %}"
    + tiny.TEMPLATE
)


def read(*rows, **options):
    return read_records(InMemory("rows", rows), DataSettings(**options))


@pytest.fixture
def usable(tmp_path):
    def prepare(*rows, template=tiny.TEMPLATE, limit=1000):
        tiny.write_tokenizer(tmp_path, template)
        encoder = Encoder(load_tokenizer(str(tmp_path)))
        kept, tally = examples.usable_pairs("rows", read(*rows), encoder, limit, NO_STORE, seed=0)
        return kept, dict(tally.places), encoder.tokenizer.decode

    return prepare


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "chosen": [YES]},
        {"prompt": [ASK], "chosen": [YES], "rejected": None},
        {"prompt": [ASK], "completion": [YES]},
        {"prompt": [ASK], "completion": [YES], "label": True},
        {"messages": [ASK, YES]},
        {"prompt": "Who?", "messages": [ASK, YES]},
        {"conversations": [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "Al."}]},
        {"instruction": "Who?", "input": "", "output": "Al."},
    ],
)
def test_a_row_with_one_response_gives_an_example_with_one(usable, row):
    (example,), _, spell = usable(row)
    assert spell(example.prompt) == "<s><turn>u\nWho?</s>\n<turn>a\n"
    assert list(map(spell, example.responses)) == ["Al.</s>\n"]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"prompt": "p", "rejected": "r"}, "no 'chosen'"),
        ({"prompt": "p", "completion": "c", "label": False}, "undesirable"),
        ({"prompt": "p", "chosen": "c", "label": False}, "undesirable"),
        ({"messages": [ASK, NO], "label": "false"}, "undesirable"),
        ({"prompt": "p", "history": [["a", "b"]], **REPLIES}, "'history' field needs a chat"),
        ({"instruction": "p", "history": ["a"], **REPLIES}, "cannot read 'history'"),
    ],
)
def test_rows_that_would_train_on_the_wrong_text_are_refused(row, named):
    with pytest.raises(UserError, match=f"row 1: .*{named}"):
        read(row)


WHOLE = [BRIEF, TOLD, NOTED, ASK]


def after(*turns):
    return {"chosen": [*turns, YES], "rejected": [*turns, NO]}


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Brief.", "instruction": "Who?", "history": [["I am Al.", "Noted."]], **REPLIES},
        {"system_prompt": "Brief.", "input": "Who?", "history": [TOLD, NOTED], **REPLIES},
        {"prompt": [BRIEF, ASK], "history": [TOLD, NOTED], **after()},
        {"prompt": [BRIEF], **after(TOLD, NOTED, ASK)},
        {"prompt": [BRIEF, TOLD, NOTED], **after(ASK)},
        {"prompt": [BRIEF, ASK], **after(TOLD, NOTED, ASK)},
        {"prompt": WHOLE, **after(ASK)},
        {"prompt": WHOLE, **after(*WHOLE)},
        {"system": "Brief.", "history": [TOLD, NOTED], **after(*WHOLE)},
        {"prompt": "Who?", "messages": [*WHOLE, YES], **after()},
        {"messages": [*WHOLE, YES], **after()},
        {"prompt": WHOLE, "chosen": [YES], "rejected": [*WHOLE, NO]},
    ],
)
def test_every_turn_is_kept_once_wherever_the_row_has_it(row):
    (pair,) = read(row)
    assert pair.prompt == WHOLE
    assert pair.responses in (([YES], [NO]), ("Al.", "No."))


def test_two_system_texts_are_both_kept():
    (pair,) = read({"system": "Kind.", **after(BRIEF, ASK)})
    assert pair.prompt == [turn("system", "Kind.\n\nBrief."), ASK]


def test_a_prompt_that_the_conversation_lacks_is_refused():
    row = {"prompt": "In French.", **after(ASK)}
    with pytest.raises(UserError, match="'prompt' is in no turn"):
        read(row)
    assert read(row, columns="ignore=prompt")[0].prompt == [ASK]
    assert read(row, columns="context=prompt")[0].prompt == [turn("user", "In French.\nWho?")]


def write_table(path, row):
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([row, row.values()])
    return str(path)


def test_json_text_stays_text(tmp_path):
    texts = ('[{"from":"Hull","to":"Leeds"}]', '[{"role":"driver","content":"tea"}]')
    row = {"prompt": "As JSON:", "chosen": texts[0], "rejected": texts[1]}
    assert read(row)[0].responses == texts
    assert read_records(write_table(tmp_path / "a.csv", row), DataSettings()) == read(row)
    assert read(row | {"chosen": json.dumps([YES])})[0].chosen == json.dumps([YES])


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_tables_cell_may_hold_messages(tmp_path, spell):
    table = write_table(tmp_path / "a.csv", {k: spell(v) for k, v in ORDINARY.items()})
    assert read_records(table, DataSettings()) == read(ORDINARY)


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": "The tide turns at noon.", "rejected": ""},
        {"chosen": " ", "rejected": "The tide turns at noon."},
        {"chosen": [ASK, YES], "rejected": [ASK]},
        {"chosen": [TOLD, NOTED, ASK], "rejected": [TOLD, NOTED, ASK, NO]},
        {"chosen": [ASK, YES], "rejected": []},
        {"chosen": [], "rejected": []},
        ORDINARY | {"rejected": ""},
        ORDINARY | {"rejected": None},
        ORDINARY | {"chosen": [turn("assistant", None)]},
    ],
)
def test_an_empty_response_is_left_out_and_counted(usable, row):
    kept, places, _ = usable(row, ORDINARY)
    assert (len(kept), places) == (1, {examples.EMPTY: ["row 1"]})


SHAREGPT_CALL = {"from": "function_call", "value": '{"name": "who", "arguments": {}}'}


@pytest.mark.parametrize("template", [tiny.TEMPLATE, ALTERNATING], ids=["silent", "refusing"])
@pytest.mark.parametrize(
    "change",
    [
        {"chosen": [CALL]},
        {"chosen": [SHAREGPT_CALL]},
        {"rejected": [CALL | {"content": "One moment."}]},
        {"prompt": [ASK, CALL, RESULT]},
    ],
)
def test_tool_calls_that_a_template_does_not_write_are_left_out(usable, template, change):
    kept, places, _ = usable(ORDINARY | change, ORDINARY, template=template)
    assert (len(kept), places) == (1, {examples.TOOLS_UNWRITTEN: ["row 1"]})
    assert len(usable(ORDINARY | change, template=WITH_CALLS)[0]) == 1


@pytest.mark.parametrize(
    ("template", "call", "thought"),
    [(WITH_CALLS, "call who", ""), (THINKING, "a call of the tool named who", "<think>")],
    ids=["plain", "thinking"],
)
def test_a_tools_turn_is_context_and_no_target(usable, template, call, thought):
    row = ORDINARY | {"chosen": [CALL, RESULT, RESULT, CALL, RESULT, YES]}
    (example,), _, spell = usable(row, template=template)
    (batch,) = pack([example], Shape(1, 256, 128))
    targets = [batch.targets[batch.owners == owner] for owner in (0, 1)]
    wanted = [f"{call}</s>\n{call}</s>\n{thought}Al.</s>\n", f"{thought}No.</s>\n"]
    assert list(map(spell, targets)) == wanted
    assert example.target_counts == tuple(map(len, targets))
    # Each target is predicted from its place in the whole text, which has the tool's turns.
    whole = np.concatenate([example.prompt, example.responses[0]])
    assert spell(whole).count("Al, 42") == 3
    places = batch.positions[0][batch.sources[batch.owners == 0]]
    assert whole[places + 1].tolist() == targets[0].tolist()


def test_a_call_keeps_its_end_where_only_the_last_turn_ends_otherwise(usable):
    ending = "{{ '</s>' if loop.last and m.role == 'assistant' else '<pad>' }}"  # As in OLMo 3.
    template = WITH_CALLS.replace("</s>", ending)
    (example,), _, spell = usable(ORDINARY | {"chosen": [CALL, RESULT, YES]}, template=template)
    assert spell(example.responses[0][example.target_masks[0]]) == "call who<pad>Al.</s>\n"


def test_a_cut_inside_a_tools_turn_keeps_the_targets_before_it(usable):
    row = ORDINARY | {"chosen": [CALL, RESULT, YES]}
    (example,), _, spell = usable(row, template=WITH_CALLS, limit=28)
    assert spell(example.responses[0]) == "call who</s>\n<turn>t\nAl"
    assert spell(example.responses[0][example.target_masks[0]]) == "call who</s>\n"


@pytest.mark.parametrize("opening", [turn("developer", "Brief."), turn("assistant", "Hello.")])
@pytest.mark.parametrize("prompt", [{}, {"prompt": "Who?"}])
def test_a_whole_conversation_may_open_with_any_role(opening, prompt):
    (pair,) = read(prompt | {"chosen": [opening, ASK, YES], "rejected": [opening, ASK, NO]})
    assert (pair.prompt, pair.chosen, pair.rejected) == ([opening, ASK], [YES], [NO])


def test_other_names_for_the_two_roles():
    (pair,) = read({"messages": [turn("prompter", "Who?"), turn("bot", "Al.")]})
    assert (pair.prompt, pair.chosen) == ([ASK], [YES])


def test_conversations_that_share_only_their_system_text_are_refused():
    with pytest.raises(UserError, match="part at a user's turn"):
        read({"chosen": [BRIEF, ASK, YES], "rejected": [BRIEF, TOLD, NO]})


def test_thoughts_in_a_field_of_their_own_stay_with_their_reply():
    thinking = YES | {"reasoning_content": "Hm."}
    assert read(ORDINARY | {"chosen": [thinking]})[0].chosen == [thinking]
    beside = {"instruction": "Who?", "output": "Al.", "reasoning_content": "Hm."}
    assert read(beside)[0].chosen == [thinking]
    with pytest.raises(UserError, match="'reasoning_content' belongs to no one reply"):
        read(ORDINARY | {"reasoning_content": "Hm."})
