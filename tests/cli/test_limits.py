"""Input past a stated limit is refused before it is held in memory; input within it is read."""

import tracemalloc

import pytest

from catto_jax.data.readers.costs import read_costs
from catto_jax.runtime.errors import UserError

import tiny


@pytest.mark.parametrize(
    ("command", "flag", "name"),
    [
        ("evaluate", "predictions", "p.jsonl"),
        ("evaluate", "predictions", "p.csv"),
        ("train", "flagfile", "f.cfg"),
        ("decide", "task_loss", "costs.csv"),
    ],
)
def test_a_gigabyte_in_one_line(catto, file, tmp_path, command, flag, name):
    others = {"predictions": file([{"probs": [0.5, 0.5]}], "q.jsonl"), "output": tmp_path / "o"}
    with (tmp_path / name).open("wb") as sparse:
        sparse.truncate(10**9)
    tracemalloc.start()
    try:
        message = catto.refusal(
            command, **{flag: tmp_path / name}, **others if command == "decide" else {}
        )
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "over the limit" in message and name in message and peak < 2e8


def test_options_past_the_alphabet_are_scored_by_their_text(catto, model, file, tmp_path):
    def flags(count):
        row = {"question": "Which?", "choices": [f"c{n}" for n in range(count)], "answer": 76}
        return {"model": model(), "data": file([row]), "output": tmp_path / "scores.jsonl"}

    assert "--answer_by=text" in catto.refusal("score", **flags(77))
    assert "2 to 1,000" in catto.refusal("score", **flags(1001), answer_by="text")
    catto("score", **flags(77), answer_by="text")
    (line,) = tiny.read_jsonl(tmp_path / "scores.jsonl")
    assert (len(set(line["logits"])), line["label"]) == (77, 76)


def test_an_emptied_column_of_costs_is_not_taken_for_one_action_fewer(tmp_path):
    (tmp_path / "c.csv").write_text(",no,yes,abstain\nno,0,1,\nyes,5,0,\n")
    with pytest.raises(UserError, match="line 2"):
        read_costs(str(tmp_path / "c.csv"))
