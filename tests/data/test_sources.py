import json

import pytest

from catto_jax.data.examples import usable_pairs
from catto_jax.data.readers.sources import read_records
from catto_jax.data.records import Request
from catto_jax.data.settings import DataSettings
from catto_jax.data.tokens import Encoder
from catto_jax.models.hub import load_tokenizer
from catto_jax.runtime.errors import UserError
from catto_jax.store import NO_STORE

import tiny


def turn(role, content):
    return {"role": role, "content": content}


ASK, YES, NO = turn("user", "Hi"), turn("assistant", "Yes"), turn("assistant", "No")
SST5 = {
    "columns": "answer=1,question=2",
    "choices": ",".join(f"__label__{n}={n} stars" for n in range(1, 6)),
}


@pytest.fixture
def read(tmp_path):
    def records(content, name="data.jsonl", **options):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_records(str(tmp_path / name), DataSettings(**options))

    return records


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": "Hi", "chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"Prompt": "Hi", "CHOSEN": [YES], "rejected": [NO]},
        {
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
    ],
)
def test_conversational_layouts_give_one_pair(read, row):
    (pair,) = read(row)
    assert (pair.prompt, pair.chosen, pair.rejected) == ([ASK], [YES], [NO])


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("The sky is blue.", "The sky is black.", "The sky is"),
        ("It is so", "It is so not", "It is"),
        ("\n\nHuman: Hi\n\nAssistant: I can.", "\n\nHuman: Hi\n\nAssistant: I won't.", None),
    ],
)
def test_an_implicit_prompt_does_not_swallow_a_shared_opening(read, chosen, rejected, prompt):
    (pair,) = read({"chosen": chosen, "rejected": rejected})
    assert pair.prompt == (prompt or "\n\nHuman: Hi\n\nAssistant:")
    assert (pair.prompt + pair.chosen, pair.prompt + pair.rejected) == (chosen, rejected)


def test_an_instruction_is_asked_with_its_input(read):
    (pair,) = read([{"instruction": "Add.", "input": "1 2", "chosen": "3", "rejected": "4"}])
    assert pair.prompt == Request("Add.\n\n1 2")


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": ["x", "y"], "answer": 1},
        {"choices": ["x", "y"], "answer": " b"},
        {"options": '["x", "y"]', "label": "1.0"},
        {"choices": ["x", "y"], "answer": "y"},
        {"choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
    ],
)
def test_spellings_of_an_answer(read, fields):
    (question,) = read({"question": "Q {choices}"} | fields)
    assert question.prompt == Request("Q {choices}\nA. x\nB. y\nAnswer with one letter.")
    assert (question.id, question.answer) == (0, 1)


@pytest.mark.parametrize(
    "text",
    [
        'prompt,chosen,rejected\n"a, b",c,007\n',
        "\ufeffPrompt;CHOSEN; Rejected\r\n\r\na, b;c;007\r\n;;\r\n",
        "My pairs\n\nprompt\tchosen\trejected\na, b\tc\t007",
    ],
)
def test_tables_as_people_save_them(read, text):
    (pair,) = read(text, "data.CSV")
    assert (pair.prompt, pair.chosen, pair.rejected) == ("a, b", "c", "007")


def test_bare_quotes_in_a_headerless_corpus_join_no_rows(read):
    questions = read('__label__2\t" so\n__label__5\tgood "\n', "sst.txt", **SST5)
    assert [question.answer for question in questions] == [1, 4]


def test_parquet_folders_and_saved_data_sets(tmp_path):
    datasets = pytest.importorskip("datasets")
    wanted = read_records(
        str(tiny.write_jsonl(tmp_path / "a.jsonl", tiny.CHAT_PAIRS)), DataSettings()
    )
    table = datasets.Dataset.from_list(tiny.CHAT_PAIRS)
    table.to_parquet(tmp_path / "splits" / "train-0.parquet")
    table.take(1).to_parquet(tmp_path / "splits" / "test-0.parquet")
    datasets.DatasetDict(train=table).save_to_disk(tmp_path / "saved")
    for source in ("splits/train-0.parquet", "splits:train", "saved"):
        assert read_records(f"{tmp_path}/{source}", DataSettings()) == wanted
    with pytest.raises(UserError, match="several splits"):
        read_records(f"{tmp_path}/splits", DataSettings())


GOOD = json.dumps(tiny.PAIRS[0]) + "\n"


@pytest.mark.parametrize(
    ("content", "name", "named"),
    [
        (" \n", "a.jsonl", "a.jsonl has no rows"),
        ("prompt,chosen,rejected\n", "a.csv", "a.csv has no rows"),
        (GOOD + '\n{"prompt": "p", "chosen": "c"}', "a.jsonl", "line 3: no 'rejected'.*`columns"),
        (GOOD + '{"prompt": "p",', "a.jsonl", "line 2: not valid JSON"),
        (GOOD + "7", "a.jsonl", "line 2: not an object"),
        (GOOD.encode() + b'{"prompt": "caf\xe9"}', "a.jsonl", "line 2: not UTF-8"),
        ("prompt,chosen,rejected\na,b,c,d\n", "a.csv", "line 2: 4 cells where 3"),
        ("a,b,c\n", "a.csv", "found no header"),
        ({"good": "a", "bad": "b"}, "a.json", "the row has: good, bad"),
        ({"question": "Q", "choices": ["x", "y"], "answer": 2}, "a.json", "names none of the 2"),
        ({"question": "Q", "choices": list(range(27))}, "a.json", "there are 26 letters"),
        ("", "a.xlsx", "unknown format"),
    ],
)
def test_bad_files_name_the_place_and_the_cause(read, content, name, named):
    with pytest.raises(UserError, match=named):
        read(content, name)


@pytest.mark.parametrize(
    ("file", "options", "rows", "unusable"),
    [  # The counts are those of the data's own README.
        ("hh_rlhf/test_prefs.jsonl", {}, 1000, 7),
        ("raschka_preference/instruction-data-with-preference.json", {}, 1100, 6),
        ("llamafactory_dpo/dpo_en_demo.json", {}, 300, 0),
        ("ultrafeedback/train_clean.jsonl", {}, 1000, None),
        ("arc/ARC-Challenge-train.jsonl", {}, 1119, 0),
        ("sst5/sst_dev.txt", SST5, 1101, 0),
    ],
)
def test_public_data_sets_become_pairs(shared_data, model, file, options, rows, unusable):
    records = read_records(str(shared_data / file), DataSettings(**options))
    encoder = Encoder(load_tokenizer(str(model())))
    pairs, tally = usable_pairs(file, records, encoder, 10**6, NO_STORE, seed=0)
    assert tally.rows == rows
    assert rows - len(pairs) in (range(8) if unusable is None else [unusable])


@pytest.mark.parametrize(("gap", "chosen"), [(" ", "blue"), ("", " blue")])
def test_a_cells_first_space_is_text_unless_the_header_has_one(tmp_path, gap, chosen):
    (tmp_path / "p.csv").write_text(f"prompt,{gap}chosen,{gap}rejected\nIt is, blue, red\n")
    assert read_records(str(tmp_path / "p.csv"), DataSettings())[0].chosen == chosen
