"""Terms of the user's own, from Python and from a file; and what a run leaves uncomputed."""

import csv
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import catto_jax
from catto_jax import Term, UserError
from catto_jax.data.packing import Example, Shape, pack
from catto_jax.models.statistics import TokenStats
from catto_jax.training import programs, reference, run, unpacking
from catto_jax.training.builtin.schedule import schedule_of
from catto_jax.training.settings import TrainSettings

import tiny

PAIRS = tiny.random_pairs(20)
TRL = json.loads((Path(__file__).parents[1] / "golden/trl_loss_types.json").read_text())["cases"]
AS_TRL = tiny.TRAINING | {"batch_size": 2, "shuffle": False, "calibration": "none"}
SFT = {"dpo_weight": 0, "calibration": "none", "sft_weight": 1}
FILE = """
import catto_jax as catto

def certainty(pairs):
    return pairs.chosen.mean(pairs.chosen.confidence**2)

TERMS = [catto.Term("certainty", certainty, weight=0.5)]
"""


def certainty(pairs):
    return pairs.chosen.mean(pairs.chosen.confidence**2)


def logged(result, name="loss"):
    return [line[name] for line in result.history]


@pytest.mark.parametrize("case", TRL)
def test_five_updates_of_each_loss_type_follow_trl(loaded, case):
    """All are compiled into one update, as in a sweep."""
    setups = {n: TrainSettings(loaded, tiny.CHAT_PAIRS, **AS_TRL, **TRL[n]["flags"]) for n in TRL}
    spare = [p for each in setups.values() for p in schedule_of(each).held_out_objective.programs]
    result = run.run_training(setups[case], spare=spare)
    wanted = TRL[case]["logged"]
    assert logged(result) == pytest.approx(wanted["loss"], abs=1e-4)
    for name, values in wanted.items():
        if not (case.startswith("simpo") and name.startswith("logps")):  # TRL's are per token.
            assert logged(result, name) == pytest.approx(values, rel=1e-4, abs=1e-4), name
    kind = TRL[case]["flags"]["loss_type"].replace(
        "sigmoid", "dpo" if case == "sigmoid" else "sigmoid"
    )
    assert [name for name in result.history[0] if name.endswith("_loss")] == [f"{kind}_loss"]


def test_ipo_written_by_a_user_gives_trls_losses(loaded):
    def ipo(pairs):
        chosen, rejected = pairs.chosen, pairs.rejected
        lead = (chosen.logp - chosen.ref_logp) / chosen.length
        lead -= (rejected.logp - rejected.ref_logp) / rejected.length
        return (lead - 1 / (2 * AS_TRL["beta"])) ** 2

    result = catto_jax.train(
        loaded, tiny.CHAT_PAIRS, **AS_TRL, dpo_weight=0, terms=[Term("ipo", ipo)]
    )
    assert logged(result) == pytest.approx(TRL["ipo"]["logged"]["loss"], abs=1e-4)
    assert logged(result) == logged(result, "ipo_loss")


def test_packing_never_shows():
    """Each target's statistic is its token's id, so a row must spell its response."""
    draw = np.random.RandomState(0)
    tokens = [np.int32(draw.randint(1, 99, n)) for n in (5, 2, 6, 4, 7, 1, 6, 3, 3)]
    pairs = [Example(tokens[i], (tokens[i + 1], tokens[i + 2])) for i in (0, 3, 6)]
    shape, reference_values = Shape(1, 24, 16), [-np.concatenate(p.responses) for p in pairs]
    table = unpacking.tabulate(
        pairs,
        shape,
        with_rejected=True,
        answer_tokens_only=False,
        reference=unpacking.as_table([np.stack([x, x, -x]) for x in reference_values], 16),
    )
    met = []
    for batch in pack(pairs, shape):
        stats = TokenStats(*[np.float32(batch.targets)] * len(TokenStats._fields))
        found, present = jax.jit(unpacking.unpack)(stats, batch, table)
        assert found.chosen.length.min() > 0 and found.rejected.token_logp.min() > 0
        for i in np.flatnonzero(present):
            met.append(i)
            for side, own in zip((found.chosen, found.rejected), pairs[i].responses, strict=True):
                assert side.token_ids[i][side.mask[i]].tolist() == own.tolist()
                assert (side.logp[i], side.ref_logp[i]) == (own.sum(), -own.sum())
                assert side.sum(side.ref_entropy)[i] == side.sum(side.kl)[i] == own.sum()
                assert side.mean(side.token_logp)[i] == pytest.approx(own.mean())
    assert sorted(met) == [0, 1, 2] and len(pack(pairs, shape)) > 1


def test_weights_are_traced_and_changed_code_is_never_stale(loaded, quick, compiles):
    power = 2

    def train(weight):
        term = Term("c", lambda pairs: pairs.chosen.mean(pairs.chosen.confidence**power), weight)
        return catto_jax.train(loaded, PAIRS, **quick, terms=[term], eval_data=PAIRS[:5])

    half, rising = train(0.5), train(optax.linear_schedule(0, 3, 3))
    assert compiles() == 1 and logged(rising, "weights/c") == pytest.approx([0, 1, 2, 3])
    for line in (*half.history, *rising.history):
        wanted = (
            line["dpo_loss"] + 0.5 * line["calibration_loss"] + line["weights/c"] * line["c_loss"]
        )
        assert line["loss"] == pytest.approx(wanted, abs=1e-6)
    power = 1
    plain = train(0.5)
    assert compiles() == 2 and plain.history[0]["c_loss"] > 2 * half.history[0]["c_loss"]
    assert {"c_loss", "dpo_loss", "calibration_loss"} <= plain.evaluations["eval"]["after"].keys()


def test_a_term_of_weight_0_cannot_stop_a_run(loaded, quick):
    broken = Term("broken", lambda pairs: jnp.log(pairs.chosen.logp), weight=0)
    plain = catto_jax.train(loaded, PAIRS, **quick)
    assert logged(catto_jax.train(loaded, PAIRS, **quick, terms=[broken])) == logged(plain)
    spare = [programs.program_of(broken)]  # As in a sweep over its weight.
    shared = run.run_training(TrainSettings(loaded, PAIRS, **quick), spare=spare)
    assert logged(shared) == pytest.approx(logged(plain), abs=1e-6)
    assert not {"broken_loss", "kl_loss", "sft_loss"} & shared.history[0].keys()


def test_sft_needs_no_reference_and_no_rejected_response(loaded, quick, monkeypatch, tmp_path):
    """Held-out pairs get the reference's figures from the model as it starts."""
    monkeypatch.setattr(reference, "values_of", None)
    alone = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
    keywords = quick | SFT | {"batch_size": 20, "max_steps": 2}
    result = catto_jax.train(loaded, alone, eval_data=alone, **keywords, output_dir=tmp_path / "r")
    lines = catto_jax.score(loaded, alone)
    wanted = -sum(x["chosen_logp"] for x in lines) / sum(x["chosen_tokens"] for x in lines)
    assert result.history[0]["loss"] == pytest.approx(wanted, abs=1e-5)
    assert result.evaluations["eval"]["before"]["sft_loss"] == pytest.approx(wanted, abs=1e-5)
    page = (tmp_path / "r/report.html").read_text()
    assert "SFT term" in page and "DPO loss" not in page and result.summary["dpo_loss"] is None
    assert result.summary["eval"]["eval"]["after"]["rewards/accuracies"] is None

    monkeypatch.undo()  # With no held-out pairs, the starting model runs once, for the drift.
    of_pairs = catto_jax.train(loaded, PAIRS, **keywords, reference_model="never/opened")
    assert logged(of_pairs) == logged(result)
    assert logged(of_pairs, "tokens") == logged(result, "tokens")
    with pytest.raises(UserError, match="row 1: no 'rejected' response, which the term 'dpo'"):
        catto_jax.train(loaded, alone)


def test_simpo_reads_no_reference():
    setup = TrainSettings("m", "d", loss_type="simpo")
    assert not schedule_of(setup).reads_reference and schedule_of(setup).reads_rejected
    assert schedule_of(TrainSettings("m", "d", loss_type="simpo", kl_weight=1)).reads_reference


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda p: p.chosen.confidence, "returns the shape"),
        (lambda p: p.chosen.logp.mean(), r"returns the shape \(\)"),
        (lambda p: p.chosen.logp[:, None], "returns the shape"),
        (lambda p: None, "returns no array"),
        (lambda p: p.chosen.mean(p.chosen.logp), "raised ValueError: sum"),
        (lambda p: p.chosen.log_p, "raised AttributeError"),
        (lambda p: np.exp(p.chosen.logp), "raised TracerArrayConversionError"),
        (lambda p: jnp.log(p.chosen.logp), "is not finite"),
        (
            lambda p: jnp.sqrt((p.chosen.logp - p.chosen.ref_logp) ** 2),
            "has a gradient that is not",
        ),
        (lambda p: p.chosen.logp - p.chosen.logp.mean(), "lets one pair's value depend"),
        (lambda p: p.chosen.token_logp.sum(axis=1), "counts the padding"),
    ],
)
def test_a_bad_term_is_named_before_the_model_or_the_data_is_opened(function, words, tmp_path):
    with pytest.raises(UserError, match=f"The term 'mine' {words}"):
        catto_jax.train("no/model", "no.jsonl", terms=[Term("mine", function)], output_dir=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        (lambda: [Term("a", certainty)] * 2, "'a' is named twice"),
        (lambda: [Term("dpo", certainty)], "'dpo' has the name of a built-in"),
        (lambda: [Term("calibration", certainty)], "name of a built-in"),
        (lambda: [Term("hinge", certainty)], "name of a built-in"),
        (lambda: [Term("my term", certainty)], "cannot be called 'my term'"),
        (lambda: [Term("a", certainty, float("nan"))], "'a' has the weight nan"),
        (lambda: [certainty], "Make each a catto.Term"),
    ],
)
def test_bad_names_and_weights(terms, words):
    with pytest.raises(UserError, match=words):
        catto_jax.train("no/model", "no.jsonl", terms=terms(), loss_type="hinge")


def test_a_term_that_fails_on_the_real_data_is_named(loaded, quick):
    def short(pairs):  # The made-up pairs have under 20 tokens.
        return jnp.where(pairs.chosen.length > 20, jnp.nan, pairs.chosen.logp)

    with pytest.raises(UserError, match="update 1: the loss became nan.*in the term 'short'"):
        rows = [row | {"chosen": " xyz" * 8} for row in PAIRS]
        catto_jax.train(loaded, rows, **quick, terms=[Term("short", short)])


def test_a_resume_from_python_knows_its_terms(loaded, quick, tmp_path):
    def train(*terms, steps=4, **more):
        return catto_jax.train(loaded, PAIRS, **quick | {"max_steps": steps}, terms=terms, **more)

    same = Term("certainty", certainty, lambda done: 0.1 * done)
    train(same, steps=2, output_dir=tmp_path / "r")
    for terms, words in (
        ([], "'certainty' is gone"),
        ([Term("certainty", lambda p: 2 * certainty(p), same.weight)], "computes something else"),
        ([Term("certainty", certainty, lambda done: 0.2 * done)], "the weight of the term"),
        ([Term("certainty", certainty, 0.1)], "the weight of the term"),
    ):
        with pytest.raises(UserError, match=words):
            train(*terms, output_dir=tmp_path / "r")
    assert logged(train(same, output_dir=tmp_path / "r")) == logged(train(same))


def test_a_file_of_terms_trains_sweeps_and_is_kept(
    catto, loaded, run_flags, quick, tmp_path, compiles
):
    (terms := tmp_path / "mine.py").write_text(FILE)
    flags, folder = run_flags | {"terms": terms}, run_flags["output_dir"]
    wanted = catto_jax.train(loaded, PAIRS, **quick, terms=[Term("certainty", certainty, 2)])
    catto("train", **flags | {"max_steps": 2}, certainty_weight=2)
    assert (folder / "terms.py").read_text() == FILE
    assert "--certainty_weight was 2.0 and is now 0.5" in catto.refusal("train", **flags)
    assert "Did you mean --certainty_weight?" in catto.refusal("train", **flags, certanty_weight=2)

    swept = flags | {"output_dir": tmp_path / "sweep", "grid": "certainty_weight=0,2"}
    assert catto("sweep", **swept)["finished"] == 2 and compiles() == 1
    off, on = csv.DictReader((tmp_path / "sweep/results.csv").read_text().splitlines())
    assert not off["certainty_loss"] and float(on["loss"]) == logged(wanted)[-1]

    terms.write_text(FILE.replace("**2", "**3"))
    message = catto.refusal("train", **flags, certainty_weight=2)
    assert "the file of terms" in message and (folder / "terms.py").read_text() == FILE
    result = catto("train", flagfile=folder / "flags.cfg", max_steps=4)
    assert tiny.logged(folder) == logged(wanted) and "Resuming after update 2" in catto.log
    assert result["certainty_loss"] == wanted.history[-1]["certainty_loss"]
    assert "“certainty”" in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [("x = 1", "does not set TERMS"), ("\nTERMS = [y]", "line 2: NameError"), ("(", "SyntaxError")],
)
def test_a_bad_file_of_terms(catto, run_flags, tmp_path, text, words):
    (terms := tmp_path / "mine.py").write_text(text)
    assert words in catto.refusal("train", **run_flags, terms=terms)
    assert not run_flags["output_dir"].exists()


def power(pairs, power):
    return pairs.chosen.mean(pairs.chosen.confidence**power)


def test_a_terms_setting_is_a_keyword_and_a_flag(catto, run_flags, tmp_path):
    """With the power 2 it is `certainty`, and with the power 0 it is 1."""
    how = run_flags | {"max_steps": 1, "output_dir": None}
    terms = [Term("p", power, settings={"power": 5}), Term("certainty", certainty)]
    (line,) = catto_jax.train(**how, terms=terms, p_power=2).history
    assert line["p_loss"] == pytest.approx(line["certainty_loss"], rel=1e-5)
    (line,) = catto_jax.train(**how, terms=terms, term_settings={"p_power": 0}).history
    assert line["p_loss"] == pytest.approx(1)
    with pytest.raises(UserError, match="Did you mean `p_power`"):
        catto_jax.train(**how, terms=terms, p_powr=2)
    with pytest.raises(UserError, match="`p_power='2'` is not allowed: it must be a number"):
        catto_jax.train(**how, terms=terms, p_power="2")

    (tmp_path / "terms.py").write_text(
        FILE.replace("(pairs):", "(pairs, power):")
        .replace("**2", "**power")
        .replace("weight=0.5", "settings={'power': 2}")
    )
    flags = run_flags | {"max_steps": 1, "terms": tmp_path / "terms.py"}
    assert catto("train", **flags, certainty_power=0)["certainty_loss"] == pytest.approx(1)
    saved = f"--flagfile={run_flags['output_dir'] / 'flags.cfg'}"
    assert catto("train", saved)["certainty_loss"] == pytest.approx(1)
    assert "--certainty_power was 0.0 and is now 2.0" in catto.refusal(
        "train", **flags, certainty_power=2
    )
    assert "Did you mean --eval_data?" in catto.refusal("train", **flags, eval_dta="q.jsonl")
    assert "Did you mean --certainty_power?" in catto.refusal("train", **flags, certainty_powr=1)


def test_a_setting_whose_keyword_is_ours_keeps_its_value_and_says_so(loaded, quick, caplog):
    term = Term("margin", lambda pairs, scale: scale + 0 * pairs.chosen.logp, settings={"scale": 3})
    run = catto_jax.train(loaded, PAIRS, **quick | {"max_steps": 1}, terms=[term], margin_scale=2)
    assert run.history[0]["margin_loss"] == pytest.approx(3)
    assert "`margin_scale` is taken" in caplog.text
