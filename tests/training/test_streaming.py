import json
import shutil

import datasets
import pytest

from catto_jax.data import streaming
from catto_jax.data.readers.on_disk import on_disk
from catto_jax.data.tokens import Encoder
from catto_jax.runtime.errors import UserError
from catto_jax.training import feed

import tiny


@pytest.fixture
def many(monkeypatch):
    """The 20 pairs of `run_flags` count as many."""
    monkeypatch.setattr(feed, "MANY", 20)
    monkeypatch.setattr(streaming, "_CHUNK", 8)


@pytest.mark.usefixtures("many")
@pytest.mark.parametrize("kind", ["lines", "untidy lines", "parquet"])
def test_a_streamed_run_is_the_held_one_and_resumes(catto, run_flags, tmp_path, kind):
    flags = run_flags | {"max_length": 64, "max_steps": 5}
    catto("train", **flags | {"output_dir": tmp_path / "held", "stream": "never"})
    assert "rows, streamed" not in catto.log
    lines = flags["train_data"].read_text().splitlines()
    if kind == "parquet":
        flags["train_data"] = tmp_path / "pairs.parquet"
        datasets.Dataset.from_list([*map(json.loads, lines)]).to_parquet(flags["train_data"])
    elif kind == "untidy lines":
        text = "\ufeff" + "\r\n \r\n".join(lines).replace('"prompt"', '"Prompt"')
        flags["train_data"].write_bytes(text.encode())
    catto("train", **flags | {"max_steps": 2})
    assert "20 rows, streamed" in catto.log
    assert not list(flags["output_dir"].glob("cache/reference/*/*"))  # No pair is seen twice.
    catto("train", **flags | {"stream": "never"})
    assert "Resuming after update 2" in catto.log and "rows, streamed" in catto.log
    assert tiny.logged(flags["output_dir"]) == pytest.approx(
        tiny.logged(tmp_path / "held"), abs=1e-5
    )


def test_a_run_that_began_held_stays_so(catto, run_flags, request):
    catto("train", **run_flags | {"max_steps": 2})
    request.getfixturevalue("many")
    catto("train", **run_flags)
    assert "Resuming after update 2" in catto.log and "rows, streamed" not in catto.log


def test_only_the_rows_of_its_updates_are_tokenised(catto, run_flags, monkeypatch, tmp_path):
    counts, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda s, x: counts.append(len(x)) or encode(s, x))
    rows = tiny.random_pairs(2000)
    flags = {"train_data": tiny.write_jsonl(tmp_path / "many.jsonl", rows), "max_length": 64}
    flags["eval_data"] = tiny.write_jsonl(tmp_path / "held.jsonl", [rows[1999], tiny.PAIRS[0]])
    catto("train", **run_flags | flags, stream="always")
    assert sum(counts) < 150
    assert "1 of its 2 rows have a prompt that is also trained on" in catto.log


def test_an_unusable_row_is_named_and_another_stands_in(catto, run_flags, tmp_path):
    rows = tiny.random_pairs(6)
    rows[2] |= {"rejected": rows[2]["chosen"]}
    rows[4] |= {"chosen": "\ud800"}
    flags = run_flags | {"train_data": tiny.write_jsonl(tmp_path / "p.jsonl", rows)}
    catto("train", **flags, stream="always", max_length=64)
    assert "line 3: left out, the responses are identical" in catto.log
    assert "4 of 6 rows used" in (flags["output_dir"] / "report.html").read_text()
    assert tiny.logged(flags["output_dir"], "dpo_loss")[0] == pytest.approx(0.6931, abs=1e-4)
    message = catto.refusal(
        "train", **flags | {"output_dir": tmp_path / "short"}, stream="always", max_length=2
    )
    assert "0 of 6 rows used" in message and "raise --max_length" in message


@pytest.mark.usefixtures("many")
@pytest.mark.parametrize(
    ("last", "words"),
    [('{"prompt": "cut', "not valid JSON"), ('{"prompt": "a", "chosen": "b"}', "no 'rejected'")],
)
def test_a_bad_last_row_is_refused_before_any_update(catto, run_flags, last, words):
    with run_flags["train_data"].open("a") as lines:
        lines.write(f"\n{last}")
    assert f"line 22: {words}" in catto.refusal("train", **run_flags | {"max_steps": 1})
    assert not (run_flags["output_dir"] / "metrics.jsonl").exists()


def test_changed_pairs_are_not_resumed(catto, run_flags):
    flags = run_flags | {"stream": "always", "max_length": 64}
    catto("train", **flags | {"max_steps": 2})
    tiny.write_jsonl(flags["train_data"], tiny.random_pairs(20)[::-1])
    assert "the training data" in catto.refusal("train", **flags)


def test_what_cannot_be_streamed_is_refused_only_if_that_is_asked(catto, run_flags, file):
    for flags in ({"train_data": file(tiny.questions(4))}, {"held_out_share": 0.2}):
        assert "cannot be streamed" in catto.refusal("train", **run_flags | flags, stream="always")


@pytest.mark.usefixtures("many")
def test_rows_too_short_for_any_pair_hold_the_data(catto, run_flags):
    flags = run_flags | {"max_length": 200, "row_length": 128, "max_steps": 1}
    assert "takes 399 slots" in catto.refusal("train", **flags, stream="always")
    catto("train", **flags)
    assert "rows, streamed" not in catto.log


def test_a_file_that_changes_is_not_read_on(file):
    stored = on_disk(str(file(tiny.random_pairs(3))))
    assert len([*stored.take([2])]) == 1
    file(tiny.random_pairs(4))
    with pytest.raises(UserError, match="changed while the run was reading it"):
        next(stored.take([2]))


def test_a_missing_chat_template_is_no_fault_of_the_rows(catto, run_flags, file, tmp_path):
    bare = shutil.copytree(run_flags["model"], tmp_path / "bare")
    config = bare / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": None}))
    rows = [{"prompt": [{"role": "user", "content": "Hi"}], "chosen": "a", "rejected": "b"}]
    flags = run_flags | {"model": bare, "train_data": file(rows), "stream": "always"}
    assert "has no chat template" in catto.refusal("train", **flags)
