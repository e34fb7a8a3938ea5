"""`pairs.column`: the numeric fields of a term's rows."""

import csv

import jax
import numpy as np
import pytest

import catto_jax
from catto_jax import Term, UserError

import tiny

ROWS = [
    row | {"Score": i / 4 - 1, "meta": {"rank": i % 3}}
    for i, row in enumerate(tiny.random_pairs(20))
]
SCORED = Term("scored", lambda pairs: pairs.column("score") * pairs.chosen.logp)


def wanted(loaded, rows, value=lambda row: row["Score"]):
    lines = catto_jax.score(loaded, rows)
    return np.mean([value(row) * x["chosen_logp"] for row, x in zip(rows, lines, strict=True)])


@pytest.mark.parametrize("way", [{"row_length": 64}, {"stream": "always", "max_length": 64}])
def test_each_pair_has_its_rows_number_however_it_is_packed(loaded, quick, file, way):
    """The rows that are left out, or sliced off, must not shift the others' numbers."""
    rows = [ROWS[0] | {"Score": 99}, *ROWS]
    held_out = [ROWS[0] | {"rejected": ROWS[0]["chosen"]}, *ROWS[3:9]]
    keywords = quick | way | {"batch_size": 20, "max_steps": 1, "eval_data": held_out}
    run = catto_jax.train(loaded, f"{file(rows)}[1:]", terms=[SCORED], **keywords)
    assert run.history[0]["passes"] > 1
    assert run.history[0]["scored_loss"] == pytest.approx(wanted(loaded, ROWS), rel=1e-5)
    before = run.evaluations["eval"]["before"]["scored_loss"]
    assert before == pytest.approx(wanted(loaded, ROWS[3:9]), rel=1e-5)


def test_a_trainer_reads_nested_fields_and_those_of_questions(loaded):
    ranked = Term("ranked", jax.jit(lambda pairs: pairs.column("meta.rank") * pairs.chosen.logp))
    plain = Term("plain", lambda pairs: pairs.column("meta.rank") ** 2)
    trainer = catto_jax.Trainer(loaded, terms=[ranked, plain], batch_size=4, max_length=128)
    found = trainer.step(ROWS[:7])["ranked_loss"]
    assert found == pytest.approx(wanted(loaded, ROWS[:7], lambda x: x["meta"]["rank"]), rel=1e-5)
    questions = [row | {"meta": {"rank": 2}} for row in tiny.questions(3)]
    assert trainer.step(questions)["plain_loss"] == pytest.approx(4)


def test_a_spreadsheets_column_under_another_name(loaded, quick, tmp_path):
    with (path := tmp_path / "pairs.csv").open("w", newline="") as out:
        table = csv.writer(out, delimiter=";")
        table.writerow(["Prompt", "Chosen", "Rejected", "My Rating"])
        for row in ROWS:
            number = str(row["Score"]).replace(".", ",")
            table.writerow([row["prompt"], row["chosen"], row["rejected"], number])
    term = Term("rating", lambda pairs: pairs.column("score"))
    keywords = quick | {"batch_size": 14, "max_steps": 1, "held_out_share": 0.25}
    run = catto_jax.train(loaded, path, terms=[term], columns="score=my rating", **keywords)
    held_out = run.evaluations["held_out"]["before"]
    assert held_out["pairs"] == 6
    total = 14 * run.history[0]["rating_loss"] + 6 * held_out["rating_loss"]
    assert total == pytest.approx(sum(row["Score"] for row in ROWS))


@pytest.mark.parametrize("stream", ["never", "always"])
@pytest.mark.parametrize(
    ("value", "words"),
    [
        (None, "no value for 'score'"),
        (" ", "no value for 'score'"),
        ("high", "'score' holds 'high'"),
        ([1, 2], "plain number"),
        ("1,250", "thousands or decimals"),
        ("nan", "finite"),
        (1e39, "finite"),
    ],
)
def test_a_bad_value_stops_the_run_before_it_starts(loaded, quick, file, stream, value, words):
    path = file([*ROWS[:17], ROWS[17] | {"Score": value}, *ROWS[18:]])
    with pytest.raises(UserError, match=f"p.jsonl, line 18: .*{words}"):
        catto_jax.train(loaded, path, terms=[SCORED], **quick, stream=stream, max_length=32)


def test_held_out_pairs_need_the_column_and_questions_do_not(loaded, quick):
    with pytest.raises(UserError, match="The set 'bare'.*row 1: no value for 'score'"):
        catto_jax.train(loaded, ROWS, terms=[SCORED], eval_data={"bare": tiny.PAIRS}, **quick)
    run = catto_jax.train(loaded, ROWS, terms=[SCORED], eval_data=tiny.questions(3), **quick)
    assert run.evaluations["eval"]["after"]["n"] == 3


@pytest.mark.parametrize("stream", ["never", "always"])
def test_a_resume_notices_other_numbers_and_another_column(loaded, quick, file, tmp_path, stream):
    keywords = quick | {"output_dir": tmp_path / "run", "stream": stream, "max_length": 32}
    catto_jax.train(loaded, file(ROWS), terms=[SCORED], **keywords | {"max_steps": 1})
    with pytest.raises(UserError, match="the training data"):
        catto_jax.train(
            loaded, file([ROWS[0] | {"Score": 5}, *ROWS[1:]]), terms=[SCORED], **keywords
        )
    other = Term("scored", lambda pairs: pairs.column("meta.rank") * pairs.chosen.logp)
    with pytest.raises(UserError, match="computes something else"):
        catto_jax.train(loaded, file(ROWS), terms=[other], **keywords)
    unread = [row | {"meta": {"rank": 7}} for row in ROWS]
    assert len(catto_jax.train(loaded, file(unread), terms=[SCORED], **keywords).history) == 4


def test_a_sweep_may_turn_the_term_off_and_a_mean_over_pairs_is_refused(loaded, quick):
    swept = catto_jax.sweep(loaded, ROWS, terms=[SCORED], grid={"scored_weight": [0, 1]}, **quick)
    assert list(swept.frame["train_scored_loss"].isna()) == [True, False]
    shared = Term("shared", lambda x: x.column("score") / x.column("score").mean() * x.chosen.logp)
    with pytest.raises(UserError, match="depend on other pairs"):
        catto_jax.train(loaded, ROWS, terms=[shared], **quick)
