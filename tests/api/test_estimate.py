"""`estimate`, and `generate` with an estimator."""

import json
import math
import re
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import catto_jax
from catto_jax.inference import rescoring
from catto_jax.store import store

import endpoint
import tiny

SAMPLES = ["Paris", "paris.", "In Paris, France", "Lyon"]
ROW = {"question": "Capital of France?", "text": "Paris", "samples": SAMPLES}
LISTED = [{"text": x, "logprobs": [math.log(0.1)]} for x in SAMPLES]
ALL = ",".join(catto_jax.confidence.ESTIMATORS)


def scores(row, estimator, **keywords):
    return catto_jax.estimate([row], estimator=estimator, **keywords)[0]["scores"]


def test_each_estimator_by_hand():
    """The classes are the first two samples, the third and the fourth."""
    row = ROW | {"question": "Capital?", "samples": LISTED, "logprobs": [-0.5, -1.5]}
    entropy = -(math.log(0.2) + math.log(0.1)) / 2
    assert scores(row, ALL.removesuffix(",p_true")) == pytest.approx(
        {
            "mean_token": -1,
            "sequence": -2,
            "self_consistency": 0.5,
            "similarity": 0.75,
            "cocoa": -2 * 0.25,
            "semantic_entropy": -entropy,
            "discrete_entropy": -1.5 * math.log(2),
        }
    )


@pytest.mark.parametrize(
    ("row", "name", "confidence"),
    [
        (ROW, "similarity", 0.75),
        ({"text": "Paris", "samples": SAMPLES}, "similarity", 0.75),
        (
            ROW | {"logprobs": {"content": [{"token": "Paris", "logprob": -2}]}},
            "cocoa",
            math.exp(-0.5),
        ),
        ({"text": "Paris", "logprobs": [-1, -3]}, "mean_token", math.exp(-2)),
    ],
)
def test_the_default_is_the_best_that_the_rows_allow(row, name, confidence):
    lines = catto_jax.estimate([row])
    assert (lines.summary["estimator"], lines[0]["confidence"]) == (name, pytest.approx(confidence))


def test_a_table_with_other_names_loses_nothing(catto, tmp_path):
    """Its `Answer` is the one to judge, and must not pass for the right one."""
    rows = {"Question": ["Capital?"] * 3, "Answer": ["Paris", "Lyon", ""], "Gold": "Paris"}
    rows |= {"Sample 1": "Paris", "Sample 2": "Nice", "Confidence": 80, "Note": "=It was hard."}
    pd.DataFrame(rows).to_csv(data := tmp_path / "a.csv", sep=";", index=False)
    flags = {"data": data, "output": tmp_path / "out.jsonl"}
    assert "--columns=text=YOUR_FIELD" in catto.refusal("estimate", **flags)
    assert "accuracy" not in catto("estimate", **flags, columns="text=answer")

    result = catto("estimate", **flags, columns="text=answer,answers=gold")
    assert (result["accuracy"], result["no_confidence"]) == (pytest.approx(1 / 3), 1)
    lines = tiny.read_jsonl(flags["output"])
    assert [line["confidence"] for line in lines] == [0.5, 0, None]
    assert (lines[0]["given_confidence"], lines[0]["Note"]) == ("80", "=It was hard.")
    assert catto("evaluate", predictions=flags["output"], resamples=0)["auroc"] == 1


@pytest.mark.parametrize(
    ("row", "keywords", "message"),
    [
        (
            ROW,
            {"estimator": "cocoa"},
            "needs log-prob.*row 1 has no 'logprobs'.*run as it is: self_c",
        ),
        (ROW, {"estimator": "p_true"}, "p_true needs a model"),
        ({"text": "Paris"}, {}, "similarity needs samples.*No other can run"),
        ({"text": "a"}, {"estimator": "p_true", "model": "none"}, "has no 'question'"),
        (ROW, {"estimator": "cocao"}, "Did you mean cocoa"),
        (ROW, {"similarity": "judge"}, "asks a model"),
        (ROW, {"similarity": lambda *_: 7}, "Give 0 to 1"),
        (ROW | {"logprobs": [0.9]}, {}, "at most 0"),
        (ROW | {"samples": "Paris | Lyon"}, {}, "'samples' is not a list"),
        (ROW, {"estimator": catto_jax.Estimator("mine", lambda x: x.logit)}, "have no 'logit'"),
        (ROW, {"estimator": catto_jax.Estimator("mine", lambda x: x.same)}, "one score for each"),
    ],
)
def test_what_cannot_run_is_refused(row, keywords, message):
    with pytest.raises(catto_jax.UserError, match=message):
        catto_jax.estimate([row], **keywords)


@pytest.mark.parametrize("answers", [["8"], ["yes"], [], ["eight"]])
def test_the_right_answers_have_no_say_in_a_confidence(answers):
    rows = [{"text": "Yes, I count 8", "samples": ["Yes, I count 9"]}, ROW, ROW]
    rows += [{"text": "I do not know", "samples": ["Unanswerable"]}]
    labelled = [row | {"answers": ["Paris"] if row is ROW else answers} for row in rows]
    found = [[x["scores"] for x in catto_jax.estimate(each)] for each in (rows, labelled)]
    assert found[0] == found[1]


def test_new_rows_are_read_as_the_fitted_ones_were():
    """Those had numbers for answers, so only the number is compared."""
    row = {"text": "I count 8", "samples": ["I count 9"]}
    fitted = catto_jax.calibrate(catto_jax.estimate([row | {"answers": [x]} for x in "8989"]))
    assert catto_jax.estimate([row])[0]["scores"] == {"similarity": 0.5}
    assert catto_jax.estimate([row], calibrator=fitted)[0]["scores"] == {"similarity": 0}


def test_long_answers_keep_their_order_and_other_fields_their_place():
    others = {"probs": [0.1, 0.9], "made_by": "a system", "confidence": 3, "skipped": "no"}
    rows = [{"text": "x", "logprobs": [-n], "correct": n < 300} | others for n in (299, 300)]
    lines = catto_jax.estimate(rows, estimator="sequence")
    assert catto_jax.evaluate(lines, resamples=0)["auroc"] == 1
    assert [lines[0][f"given_{x}"] for x in ("made_by", "confidence")] == ["a system", 3]


def test_a_model_takes_the_place_of_nothing_that_a_calibrator_was_fitted_on(speaker):
    prose = {f"sample_{i}": "It is Paris, as far as I know." for i in (1, 2)}
    rows = [{"question": "Where?", "text": "Paris", "correct": i % 2} | prose for i in range(4)]
    how = {"model": speaker, "dtype": "float32"}
    fitted = catto_jax.calibrate(catto_jax.estimate(rows, **how))
    with pytest.raises(catto_jax.UserError, match="was fitted on the rows' own"):
        catto_jax.estimate([{"question": "Where?", "text": "Paris"}], calibrator=fitted, **how)
    listed = catto_jax.estimate([rows[0] | {"logprobs": [0]}], calibrator=fitted, **how)
    assert listed[0]["made_by"]["of_rows"] == ["samples"]


def test_a_users_own_estimator_and_similarity(catto, file, tmp_path):
    (tmp_path / "own.py").write_text(
        "import catto_jax as catto\n"
        "ESTIMATORS = [catto.Estimator('votes', lambda x: x.similarities.sum(axis=1))]\n"
        "def similarity(question, answer, other):\n    return len(other) == 4\n"
    )
    own = {"estimator": tmp_path / "own.py", "similarity": tmp_path / "own.py"}
    data = file([ROW | {"correct": i % 2} for i in range(4)])
    catto("estimate", data=data, output=tmp_path / "out.jsonl", **own)
    line = tiny.read_jsonl(tmp_path / "out.jsonl")[0]
    assert line["scores"] == {"votes": 3} and 0.5 < line["confidence"] < 1

    fitted = catto_jax.calibrate(tmp_path / "out.jsonl", scores="votes")
    with pytest.raises(catto_jax.UserError, match="fitted on votes. Give it again"):
        catto_jax.estimate([ROW], calibrator=fitted)
    assert catto_jax.estimate([ROW], calibrator=fitted, **own)[0]["confidence"] == pytest.approx(
        0.5
    )


@pytest.mark.parametrize(
    ("labels", "logits", "wanted"),
    [
        (["neutral", "ENTAILMENT"], np.log([[1, 3]]), 0.75),
        (["score"], np.log([4]), 0.8),
        ([], 0, 0.6),
    ],
)
def test_a_model_of_entailment_of_pairs_or_of_embeddings(
    tmp_path, monkeypatch, labels, logits, wanted
):
    """Beside a stand-in for sentence-transformers, which is in an extra."""
    config = {"model_type": "bert", "architectures": ["BertModel"]}
    if labels:
        config |= {
            "architectures": ["BertForSequenceClassification"],
            "id2label": dict(enumerate(labels)),
        }
    (tmp_path / "config.json").write_text(json.dumps(config))
    row, library = ROW | {"samples": ["Lyon"]}, mock.Mock()
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(catto_jax.UserError, match="install the extra"):
        scores(row, "similarity", similarity=tmp_path)

    library.CrossEncoder().predict.return_value = logits
    library.SentenceTransformer().encode.return_value = np.array([[1, 0], [0.6, 0.8]])
    monkeypatch.setitem(sys.modules, "sentence_transformers", library)
    assert scores(row, "similarity", similarity=tmp_path) == {"similarity": pytest.approx(wanted)}
    if labels:  # The sample is the premise.
        (pairs,), _ = library.CrossEncoder().predict.call_args
        assert pairs == [("Capital of France? Lyon", "Capital of France? Paris")]


def labelled(count):
    """An answer that k of 4 samples repeat is right with a chance of k / 4."""
    rng = np.random.RandomState(count)
    return [
        {"id": f"{count}/{i}", "text": "x", "samples": [*"x" * k, *"y" * (4 - k)]}
        | {"logprobs": [-rng.exponential()], "correct": bool(rng.uniform() < k / 4)}
        for i, k in enumerate(rng.randint(5, size=count).tolist())
    ]


@pytest.mark.parametrize("fit", [{}, {"scores": "similarity,mean_token"}])
def test_one_file_takes_a_new_answer_to_a_decision(tmp_path, fit):
    lines = catto_jax.estimate(labelled(600), estimator="similarity,mean_token,cocoa")
    catto_jax.calibrate(lines, target_accuracy=0.7, output=(path := tmp_path / "c.json"), **fit)
    new = [{"text": x, "samples": [*"xxxx"], "logprobs": [-1]} for x in ("x", "y", "")]
    found = catto_jax.estimate(new, calibrator=path)
    assert [line["abstain"] for line in found] == [False, True, True]
    assert found[0]["confidence"] > 0.8 and "cocoa" not in found[0]["scores"]

    decided = catto_jax.decide(lines[:5], calibrator=path, task_loss="abstain", risk=0.5)
    calibrated = catto_jax.estimate(labelled(600)[:5], calibrator=path)
    assert [x["confidence"] for x in decided] == pytest.approx(
        [x["confidence"] for x in calibrated]
    )

    other = catto_jax.estimate(new, estimator="self_consistency")
    with pytest.raises(catto_jax.UserError, match="similarity"):
        catto_jax.evaluate(other, calibrator=path)
    with pytest.raises(catto_jax.UserError, match="has the estimator self_consistency"):
        catto_jax.estimate(new, calibrator=path, estimator="self_consistency")
    with pytest.raises(catto_jax.UserError, match="compares answers by function:max"):
        catto_jax.estimate(new, calibrator=path, similarity=max)


def test_evaluate_compares_the_estimators(tmp_path):
    lines = catto_jax.estimate(labelled(300), estimator="similarity,mean_token")
    result = catto_jax.evaluate(lines, resamples=100, report=tmp_path / "report.html")
    own, usual = result["estimators"].values()
    assert (own["auroc"], own["prr"]) == pytest.approx((result["auroc"], result["prr"]))
    assert own["auroc_gain"] == pytest.approx(own["auroc"] - usual["auroc"])
    for name in ("auroc_gain", "prr_gain"):
        assert 0 < own["intervals"][name][0] < own[name] < own["intervals"][name][1]
    assert (own["cost"], usual["cost"]) == ("4 samples, comparisons by words", "log-probabilities")
    assert "Gains are over mean_token" in (tmp_path / "report.html").read_text()


@pytest.fixture
def speaker(tmp_path):
    """It writes "ab", "ac", "db" or "dc", and its tokens are those that a tokenizer would give."""
    steps = {"\n": "ad", "a": "bc", "d": "bc", "b": ["</s>"], "c": ["</s>"]}
    return tiny.write_reciter(tmp_path / "speaker", steps)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_our_own_answer_gets_the_same_confidence_both_ways(speaker, dtype, tolerance):
    model, asked = catto_jax.load(speaker, dtype=dtype), ["Why?", "Why so?"]
    written = catto_jax.generate(model, asked, estimator=ALL, num_samples=6)
    assert written[0]["text"] == catto_jax.generate(model, asked, temperature=0)[0]["text"]
    texts = [{"question": x["question"], "text": x["text"]} for x in written]
    for rows in (written, texts):  # The second draws the same samples again.
        again = catto_jax.estimate(rows, model=model, estimator=ALL, num_samples=6)
        for ours, theirs in zip(written, again, strict=True):
            assert theirs["scores"] == pytest.approx(ours["scores"], abs=tolerance)
            assert "correct" not in theirs

    plain = catto_jax.generate(model, asked)
    again = catto_jax.estimate(plain, model=model)
    assert again[1]["confidence"] == pytest.approx(plain[1]["confidence"], abs=tolerance)
    with pytest.raises(
        catto_jax.UserError, match="cocoa needs samples.*mean_token, sequence, p_true"
    ):
        catto_jax.generate(model, asked, estimator="cocoa")


def test_p_true_and_a_judge_read_yes_against_no(server):
    server.answer = lambda _: endpoint.chat_reply({"Yes": 0.6, "No": 0.2})
    hosted = {"model": "m", "base_url": server.url, "similarity": "judge"}
    found = scores(ROW, "p_true,similarity", **hosted)
    assert found == pytest.approx({"p_true": 0.75, "similarity": (2 + 2 * 0.75) / 4})
    with pytest.raises(catto_jax.UserError, match="name a local model"):
        scores(ROW, "sequence", **hosted)


def test_an_interrupted_run_keeps_its_finished_rows(catto, speaker, file, tmp_path, monkeypatch):
    rows = [{"question": "Why" + " so" * i, "text": "ab"} for i in range(3)]
    flags = {"data": file(rows), "model": speaker, "output": tmp_path / "o", "dtype": "float32"}
    asked, token_stats = [], rescoring.token_stats

    def fails_once(model, examples, *rest):
        asked.append(len(examples))
        if len(asked) == 2:
            raise OSError("No space left")
        return token_stats(model, examples, *rest)

    monkeypatch.setattr(store, "_AT_A_TIME", 2)
    monkeypatch.setattr(rescoring, "token_stats", fails_once)
    catto.refusal("estimate", **flags)
    assert catto("estimate", **flags)["no_confidence"] == 0 and asked == [2, 1, 1]


def test_word_overlap_ranks_real_answers(shared_data):
    """Plain word-overlap F1 has an AUROC of 0.816 on these."""
    path = shared_data / "sampled_answers/llama2_7b_triviaqa.jsonl"
    lines = catto_jax.estimate(path)
    assert len(lines) == 2000
    assert catto_jax.evaluate(lines, resamples=0)["auroc"] > 0.816


def test_a_confidence_of_ones_own_must_be_a_share():
    mine = catto_jax.Estimator("mine", lambda x: x.token_logps.sum(axis=1), lambda x: x)
    with pytest.raises(catto_jax.UserError, match="mine fails.* from 0 to 1"):
        catto_jax.estimate([{"text": "Lima", "logprobs": [-0.1]}], estimator=mine)


def test_a_share_of_samples_is_no_probability_until_it_is_fitted():
    """Right answers are 30% of those that no sample repeats, and 80% of those that all do."""
    rows = [ROW | {"samples": ["Lyon"] * 2, "correct": i < 30} for i in range(100)]
    rows += [ROW | {"samples": ["Paris"] * 2, "correct": i < 80} for i in range(100)]
    lines = catto_jax.estimate(rows)
    found = catto_jax.estimate([rows[0], rows[-1]], calibrator=catto_jax.calibrate(lines))
    assert [line["confidence"] for line in found] == pytest.approx([0.3, 0.8], abs=0.02)
    with pytest.raises(catto_jax.UserError, match=r"They show `target_accuracy=0\.[67]") as refusal:
        catto_jax.calibrate(lines, target_accuracy=0.8)
    shown = float(re.findall(r"target_accuracy=([\d.]+)", str(refusal.value))[0])
    assert catto_jax.calibrate(lines, target_accuracy=shown).abstention["coverage"] == 0.5


def test_a_table_goes_in_and_a_table_comes_out(tmp_path):
    rows = [ROW | {"text": text, "Is Right": text == "Paris"} for text in ("Paris", "=é+1", "") * 9]
    lines = catto_jax.estimate(rows, output=(path := tmp_path / "out.csv"))
    table = pd.read_csv(path)
    assert [*table.text[:2]] == ["Paris", "'=é+1"] and [*table.confidence[:2]] == [0.75, 0]
    with pytest.raises(catto_jax.UserError, match="name the field that does"):
        catto_jax.calibrate(path)
    of_table, of_lines = (catto_jax.calibrate(x, columns="correct=Is Right") for x in (path, lines))
    assert of_table.summary["weights"] == of_lines.summary["weights"]
