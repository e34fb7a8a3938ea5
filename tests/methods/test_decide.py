import json
import tracemalloc

import numpy as np
import pandas
import pytest

import catto_jax

import simulated
import tiny
from endpoint import written

ROWS = [
    {"id": "a", "probs": [0.4, 0.15, 0.1, 0.35], "label": 3, "note": "kept"},
    {"id": "s", "skipped": "long"},
    {"id": "b", "probs": [0.2, 0.8], "label": 1},
]
TASK = """
from catto_jax import tasks

TASK = tasks.Classification(prompt="{text}", classes=["low", "mid", "high"], loss="l1")
"""


@pytest.fixture
def decide(catto, file, tmp_path):
    def run(rows, **flags):
        result = catto("decide", predictions=file(rows), output=tmp_path / "d.jsonl", **flags)
        return result, [line["decision"] for line in tiny.read_jsonl(tmp_path / "d.jsonl")]

    return run


@pytest.mark.parametrize(
    ("loss", "first", "mean"), [("zero_one", 0, 0.5), ("L1", 1, 1), ("l2", 1, 2)]
)
def test_named_losses_on_rows_of_unequal_lengths(decide, loss, first, mean):
    result, found = decide(ROWS, task_loss=loss)
    assert (found, result["loss"], result["tce"]) == ([first, None, 1], mean, None)


def test_a_calibrator_can_turn_an_answer_into_an_abstention(decide, tmp_path):
    rows = [{"confidence": 0.9, "correct": False}, {"confidence": 0.99, "correct": True}]
    result, found = decide(rows, task_loss="abstain", risk=0.8)
    assert (found, result["loss"]) == ([1, 1], pytest.approx(1.5))
    stored = {"format_version": 1, "method": "temperature", "params": {"temperature": 2}}
    (tmp_path / "c.json").write_text(json.dumps(stored))  # Odds of 9 become 3.
    assert decide(rows, task_loss="abstain", risk=0.8, calibrator=tmp_path / "c.json")[1] == [0, 1]


@pytest.mark.parametrize(
    "text",
    [
        "[[0, 9, 0.5],\n [9, 0, 0.5]]",
        "0,9,.5\n9,0,.5\n",
        "\ufeffCosts\r\n;no;yes;ask\r\nno;0;9;0,5\r\n\r\nyes;9;0;0,5\r\n",
    ],
)
def test_a_cost_matrix_may_have_an_action_that_is_no_class(decide, tmp_path, text):
    (tmp_path / "costs.csv").write_text(text)
    rows = [{"probs": [p, 1 - p]} for p in (0.99, 0.01, 0.7)]
    assert decide(rows, task_loss=tmp_path / "costs.csv")[1] == [0, 1, 2]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[[0, 1], [1, 0]]", "line 1: 4 classes, but the matrix"),
        ("0,1\n1\n", "line 2"),
        (",0,1\n0,0,1\n1,1,0\n", "line 1"),
        ('0,"1,000"\n5,"2,000"', "line 1"),
        ("inf,1\ninf,0", "line 1"),
        ("[[0 1], [5 0]]", "no cost matrix"),
        ("", "no cost matrix"),
    ],
)
def test_a_matrix_of_the_wrong_shape(catto, file, tmp_path, text, named):
    (tmp_path / "costs.csv").write_text(text)
    flags = {"predictions": file(ROWS), "output": tmp_path / "d.jsonl"}
    assert named in catto.refusal("decide", **flags, task_loss=tmp_path / "costs.csv")


@pytest.mark.parametrize("command", ["apply", "decide"])
def test_a_command_never_holds_all_its_lines(catto, file, tmp_path, command):
    stored = {"format_version": 1, "method": "temperature", "params": {"temperature": 2}}
    (tmp_path / "c.json").write_text(json.dumps(stored))
    # An empty list takes 4 bytes as text and over 60 once it is read: 2 MB, or over 30.
    rows = file([{"probs": [0.2, 0.8], "note": [[]] * 500}] * 1000)
    flags = {"predictions": rows, "calibrator": tmp_path / "c.json", "output": tmp_path / "o.jsonl"}
    catto(command, **flags)  # It imports and compiles.
    tracemalloc.start()
    try:
        catto(command, **flags)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 15e6 and flags["output"].stat().st_size > 2e6


@pytest.fixture
def comparison(file, tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    rows = [{"text": f"{i % 2} {i}", "answer": ["low", "high"][i % 2]} for i in range(50)]
    return {"task": tmp_path / "task.py", "data": file(rows), "output_dir": tmp_path / "out"}


@pytest.mark.slow
def test_calibration_repairs_a_model_that_rates_too_high(catto, comparison, server):
    def answer(request):
        if request["temperature"] and not request["seed"] % 4:
            return written(("<b>?", 0.5))
        return written((["mid", "high"][int(request["messages"][0]["content"][0])], 0.5))

    server.answer, flags = answer, comparison | {"num_samples": 4, "base_url": server.url}
    result = catto("compare", model="m", **flags)
    losses = {name: each["loss"] for name, each in result["methods"].items()}
    assert (
        losses.items() >= {"constant": 1, "greedy": 0.5, "mbr": 0.5, "task_calibrated": 0}.items()
    )
    assert result["tce"] == pytest.approx(0.5, abs=0.01)
    assert result["unread"] == {"samples": 50, "greedy": 0}
    assert result["unread_charge"] == "the loss of the worst decision on its question, at most 2"
    assert "cast no vote and are charged nothing" in catto.log
    page = (comparison["output_dir"] / "report.html").read_text()
    assert "&lt;b&gt;?" in page and server.url not in page

    asked, beliefs = len(server.requests), comparison["output_dir"] / "beliefs.jsonl"
    assert catto("compare", model="m", **flags) == result and len(server.requests) == asked
    output = comparison["output_dir"] / "d.jsonl"
    assert catto("decide", predictions=beliefs, task_loss="l1", output=output)["loss"] == 0.5


@pytest.mark.slow
def test_the_beliefs_of_an_abstaining_task_are_confidences(catto, comparison, file, server):
    server.answer = lambda _: written(("Lyon", 0.9))
    rows = [{"question": f"Capital {i}?", "answer": "Paris"} for i in range(50)]
    flags = comparison | {"task": "simpleqa", "data": file(rows), "base_url": server.url}
    methods = catto("compare", model="m", **flags, num_samples=2)["methods"]
    assert (methods["mbr"]["loss"], methods["task_calibrated"]["loss"]) == (1, 0)
    files = {
        "predictions": flags["output_dir"] / "beliefs.jsonl",
        "output": flags["output_dir"] / "d.jsonl",
    }
    assert catto("decide", **files, task_loss="abstain", resamples=0)["loss"] == 1


def test_a_local_model_adds_beams_and_contrast(catto, comparison, model):
    comparison["task"].write_text(TASK.replace('"l1"', '"l1", read=lambda text: len(text) % 3'))
    result = catto("compare", model=model(), **comparison, num_samples=4, max_new_tokens=4)
    assert list(result["methods"])[:4] == ["constant", "greedy", "beam", "contrastive"]
    lines = tiny.read_jsonl(comparison["output_dir"] / "responses.jsonl")
    errors = [abs(len(line["beam"][0]) % 3 - line["id"] % 2) for line in lines]
    assert result["methods"]["beam"]["loss"] == pytest.approx(sum(errors) / 50)


def test_exact_beliefs_are_the_shares_of_the_classes_replies(catto, comparison, model, file):
    comparison["task"].write_text(TASK.replace('"l1"', '"l1", replies=list("ABC")'))
    flags = {"model": model(), "dtype": "float32"}
    result = catto("compare", **flags, **comparison, beliefs="exact")
    beliefs = tiny.read_jsonl(comparison["output_dir"] / "beliefs.jsonl")

    # `score` asks the same, if its template leaves the options out.
    texts = [row["text"] for row in tiny.read_jsonl(comparison["data"])]
    questions = file([{"question": text, "choices": list("ABC")} for text in texts], "q.jsonl")
    scores = comparison["output_dir"] / "scores.jsonl"
    flags |= {"question_template": "{question}", "answer_by": "text"}
    catto("score", **flags, data=questions, output=scores)
    wanted = simulated.softmax(np.array([line["logits"] for line in tiny.read_jsonl(scores)]))
    np.testing.assert_allclose([line["probs"] for line in beliefs], wanted, atol=1e-4)
    errors = np.abs(wanted.argmax(axis=1) - 2 * (np.arange(50) % 2))
    assert result["methods"]["greedy"]["loss"] == pytest.approx(errors.mean())
    assert any("would often begin otherwise" in text for text in result["warnings"])


@pytest.mark.parametrize("knows", [True, False])
def test_a_comparison_starts_from_predictions(catto, comparison, file, knows):
    said = [[0.3, 0.6, 0.1], [0.1, 0.2, 0.7]]
    rows = [{"probs": said[(i if knows else i // 2) % 2], "label": i % 2 * 2} for i in range(60)]
    del comparison["data"]
    result = catto("compare", **comparison, predictions=file(rows, "p.jsonl"))
    losses = {name: each["loss"] for name, each in result["methods"].items()}
    assert (losses["constant"], losses["greedy"]) == (1, 0.5 if knows else 1)
    assert (losses["task_calibrated"] == 0) == knows
    assert ("may be at chance" in catto.log) != knows


@pytest.mark.parametrize(
    ("row", "flags", "named"),
    [
        ({"probs": [0.5, 0.5], "label": 0}, {}, "each of its 3 classes"),
        ({"confidence": 0.5, "correct": True}, {}, "each of its 3 classes"),
        ({"probs": [0.5, 0.5, 0]}, {}, "line 1: no label"),
        ({"probs": [0.5, 0.5, 0], "label": 0}, {"model": "m"}, "takes the place of"),
        ({}, {"predictions": "", "model": "m"}, "--data is required"),
    ],
)
def test_predictions_that_cannot_be_compared(catto, comparison, file, row, flags, named):
    del comparison["data"]
    flags = comparison | {"predictions": file([row] * 50, "p.jsonl")} | flags
    assert named in catto.refusal("compare", **flags)
    assert not comparison["output_dir"].exists()


@pytest.mark.parametrize(
    ("task", "flags", "named"),
    [
        (TASK, {"max_rows": 10}, "too few to fit a calibrator"),
        (TASK.replace('"l1"', "[[0, 1], [1, 0]]"), {}, "3 rows of 3 numbers"),
        (TASK.replace('"high"', '"top"'), {}, "line 2: the answer 'high' is none"),
        ("", {}, "must set TASK"),
        (TASK.replace('"l1"', '"l1", replies=["a"]'), {}, "must list 3 texts"),
    ],
)
def test_mistakes_come_before_any_sampling(catto, comparison, task, flags, named):
    comparison["task"].write_text(task)
    assert named in catto.refusal("compare", model="none", **comparison, **flags)


def test_deciding_takes_values_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Odds of 9 to 1, of which three in four are right: calibrated, the belief is 0.75.
    frame = pandas.DataFrame({"no": [0.9] * 8, "yes": [0.1] * 8, "label": [0, 0, 0, 1] * 2})
    read = {"columns": {"probs": ["no", "yes"]}}
    fitted = catto_jax.calibrate(frame, method="temperature", **read)
    costs = np.array([[0, 9, 1], [9, 0, 1]])  # The third action asks, and always costs 1.
    raw = catto_jax.decide(frame, task_loss=costs, **read)
    assert (raw[0]["decision"], raw[0]["expected_loss"]) == (0, pytest.approx(0.9))
    assert (len(raw), raw.summary["loss"], raw.summary["output"]) == (8, 9 / 4, None)
    calibrated = catto_jax.decide(frame, task_loss=costs.tolist(), calibrator=fitted, **read)
    assert ({line["decision"] for line in calibrated}, calibrated.summary["loss"]) == ({2}, 1)
    assert fitted.apply(frame, **read).summary == {"rows": 8, "skipped": 0}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("costs", "named"),
    [
        ([[0, 1], [1]], "`task_loss` is no cost matrix"),
        ([[0, np.nan], [1, 0]], "`task_loss` is no cost matrix"),
        ([0, 1], "`task_loss` is no cost matrix"),
        (np.eye(2), "row 1: 4 classes, but the matrix in `task_loss` has 2 rows"),
    ],
)
def test_an_array_that_is_no_cost_matrix(costs, named):
    with pytest.raises(catto_jax.UserError, match=named):
        catto_jax.decide(ROWS, task_loss=costs)


def test_comparing_takes_values_and_samples_as_generate_does(model, tmp_path, monkeypatch):
    loaded = catto_jax.load(model(), dtype="float32")
    monkeypatch.chdir(tmp_path)
    rows = [{"text": f"{i % 2} {i}", "answer": "x" * (1 + i % 2)} for i in range(50)]
    task = catto_jax.tasks.Classification(
        prompt="{text}", classes=["a", "b", "c"], loss="l1", read=lambda text: len(text) % 3
    )
    sampling = {"num_samples": 4, "max_new_tokens": 4, "seed": 3}
    found = catto_jax.compare(loaded, pandas.DataFrame(rows), task=task, **sampling)
    assert found.summary["report"] is None and not list(tmp_path.iterdir())

    lines = catto_jax.generate(loaded, [row["text"] for row in rows], **sampling)
    texts = [[sample["text"] for sample in line["samples"]] for line in lines]
    assert [line["samples"] for line in found.responses] == texts
    votes = np.array([np.bincount([len(x) % 3 for x in each], minlength=3) for each in texts])
    np.testing.assert_allclose([x["probs"] for x in found.beliefs], (votes + 1 / 3) / 5)

    losses = [each["loss"] for each in found.summary["methods"].values()]
    decided = catto_jax.decide(found.beliefs, task_loss=task.costs(), resamples=0)
    assert decided.summary["loss"] == pytest.approx(found.summary["methods"]["mbr"]["loss"])
    assert found.plot().axes[0].collections[-1].get_offsets()[:, 0].tolist() == losses


def test_a_task_in_hand_is_named_in_the_report_and_other_values_are_refused(tmp_path):
    rows = [{"probs": [0.3, 0.6, 0.1], "label": i % 2 * 2} for i in range(60)]
    task = catto_jax.tasks.Classification(prompt="{text}", classes=["a", "b", "c"])
    found = catto_jax.compare(predictions=rows, task=task, output_dir=tmp_path)
    assert "Deciding on Classification" in (tmp_path / "report.html").read_text()
    assert tiny.read_jsonl(tmp_path / "beliefs.jsonl") == found.beliefs
    for keywords, named in (({}, "`task` is required"), ({"task": ["a"]}, "give a name")):
        with pytest.raises(catto_jax.UserError, match=named):
            catto_jax.compare(predictions=rows, **keywords)
