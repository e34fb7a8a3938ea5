import pytest

from catto_jax.data.readers.splits import files_in
from catto_jax.data.readers.storage import read_source
from catto_jax.runtime.errors import UserError

SHARDS = ["train-00000-of-00002-9a3f00bc12d4e5f6", "train-00001-of-00002-0123456789abcdef"]
ROUNDS = ["train_r1", "train_r10", "train_r2", "test_r1"]
RUNS = ["2026-01-02T03-04-05.678", "2026-01-02T04-03-05.678"]
LOGS = [f"samples_{task}_{run}" for task in ("arc", "arc_easy") for run in RUNS]


@pytest.fixture
def pick(tmp_path):
    def picked(names, split):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / f"{name}.jsonl").touch()
        found = files_in(tmp_path, split, [".jsonl"])
        return [str(file.relative_to(tmp_path)).removesuffix(".jsonl") for file in found]

    return picked


@pytest.mark.parametrize(
    ("wanted", "others", "split"),
    [
        (ROUNDS[:1], ROUNDS[1:], "train_r1"),
        (ROUNDS[:3], ROUNDS[3:], "train_*"),
        (["d/train_r1-00000-of-00001"], ["d/train_r2-00001-of-00001"], "train_r1"),
        (["train_r1/a", "train_r1/b"], ["train_r2/a"], "train_r1"),
        (SHARDS, ["train_prefs-00000-of-00001", "pre_train", "test"], "train"),
        (["train_prefs-00000-of-00001"], [*SHARDS, "test_prefs"], "train_prefs"),
        (["train_1"], ["train_2", "train_11"], "train_1"),
        (["train", "train1", "train2"], ["test1"], "train"),
        (["ARC-Easy-train", "ARC-Hard-train"], ["ARC-Easy-train_small"], "train"),
        (["test_prefs-0", "test_prefs-1"], ["train_prefs"], "test"),
        (["test/law_x"], ["dev/law_x", "test/art_x"], "law-test"),
        (LOGS[::2], LOGS[1::2], RUNS[0]),
        (LOGS[::2], LOGS[1::2], "2026-01-02T03-04"),
        (LOGS[:1], LOGS[2:], "arc"),
    ],
)
def test_a_split_is_its_own_files_and_no_others(pick, wanted, others, split):
    assert pick(wanted + others, split) == wanted


@pytest.mark.parametrize(
    ("names", "split", "named"),
    [
        (ROUNDS, "train", "but has train_r1, train_r10, train_r2"),
        (ROUNDS, "train_r3", "has no train_r3 files"),
        (LOGS, "", f"2 runs of the task arc .*:{RUNS[1]}"),
    ],
)
def test_a_folder_says_how_to_pick(pick, names, split, named):
    with pytest.raises(UserError, match=named):
        pick(names, split)


@pytest.mark.parametrize("other", ["train.csv", "train_100.jsonl"])
def test_a_likely_copy_of_a_split_is_read_only_if_asked_for(tmp_path, other):
    for name in ("train.jsonl", other):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=r"may repeat the other's rows.*:\*train\*"):
        files_in(tmp_path, "train", [".jsonl", ".csv"])
    assert len(files_in(tmp_path, "*train*", [".jsonl", ".csv"])) == 2


def test_a_split_of_one_file_is_refused_unless_it_is_that_file(tmp_path):
    (tmp_path / "test.jsonl").write_text("{}")
    assert len(list(read_source(f"{tmp_path}/test.jsonl:test", set(), False))) == 1
    with pytest.raises(UserError, match="':200' picks nothing"):
        list(read_source(f"{tmp_path}/test.jsonl:200", set(), False))
