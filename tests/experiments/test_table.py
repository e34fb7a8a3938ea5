import csv
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

import catto_jax
from catto_jax.experiments.table import run as cells
from catto_jax.experiments.table.averages import Averages
from catto_jax.experiments.table.models import named_models
from catto_jax.experiments.table.results import compared
from catto_jax.inference.sets import EvaluationSet
from catto_jax.models import weights
from catto_jax.reports import plots
from catto_jax.reports.comparison import frame_of
from catto_jax.reports.measures import Measured

import endpoint
import tiny


@pytest.fixture
def flags(model, file, tmp_path, monkeypatch):
    """Two models on two sets. Drawing would take most of the time."""
    monkeypatch.setattr(plots, "save", lambda *_: None)
    monkeypatch.setattr(plots, "data_uri", lambda _: "")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model(), "first")
    tiny.write_model(Path("second"), "llama3", seed=1)
    for seed, name in enumerate("ab"):
        file(tiny.random_questions(24, seed), f"{name}.jsonl")
    named = {"models": "first,second", "eval_data": "a.jsonl,b.jsonl", "output_dir": "table"}
    return named | {"dtype": "float32", "resamples": 0}


@pytest.fixture
def calls(monkeypatch):
    """`calls()` counts the cells scored and the models read since it was last asked."""
    scored, loaded, score, load = [], [], EvaluationSet.predict, weights.load_weights
    monkeypatch.setattr(
        EvaluationSet, "predict", lambda *a, **k: scored.append(1) or score(*a, **k)
    )
    monkeypatch.setattr(weights, "load_weights", lambda *a, **k: loaded.append(1) or load(*a, **k))

    def counts():
        found = len(scored), len(loaded)
        scored.clear(), loaded.clear()
        return found

    return counts


def table(name="results.csv", keys=("model", "set")):
    rows = csv.DictReader(Path("table", name).read_text().splitlines())
    return {tuple(row[key] for key in keys): row for row in rows}


def test_cells_hold_what_each_models_scores_give(catto, flags):
    assert catto("table", **flags, confidence_at="2,1")["finished"] == 4
    rows, accuracy = table(), {}
    for (model, name), row in rows.items():
        catto("score", model=model, data=f"{name}.jsonl", output="alone.jsonl", dtype="float32")
        lines = tiny.read_jsonl(Path("alone.jsonl"))
        assert tiny.read_jsonl(Path("table", row["predictions"])) == lines
        probs = [(softmax(line["logits"]), line["label"]) for line in lines]
        accuracy[model, name] = np.mean([p.argmax() == label for p, label in probs])
        wanted = {
            "n": 24,
            "accuracy": accuracy[model, name],
            "mean_confidence": np.mean([p.max() for p, _ in probs]),
            "brier": np.mean([np.square(p - np.eye(len(p))[label]).sum() for p, label in probs]),
            "confidence_at_1": np.mean([p[label] for p, label in probs]),
            "even_accuracy": np.mean([1 / len(p) for p, _ in probs]),
        }
        assert {key: float(row[key]) for key in wanted} == pytest.approx(wanted)
    gains = [accuracy["second", name] - accuracy["first", name] for name in "ab"]
    assert [float(rows["second", n]["accuracy_difference"]) for n in "ab"] == pytest.approx(gains)
    assert any(gains) and not rows["first", "a"]["accuracy_difference"]

    average = table("averages.csv", ("model", "measure"))["second", "accuracy"]
    own = [accuracy["second", name] for name in "ab"]
    assert float(average["average"]) == pytest.approx(np.mean(own))
    assert float(average["difference"]) == pytest.approx(np.mean(gains))
    markdown, latex = (Path(f"table/results.{kind}").read_text() for kind in ("md", "tex"))
    shown = [f"{value:.3f}" for value in (*own, np.mean(own))]
    assert f"| second | {' | '.join(shown)} |" in markdown
    assert rf"second & {' & '.join(shown)} \\" in latex
    signed = [f"{value:+z.3f}".replace("-", "−") for value in (*gains, np.mean(gains))]
    assert f"| second − first | {' | '.join(signed)} |" in markdown
    assert f"| second | 24 | {own[0]:.3f} |" in markdown.partition("## a\n")[2]
    assert (
        f'<a href="{rows["second", "a"]["predictions"]}">' in Path("table/report.html").read_text()
    )
    assert "Confidence@2" in Path("table/report.html").read_text()


def test_a_cell_is_known_by_its_content(catto, flags, calls, file, monkeypatch):
    # Measuring would take most of the time.
    measured = Measured({"n": 24, "skipped": 0}, {}, None)
    monkeypatch.setattr(cells, "measure", lambda *_, **__: measured)
    catto("table", **flags | {"eval_data": "a.jsonl"})
    assert calls() == (2, 2)
    catto("table", **flags)
    assert calls() == (2, 2)
    before = table()["second", "b"]["predictions"]
    Path("second").rename("moved")
    Path("b.jsonl").rename("moved.jsonl")
    flags |= {"models": "new=moved,first", "eval_data": "a.jsonl,c=moved.jsonl"}
    catto("table", **flags)
    assert calls() == (0, 0) and table()["new", "c"]["predictions"] == before
    whole = Path("table", before).read_text()
    Path("table", before).write_text(whole.partition("\n")[2])
    catto("table", **flags)
    assert calls() == (1, 1) and Path("table", before).read_text() == whole

    tiny.write_model(Path("moved"), "llama3", seed=2)
    catto("table", **flags)
    assert calls() == (2, 1) and table()["new", "c"]["predictions"] != before
    tiny.write_tokenizer(Path("moved"), f"?{tiny.TEMPLATE}")
    catto("table", **flags)
    assert calls() == (2, 1)
    first, *others = tiny.read_jsonl(Path("a.jsonl"))
    file([first | {"answer": int(not first["answer"])}, *others], "a.jsonl")
    catto("table", **flags)
    assert calls() == (2, 2)


def test_a_model_that_fails_is_marked_and_tried_again(catto, flags, calls):
    flags |= {"eval_data": "a.jsonl"}
    Path("second/model.safetensors").rename("kept")
    Path("second/model.safetensors").write_bytes(b"torn")
    result = catto("table", **flags | {"models": "second,first"})
    assert result["finished"] == 1 and [*result["failed"]] == ["second on a"]
    row = table()["second", "a"]
    assert row["status"] == "failed" and "model.safetensors" in row["error"] and not row["ece"]
    assert "| second | 1 failed | – |" in Path("table/results.md").read_text()
    assert "Every cell failed" in catto.refusal("table", **flags | {"models": "./absent/"})
    Path("kept").rename("second/model.safetensors")
    calls()
    assert catto("table", **flags)["finished"] == 2 and calls() == (1, 1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"eval_data": "a.jsonl,law=absent.jsonl"}, "The set 'law'"),
        ({"eval_data": "a.jsonl,pairs.jsonl"}, "The set 'pairs' holds pairs"),
        ({"eval_data": "a.jsonl,blank.jsonl"}, "The set 'blank'"),
        ({"eval_data": "a=a.cfg", "answer_by": "text"}, "--answer_by would change no set"),
        ({"models": "x=first,x=second"}, "two models called 'x'"),
        ({"models": "x="}, "cannot read 'x='"),
        ({"baseline": "third"}, "--baseline=third must be one of first, second"),
        ({"confidence_at": "0"}, "from 1 to 1024"),
        ({"output_dir": "first"}, "holds something else"),
    ],
)
def test_bad_input_is_refused_before_any_model_is_opened(catto, flags, file, change, words):
    file(tiny.random_pairs(2), "pairs.jsonl")
    file([{"question": "?", "choices": ["a", "b"]}], "blank.jsonl")
    Path("a.cfg").write_text("--data=a.jsonl")
    assert words in catto.refusal("table", **flags | change)
    assert "Model 1" not in catto.log and not Path("table").exists()


def test_how_models_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("runs/beta=0.1,seed=0/model", "beta=1,seed=0"):
        Path(folder).mkdir(parents=True)
    listed = "DPO + CATTO = runs/beta=0.1,seed=0, org/hub@v2,,beta=1,seed=0,b=beta=1,seed=0"
    assert named_models([listed, "runs/beta=0.1,seed=0/model/"]) == {
        "DPO + CATTO": "runs/beta=0.1,seed=0",
        "hub@v2": "org/hub@v2",
        "beta=1,seed=0": "beta=1,seed=0",
        "b": "beta=1,seed=0",
        "beta=0.1,seed=0": "runs/beta=0.1,seed=0/model/",
    }


def test_an_average_is_over_the_same_sets_for_every_model():
    def cell(name, of, accuracy, brier=None):
        ends = {"accuracy_low": accuracy - 0.03, "accuracy_high": accuracy + 0.06}
        ends |= {"ece_low": 0.0, "ece_high": accuracy, "ece_noise_floor": 0.1}
        found = {"n": 9, "accuracy": accuracy, "ece": accuracy, "brier": brier}
        return {"name": name, "set": of, "status": "finished"} | found | ends

    rows = [cell("whole", "options", 0.2, 0.7), cell("whole", "open", 0.6)]
    rows += [
        cell("broken", "options", 0.9, 0.1),
        {"name": "broken", "set": "open", "status": "failed"},
    ]
    cells = frame_of(row | {"skipped": 0, "predictions": None} for row in rows)
    averages = Averages(cells, [])
    found = {
        (row["model"], row["measure"]): [row[f"average{end}"] for end in ("", "_low", "_high")]
        for row in averages.rows()
    }
    below, above = (0.03 + 0.045) / 2 / math.sqrt(2), 0.06 / math.sqrt(2)  # Half-widths of 0.045.
    assert found["whole", "accuracy"] == pytest.approx([0.4, 0.4 - below, 0.4 + above])
    assert found["whole", "ece"] == pytest.approx([0.4, 0, 0.4])
    assert np.isnan(found["broken", "accuracy"]).all() and found["broken", "brier"][0] == 0.1
    tables = compared(cells, averages, "whole", {}, {}).tables
    shown = tables["Accuracy, by set"]
    assert "gets no average: broken." in shown.note
    assert "The average leaves out open" in tables["Brier score, by set"].note
    assert shown.rows[0][-1][:2] == ("0.400", f"{0.4 - below:.3f} to {0.4 + above:.3f}")
    assert shown.rows[1][-1] == "–"


def test_loaded_models_are_compared_with_a_named_baseline_and_nothing_is_written(flags):
    models = {"loaded": catto_jax.load("first", dtype="float32"), "named": Path("second")}
    rows, before = tiny.random_questions(24), sorted(Path().rglob("*"))
    how = {"baseline": "named", "dtype": "float32", "resamples": 0}
    result = catto_jax.table(models, eval_data={"a": rows}, **how)
    assert sorted(Path().rglob("*")) == before and result.summary["results"] is None
    scores = (catto_jax.score(each, rows, dtype="float32") for each in models.values())
    own, other = (np.mean([softmax(x["logits"]).max() for x in lines]) for lines in scores)
    frame = result.frame
    assert list(frame.columns[:3]) == ["name", "set", "status"] and [*frame["name"]] == [*models]
    assert [*frame["mean_confidence_difference"]] == pytest.approx(
        [own - other, np.nan], nan_ok=True
    )
    assert "| loaded − named |" in result.markdown
    assert [axes.get_ylabel() for axes in result.plot().axes] == ["ECE", "Accuracy", "Brier score"]
    with pytest.raises(catto_jax.UserError, match="Choose from sets, reliability"):
        result.plot("other")


@pytest.mark.slow
def test_intervals_and_generated_answers(catto, flags, file):
    file([{"question": f"{i}?", "answer": "e"} for i in range(24)], "open.jsonl")
    Path("open.cfg").write_text("--data=open.jsonl\n--answer_pattern=([a-z])\n--grade=exact\n")
    for name in ("first", "second"):
        tiny.write_model(Path(name), "llama3", seed=len(name), tie_word_embeddings=False)
    sampling = {"num_samples": 4, "max_new_tokens": 4}
    flags |= {"eval_data": "a.jsonl,open.cfg", "resamples": 50}
    catto("table", **flags, **sampling)
    rows = table()
    for name in ("a", "open"):
        own, first = (f"table/{rows[model, name]['predictions']}" for model in ("second", "first"))
        alone = catto("evaluate", predictions=own, resamples=50)
        paired = catto("evaluate", predictions=own, compare_to=first, resamples=50)
        for summary, suffix in ((alone, ""), (paired["difference"], "_difference")):
            for key in ("accuracy", "ece"):
                columns = (rows["second", name][key + suffix + e] for e in ("", "_low", "_high"))
                wanted = [summary[key], *summary["intervals"][key]]
                assert [*map(float, columns)] == pytest.approx(wanted)
    catto("generate", flagfile="open.cfg", model="second", output="o", dtype="float32", **sampling)
    lines, row = tiny.read_jsonl(Path("o")), rows["second", "open"]
    assert lines == tiny.read_jsonl(Path(own))
    right = np.mean([sample["correct"] for line in lines for sample in line["samples"]])
    assert float(row["confidence_at_1"]) == pytest.approx(right)
    assert row["confidence_at_4"] == row["accuracy"] and not row["confidence_at_8"]
    greedy = np.mean([line["greedy"]["correct"] for line in lines])
    assert float(row["accuracy_of_greedy"]) == pytest.approx(greedy)
    assert "most confident of 4 samples" in Path("table/results.md").read_text()


@pytest.mark.slow
def test_a_run_folder_stands_for_its_trained_model(catto, flags, run_flags):
    run_flags |= {"eval_data": "a.jsonl"}
    saved = catto("train", **run_flags)["eval"]["a"]["after"]
    catto("train", **run_flags | {"output_dir": "unsaved", "save_model": False})
    shutil.copytree("unsaved", "unfinished")
    record = json.loads(Path("unfinished/run.json").read_text())
    record["options"]["max_steps"] += 1
    Path("unfinished/run.json").write_text(json.dumps(record))
    catto("table", **flags | {"models": "run,unsaved,unfinished", "eval_data": "a.jsonl"})
    rows = table()
    assert float(rows["run", "a"]["brier"]) == pytest.approx(saved["brier"], abs=1e-5)
    assert rows["unsaved", "a"]["predictions"] == rows["run", "a"]["predictions"]
    assert "has not finished" in rows["unfinished", "a"]["error"]
    assert not [*Path("table").glob(".*.partial")]


def test_a_cell_whose_judge_failed_is_asked_again(catto, flags, file, server):
    rows = file([{"question": f"{n}?", "answer": "no"} for n in ("one", "two")], "open.jsonl")
    settings = {"grade": "judge", "judge_model": "j", "judge_base_url": server.url}
    Path("open.cfg").write_text("\n".join(tiny.flags(data=rows, max_new_tokens=4, **settings)))
    flags |= {"models": "first", "eval_data": "open.cfg"}
    yes, counts, results = endpoint.written(("Yes", 1)), [], Path("table/results.csv")
    for second in (endpoint.failure(400), yes):
        server.answer = lambda request, second=second: second if "two?" in str(request) else yes
        catto("table", **flags)
        counts += [row["n"] for row in csv.DictReader(results.read_text().splitlines())]
    assert counts == ["1", "2"]
