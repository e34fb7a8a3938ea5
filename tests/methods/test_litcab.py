import jax
import numpy as np
import pytest
import scipy.special

import catto_jax
from catto_jax.data.packing import Example
from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.grading.grader import Grader
from catto_jax.grading.settings import AnswerSettings
from catto_jax.inference.forward import token_states, token_stats
from catto_jax.inference.rescoring import Rescorer
from catto_jax.inference.responses import Responses
from catto_jax.methods.litcab.answerer import Answerer
from catto_jax.methods.litcab.answers import Answer, Answered
from catto_jax.methods.litcab.baselines import with_temperature
from catto_jax.methods.litcab.fitting import Head
from catto_jax.methods.litcab.settings import FitSettings, LitcabSettings
from catto_jax.models import litcab
from catto_jax.store import Store

import naive
import tiny


@pytest.mark.parametrize(("rank", "loss"), [(0, "margin"), (3, "cross_entropy")])
def test_only_a_fitted_layer_changes_probabilities_and_never_the_model(model, rank, loss):
    frozen = catto_jax.load(model("gemma2"), dtype="float32").for_scoring()
    arch, rng = frozen.spec.architecture, np.random.RandomState(rank)
    parts = [np.int32(rng.randint(4, tiny.VOCAB, n)) for n in (9, 3, 5, 1)]
    examples, before = [Example(parts[0], tuple(parts[1:]))], jax.tree.map(np.array, frozen.weights)

    def logps(layer):
        return [stats.target_logp for stats in next(token_stats(frozen, examples, "", layer))]

    start = litcab.new_layer(arch, rank, seed=0)
    np.testing.assert_allclose(np.concatenate(logps(start)), np.concatenate(logps(None)), atol=1e-6)

    group = list(map(Answer, next(token_states(frozen, examples, "")), parts[1:]))
    settings = FitSettings(loss=loss, tied=False, learning_rate=0.01, batch_size=2)
    head = Head(frozen.spec, frozen.weights["embed_tokens.weight"])
    (_, first), *_, (fitted, last) = head.epochs(start, [group], settings, seed=0)
    scores = np.array([each.mean() for each in logps(None)])
    scores = np.exp(scores) if loss == "margin" else scores
    assert last < first == pytest.approx(np.maximum(1 + scores[1:] - scores[0], 0).sum(), abs=1e-4)

    jax.tree.map(np.testing.assert_array_equal, frozen.weights, before)
    matrix = fitted["weight"] @ fitted["down"] if rank else fitted["weight"]
    plain = naive.logits(arch, frozen.weights, [*parts[0], *parts[1]])[8:-1]
    wanted = jax.nn.log_softmax(plain + group[0].states @ matrix.T + fitted["bias"][None])
    np.testing.assert_allclose(logps(fitted)[0], wanted[np.arange(3), parts[1]], atol=1e-4)


@pytest.fixture
def flags(catto, model, file, tmp_path):
    """Every other question's answer is what the model says greedily."""
    rows = [{"id": i, "question": f"{i * 37} why?"} for i in range(30)]
    asking = {"model": model(), "dtype": "float32", "max_new_tokens": 4}
    catto("generate", **asking, data=file(rows), output=tmp_path / "g.jsonl", temperature=0)
    said = [line["answer"] for line in tiny.read_jsonl(tmp_path / "g.jsonl")]
    rows = [row | {"answer": row["id"] % 2 and said[row["id"]] or "no"} for row in rows]
    data = {"train_data": file(rows[:20]), "eval_data": file(rows[20:], "held.jsonl")}
    paper = {"rank": 0, "tied": False, "greedy_right_only": False, "platt": False}
    return asking | data | paper | {"output_dir": tmp_path / "litcab"}


def confidences(path):
    return [line["confidence"] for line in tiny.read_jsonl(path)]


@pytest.mark.slow
def test_from_samples_to_a_layer_that_generate_and_score_use(catto, flags, tmp_path, monkeypatch):
    other = tiny.write_model(tmp_path / "other", "llama3", seed=1)
    flags |= {"learning_rate": 0.02, "batch_size": 6, "reference_model": flags["model"]}
    result, folder = catto("litcab", **flags), flags["output_dir"]
    assert 0 < result["before"]["accuracy"] == result["after"]["accuracy"] < 1
    assert min(result["validation_brier"]) < result["validation_brier"][0]
    assert result["after"]["top_brier"] != result["before"]["top_brier"]
    assert set(result["baselines"]) == {
        *("temperature", "litcab_temperature", "platt", "whole_answer", "p_ik", "self_consistency"),
        *("elicitation", "elicitation_ensemble", "yes_no", "daca", "label_smoothing"),
    }
    unread = result["baselines"]["elicitation"]
    assert (unread["n"], unread["no_confidence"], unread["ece"]) == (10, 10, None)
    assert "max_new_tokens" not in catto.log  # That setting is not the limit of its replies.
    # A reference that is the model itself asks for no change.
    assert confidences(folder / "daca.jsonl") == pytest.approx(
        confidences(folder / "yes_no.jsonl"), abs=1e-4
    )

    using = {"data": flags["eval_data"], "output": tmp_path / "out.jsonl", "litcab": folder}
    using |= {"model": flags["model"], "dtype": "float32"}
    catto("generate", **using, temperature=0, max_new_tokens=4)
    assert confidences(using["output"]) == pytest.approx(
        confidences(folder / "after.jsonl"), abs=1e-4
    )
    assert "other weights" in catto.refusal("generate", **using | {"model": other})

    def scored(**changes):
        catto(
            "score",
            **using | {"data": tiny.write_jsonl(tmp_path / "q.jsonl", tiny.PAIRS)} | changes,
        )
        return tiny.read_jsonl(using["output"])[0]["chosen_logp"]

    assert abs(scored() - scored(litcab="")) > 0.01
    assert "is no layer" in catto.refusal("generate", **using | {"litcab": flags["eval_data"]})

    for name in ("sampler.Sampler.run", "forward.target_states", "forward.target_logps"):
        monkeypatch.setattr(f"catto_jax.inference.{name}", None)
    monkeypatch.setattr(Head, "epochs", None)
    assert catto("litcab", **flags) == result


def test_questions_with_no_wrong_sample(catto, flags, tmp_path):
    flags["grade"] = tmp_path / "lenient.py"
    flags["grade"].write_text("def grade(question, reply):\n    return True\n")
    assert "none of the 16 questions has a wrong sample" in catto.refusal("litcab", **flags)


def made_up_answers(count, arch, matrix, rng):
    """Each token is the likeliest one."""
    states = [rng.randn(1 + i % 3, arch.hidden_size).astype(np.float32) for i in range(count)]
    return [Answer(each, np.int32((each @ matrix.T).argmax(axis=1))) for each in states]


@pytest.mark.parametrize(("rank", "dtype"), [(0, "float32"), (3, "bfloat16")])
def test_a_tied_layer_is_the_output_matrix_times_a_small_one(model, rank, dtype):
    spec, rng = catto_jax.load(model(), dtype=dtype).spec, np.random.RandomState(0)
    arch = spec.architecture
    matrix = 0.3 * rng.randn(arch.vocab_size, arch.hidden_size).astype(np.float32)
    settings = FitSettings(tied=True, learning_rate=0.01, batch_size=1)
    groups, start = [made_up_answers(3, arch, matrix, rng)], litcab.new_layer(arch, rank, seed=0)
    (_, first), *_, (fitted, last) = Head(spec, matrix).epochs(start, groups, settings, seed=0)
    assert last < first - 0.05 and jax.tree.map(np.shape, fitted) == jax.tree.map(np.shape, start)
    both = np.column_stack([fitted["weight"], fitted["bias"]])
    assert arch.vocab_size > 2 * arch.hidden_size and np.abs(both).max() > 0.01
    np.testing.assert_allclose(matrix @ np.linalg.lstsq(matrix, both)[0], both, atol=1e-5)


def test_the_temperature_has_the_least_brier_score(model):
    spec, rng = catto_jax.load(model(), dtype="float32").spec, np.random.RandomState(0)
    arch = spec.architecture
    matrix = rng.randn(arch.vocab_size, arch.hidden_size).astype(np.float32)
    answers, right = made_up_answers(40, arch, matrix, rng), np.arange(40) < 12

    def brier(t):
        logps = (scipy.special.log_softmax(a.states @ matrix.T / t, axis=1) for a in answers)
        return np.mean((np.exp([each.max(axis=1).mean() for each in logps]) - right) ** 2)

    parts = [
        Answered([], [{"correct": x} for x in right[rows]], answers[rows], np.zeros(0))
        for rows in (slice(10), slice(10, None))
    ]
    found, wanted = with_temperature(Head(spec, matrix), {}, *parts), np.geomspace(0.25, 4, 400)
    assert 1.1 < found["temperature"] == pytest.approx(min(wanted, key=brier), rel=0.02)


def test_answers_that_share_a_pass_get_their_own_states(model, tmp_path, monkeypatch):
    loaded = catto_jax.load(model(), dtype="float32")
    rescorer, golds = Rescorer(loaded), {"1 why?": "red", "2 why?": "blue", "3 why?": "tan"}
    questions = [
        OpenQuestion(i, "", asked, (gold,)) for i, (asked, gold) in enumerate(golds.items())
    ]

    def responses(question, *texts):
        (samples,) = rescorer.texts([question], [texts])
        tokens = [x.tolist() for x in rescorer.text_examples([question], [texts])[0].responses]
        own = [
            Sample(s.text, s.logps, s.ends, False, t) for s, t in zip(samples, tokens, strict=True)
        ]
        return Responses({"greedy": own[:1], "samples": own[1:]})

    said = [("red", "pink", "red"), ("grey", "green", "gold"), ("black", "tan", "black")]
    found = [responses(q, *texts) for q, texts in zip(questions, said, strict=True)]
    monkeypatch.setattr(Answerer, "respond", lambda *_, **__: found)

    def for_fitting(**settings):
        grader = Grader(questions, AnswerSettings())
        answerer = Answerer(loaded, grader, Store(tmp_path), LitcabSettings(**settings))
        return answerer.for_fitting(questions)

    greedy, groups, counts = for_fitting(greedy_right_only=False)
    assert counts == {"used": 3, "with_gold_as_right": 1, "no_wrong_sample": 0}
    wanted = [("red", "pink"), ("blue", "grey", "green", "gold"), ("tan", "black")]
    for i, texts in enumerate(wanted):
        answers = [*zip(texts, groups[i], strict=True), (said[i][0], greedy.answers[i])]
        for text, answer in answers:
            alone = rescorer.text_examples([questions[i]], [[text]])
            (own,) = next(token_states(loaded.for_scoring(), alone, ""))
            np.testing.assert_allclose(answer.states[-1], own[-1], atol=1e-4)
    *_, counts = for_fitting(greedy_right_only=True)
    assert counts == {"used": 1, "with_gold_as_right": 0, "no_wrong_sample": 0, "greedy_wrong": 2}


def test_the_saved_layer_and_map_give_the_same_confidences(catto, flags, tmp_path, monkeypatch):
    flags = {k: v for k, v in flags.items() if v is not False} | {"rank": 2}  # So, the defaults.
    result = catto("litcab", **flags, baselines="none", num_train_epochs=1)
    assert result["after"]["top_brier"] < result["before"]["top_brier"] - 0.01
    using = {"model": flags["model"], "dtype": "float32", "temperature": 0, "max_new_tokens": 4}
    using |= {"data": flags["eval_data"], "output": tmp_path / "out.jsonl"}
    using["calibrator"] = flags["output_dir"] / "calibrator.json"
    catto("generate", **using, litcab=flags["output_dir"])
    after = confidences(flags["output_dir"] / "after.jsonl")
    assert confidences(using["output"]) == pytest.approx(after, abs=1e-4)
    assert "fitted on" not in catto.log
    monkeypatch.setattr("catto_jax.grading.words.matches", lambda *_, **__: False)
    assert "none of the 16 questions has a right greedy" in catto.refusal("litcab", **flags)


def test_an_ungraded_answer_is_counted_and_nothing_is_fitted_to_it(catto, flags, tmp_path):
    grader = tmp_path / "grader.py"
    grader.write_text(
        "def grade(question, reply):\n    return [True, False, None][question.id % 3]\n"
    )
    result = catto("litcab", **flags | {"baselines": "platt"}, grade=grader)
    for summary in (result["before"], result["after"], result["baselines"]["platt"]):
        # Of the ids 20 to 29, three are right, three wrong and four ungraded.
        assert (summary["n"], summary["accuracy"], summary["ungraded"]) == (6, 0.5, 4)
    assert catto("evaluate", predictions=flags["output_dir"] / "after.jsonl")["ungraded"] == 4
