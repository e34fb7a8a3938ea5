"""What a notebook needs: results that draw themselves, and Python's own values as arguments."""

import sys
import types

import pytest

import catto_jax

import tiny


def drawn(axes):
    return {line.get_label(): list(line.get_ydata()) for line in axes.get_lines()}


def test_a_run_plots_its_history(loaded, quick):
    run = catto_jax.train(loaded, tiny.random_pairs(20), **quick)
    losses, tokens = map(drawn, run.plot().axes[:2])
    assert losses["dpo_loss"] == [line["dpo_loss"] for line in run.history]
    assert tokens["accuracy"] == [line["token_accuracy"] for line in run.history]


def test_an_evaluation_plots_accuracy_against_confidence():
    def rows(confidence):
        return [{"id": i, "confidence": confidence, "correct": i < 3} for i in range(4)]

    (dots,) = catto_jax.evaluate(rows(0.95), resamples=0).plot().axes[0].collections[1:]
    assert dots.get_offsets().tolist() == [pytest.approx([0.95, 0.75])]
    axes = catto_jax.evaluate(rows(0.95), compare_to=rows(0.55), resamples=0).plot().axes[0]
    places = {line.get_label(): line.get_xdata()[0] for line in axes.get_lines()}
    assert (places["baseline"], places["predictions"]) == pytest.approx((0.55, 0.95))
    with pytest.raises(catto_jax.UserError, match="no labels"):
        catto_jax.evaluate([{"confidence": 0.5}]).plot()


def test_a_question_may_be_a_string(loaded):
    as_rows = catto_jax.generate(loaded, [{"question": "Why?"}], max_new_tokens=2)
    assert catto_jax.generate(loaded, ["Why?"], max_new_tokens=2) == as_rows


def test_columns_may_be_a_dict(loaded):
    columns = {"question": "q", "choices": ["x", "y"]}
    found = catto_jax.score(loaded, [{"q": "Why?", "x": "no", "y": "so"}], columns=columns)
    assert found == catto_jax.score(loaded, [{"question": "Why?", "choices": ["no", "so"]}])
    with pytest.raises(TypeError, match="without a comma"):
        catto_jax.score(loaded, [{"q,": "Why?"}], columns={"question": "q,"})


def test_long_work_shows_a_bar_in_a_notebook_and_not_in_a_pipe(loaded, monkeypatch, capsys):
    catto_jax.generate(loaded, ["Why?"], max_new_tokens=2)
    assert "0/1" not in capsys.readouterr().err
    jupyter = types.SimpleNamespace(get_ipython=lambda: types.SimpleNamespace(kernel=object()))
    monkeypatch.setitem(sys.modules, "IPython", jupyter)
    catto_jax.generate(loaded, ["Why?"], max_new_tokens=2)
    assert "0/1" in capsys.readouterr().err
