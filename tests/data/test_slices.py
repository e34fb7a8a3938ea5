import json

import datasets
import numpy as np
import pytest

from catto_jax.data.readers.open_questions import read_open_questions
from catto_jax.data.readers.slices import row_numbers
from catto_jax.data.readers.sources import read_records
from catto_jax.data.readers.storage import absolute
from catto_jax.data.settings import DataSettings
from catto_jax.predictions.claims import read_long_answers
from catto_jax.predictions.reading import read_predictions
from catto_jax.runtime.errors import UserError

import tiny


def ids(source):
    return [record.id for record in read_records(str(source), DataSettings())]


@pytest.mark.parametrize("count", [25, 50, 333])
@pytest.mark.parametrize(
    "bounds", [":20", "20:40", "-7:", ":-7", "3:999", ":10%", "10%:", "50%:75%", "-30%:", ":-10%"]
)
def test_a_slice_takes_the_rows_that_datasets_takes(bounds, count):
    (theirs,) = datasets.ReadInstruction.from_spec(f"train[{bounds}]").to_absolute({"train": count})
    assert row_numbers(f"data:train[{bounds}]", count) == list(range(theirs.from_, theirs.to))


def test_every_reader_keeps_the_ids_of_the_whole_file(file):
    assert ids(f"{file(tiny.random_pairs(9))}[4:6]") == [4, 5]
    assert ids(f"{file(tiny.random_questions(9))}[-2:]") == [7, 8]
    asked = f"{file([{'question': str(i), 'answer': 'x', 'text': 'y'} for i in range(9)])}[3:5]"
    assert [question.id for question in read_open_questions(asked, DataSettings())] == [3, 4]
    assert [answer.question.id for answer in read_long_answers(asked, "")] == [3, 4]


def test_a_folders_split_is_sliced_over_its_files(file, tmp_path):
    for name in ("a_test.jsonl", "b_test.jsonl", "a_train.jsonl"):
        file(tiny.random_questions(3), name)
    assert ids(f"{tmp_path}:test[2:4]") == [2, 3]


def test_a_sample_is_seeded_and_its_parts_are_apart(file):
    path = file(tiny.random_questions(10))
    assert ids(f"{path}[shuffle][:4]") == [2, 8, 4, 9]  # RandomState(0).permutation(10)
    assert sorted(ids(f"{path}[shuffle][:40%]") + ids(f"{path}[shuffle][40%:]")) == [*range(10)]
    assert ids(f"{path}[shuffle=1][:4]") == [2, 9, 6, 4]


def test_a_slice_reads_answers_as_the_whole_file_does(file):
    rows = [{"question": "Q", "choices": ["x", "y", "z"], "answer": n} for n in (1, 2, 3)]
    sliced = read_records(f"{file(rows)}[:2]", DataSettings())
    assert [question.answer for question in sliced] == [0, 1]  # Only the last row shows it.


def test_a_slice_of_predictions_reads_labels_as_the_whole_file_does(file):
    rows = [{"logits": [0, 1, i], "label": n} for i, n in enumerate((1, 2, 1, 3))]
    rows.insert(1, {"id": "lost", "skipped": "too long"})
    part = read_predictions(f"{file(rows)}[1:4]", "")
    assert (part.labels.tolist(), part.values[:, 2].tolist()) == ([1, 0], [1, 2])
    assert part.skipped == ("lost",)
    assert part.row(0).where.endswith("line 3")


@pytest.mark.slow
def test_apply_writes_the_slices_rows_alone(catto, file, tmp_path):
    draw = np.random.RandomState(0)
    path = file([{"id": i, "logits": draw.randn(3).tolist(), "label": i % 3} for i in range(60)])
    fitted, whole, part = (tmp_path / name for name in ("c.json", "whole.jsonl", "part.jsonl"))
    catto("calibrate", predictions=f"{path}[:30]", output=fitted)
    catto("apply", predictions=path, calibrator=fitted, output=whole)
    catto("apply", predictions=f"{path}[50:]", calibrator=fitted, output=part)
    assert tiny.read_jsonl(part) == tiny.read_jsonl(whole)[50:]
    refusal = catto.refusal("apply", predictions=f"{path}[50:]", calibrator=fitted, output=path)
    assert "is the input" in refusal


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[9:]", "empty slice of the source's 9 row"),
        ("[5:2]", "empty slice"),
        ("[:1%]", "empty slice"),
        ("[200]", "cannot read the slice"),
        ("[::2]", "cannot read the slice"),
        ("[:0.5]", "cannot read the slice"),
        ("[2:50%]", "both bounds"),
        ("[:101%]", "up to 100"),
    ],
)
def test_a_bad_slice_is_refused(file, text, message):
    with pytest.raises(UserError, match=message):
        ids(f"{file(tiny.random_questions(9))}{text}")


def test_a_folder_whose_name_ends_in_brackets_is_no_slice(tmp_path):
    (folder := tmp_path / "rows[:1]").mkdir()
    (folder / "rows.json").write_text(json.dumps(tiny.random_questions(3)))
    assert (ids(folder), ids(f"{folder}[1:]")) == ([0, 1, 2], [1, 2])


def test_a_source_is_saved_so_that_it_works_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert absolute("data:test[shuffle][:5]") == f"{tmp_path}/data:test[shuffle][:5]"
    assert absolute("@mmlu:data[:5%]") == f"@mmlu:{tmp_path}/data[:5%]"
    for on_the_hub in ("@mmlu[:5]", "@mmlu:dev", "org/set:subset:test[:5]"):
        assert absolute(on_the_hub) == on_the_hub
