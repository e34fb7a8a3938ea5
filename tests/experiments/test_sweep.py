import csv
import json
import shutil
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import catto_jax
from catto_jax.experiments.sweep.grid import runs_of
from catto_jax.experiments.sweep.settings import SweepSettings
from catto_jax.reports import tables
from catto_jax.runtime import flag_files
from catto_jax.training import reference, step

import tiny
from surface import parse_flags

GRID = "calibration_weight=0,0.5;seed=0,1"
NAMES = [f"calibration_weight={w},seed={s}" for w in (0.0, 0.5) for s in (0, 1)]


def table(folder, name="results.csv"):
    with (folder / name).open(newline="") as lines:
        return list(csv.DictReader(lines))


def stamps(folder):
    return {p: p.stat().st_mtime_ns for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


@pytest.mark.slow
def test_a_killed_sweep_resumes_and_its_runs_equal_those_started_alone(catto, run_flags, tmp_path):
    flags = run_flags | {"save_steps": 2}
    folder, argv = flags["output_dir"], ["sweep", *tiny.flags(**flags, grid=GRID)]
    moment = ["open", rf"{NAMES[1]}/checkpoints/4\S*tmp"]
    killed = subprocess.run(
        [sys.executable, "-c", tiny.KILLED_AT, *moment, *argv], capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert [row["status"] for row in table(folder)] == ["finished", "pending", "pending", "pending"]

    first = stamps(folder / NAMES[0])
    assert catto(*argv)["finished"] == 4 and "Resuming after update 2" in catto.log
    assert stamps(folder / NAMES[0]) == first
    for row in table(folder):
        own = {"calibration_weight": row["calibration_weight"], "seed": row["seed"]}
        catto("train", **flags | own | {"output_dir": (alone := tmp_path / row["run"])})
        # Seed 1 takes the reference values that seed 0 computed, in rows packed another way.
        rounding = 1e-5 * int(row["seed"])
        runs = (alone, folder / row["run"])
        np.testing.assert_allclose(*map(tiny.logged, runs), rtol=0, atol=rounding)
        assert float(row["loss"]) == pytest.approx(tiny.logged(alone)[-1], abs=rounding)
        ours, theirs = (load_file(run / "model/model.safetensors") for run in runs)
        assert max(np.abs(ours[name] - theirs[name]).max() for name in ours) <= 10 * rounding

    everything = {name: stamps(folder / name) for name in NAMES}
    for change in ({"beta": 0.3}, {"max_steps": 6}):
        assert f"--{min(change)}" in catto.refusal("sweep", **flags | change, grid=GRID)
    assert {name: stamps(folder / name) for name in NAMES} == everything


def test_runs_share_the_compiled_update_and_the_reference(catto, run_flags, monkeypatch):
    compiled, passes, forward = [], [], reference.values_of
    monkeypatch.setattr(reference, "values_of", lambda *args: passes.append(1) or forward(*args))

    def note(event, seconds, **details):
        compiled.append(event.endswith("backend_compile_duration") and details["fun_name"])

    catto("train", **run_flags | {"output_dir": (alone := run_flags["output_dir"].with_name("a"))})
    of_one_run = len(passes)
    passes.clear()
    step.compiled_gradients.cache_clear()
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        grid = "beta=0.5;calibration=brier,expected;kl_weight=1;answer_tokens_only=TRUE"
        result = catto("sweep", "--grid=calibration_weight=0,0.5", **run_flags, grid=grid)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert result["finished"] == 4
    assert len(passes) == of_one_run and compiled.count("jit(accumulate)") == 1
    without, default = (run_flags["output_dir"] / f"calibration_weight={w}" for w in (0.0, 0.5))
    assert tiny.logged(default) == pytest.approx(tiny.logged(alone), abs=1e-6)
    assert [k for k in tiny.read_jsonl(without / "metrics.jsonl")[0] if "_loss" in k] == [
        "dpo_loss"
    ]


@pytest.mark.slow
def test_shards_fill_one_table_in_which_a_failed_run_shows(catto, run_flags):
    flags = run_flags | {"grid": "learning_rate=1e38,3e-3,1e-3", "num_shards": 2}
    folder = flags["output_dir"]
    assert catto("sweep", **flags, shard_index=1)["pending"] == 2
    assert list(catto("sweep", **flags)["failed"]) == ["learning_rate=1e+38"]
    rows = table(folder)
    assert [row["status"] for row in rows] == ["failed", "finished", "finished"]
    assert "not finite" in rows[0]["error"] and not rows[0]["loss"]
    for name in ("results.md", "results.tex", "report.html"):
        assert "1 failed" in (folder / name).read_text()
    shutil.rmtree(folder / rows[1]["run"])
    catto("sweep", **flags, shard_index=1)
    assert table(folder) == rows and not (folder / rows[1]["run"]).exists()
    assert "Every run failed" in catto.refusal("sweep", **flags | {"num_shards": 3})


@pytest.mark.slow
def test_the_figures_are_those_that_the_other_commands_give(catto, run_flags, file, tmp_path):
    sets = {
        name: file(tiny.random_questions(24, i), f"{name}.jsonl") for i, name in enumerate("ab")
    }
    flags = run_flags | {"train_data": sets["a"], "eval_data": f"{sets['a']},{sets['b']}"}
    catto("sweep", **flags, grid="beta=0.1,1;seed=0,1", fit_temperature_on="a")
    folder = flags["output_dir"]
    rows, (setting, _) = table(folder), table(folder, "summary.csv")

    a, b = (folder / rows[0]["run"] / f"eval/{name}/4.jsonl" for name in "ab")
    catto("calibrate", method="temperature", predictions=a, output=tmp_path / "t.json")
    plain = catto("evaluate", predictions=b, resamples=0)
    catto("apply", calibrator=tmp_path / "t.json", predictions=b, output=tmp_path / "scaled.jsonl")
    scaled = catto("evaluate", predictions=tmp_path / "scaled.jsonl", resamples=0)
    for key in ("ece", "brier", "mean_confidence"):
        assert float(rows[0][f"b/{key}"]) == pytest.approx(plain[key])
        assert float(rows[0][f"b/scaled_{key}"]) == pytest.approx(scaled[key], abs=1e-6)
    right = [jax.nn.softmax(np.array(x["logits"]))[x["label"]] for x in tiny.read_jsonl(b)]
    assert float(rows[0]["b/confidence_at_1"]) == pytest.approx(np.mean(right), abs=1e-6)

    one, two = (float(row["b/ece"]) for row in rows[:2])
    mean, spread = statistics.mean([one, two]), abs(one - two) / 2**0.5
    assert [float(setting[key]) for key in ("b/ece", "b/ece_sd")] == pytest.approx([mean, spread])
    start = catto("evaluate", predictions=b.with_name("0.jsonl"), resamples=0)
    assert float(table(folder, "baselines.csv")[0]["b/ece"]) == pytest.approx(start["ece"])
    assert f"{mean:.3f} ± {spread:.3f}" in (folder / "results.md").read_text()
    assert rf"{mean:.3f} $\pm$ {spread:.3f}" in (folder / "results.tex").read_text()
    assert "b, against beta" in (folder / "report.html").read_text()
    assert (folder / "figures/b_beta.pdf").exists()


@pytest.mark.parametrize(
    ("grid", "words"),
    [
        ("betta=1,2", "Did you mean --beta?"),
        ("beta=0.1,-1", "--beta=-1.0 is not allowed"),
        ("seed=0,one", "--seed=one"),
        ("calibration=brier,focal", "one of none"),
        ("beta=0.1,,1", "cannot read"),
        ("beta", "cannot read"),
        (";", "names no setting"),
        ("seed=0;seed=1", "named twice"),
        ("output_dir=a,b", "same for all runs"),
        ("lora_rank=0;lora_layers=0,1", "Also give --lora_rank"),
        ("lora_rank=2;lora_layers=1,99", "the model has"),
        ("mesh=fsdp=1,fsdp=3", "--mesh"),
        ("train_data=absent.jsonl", "does not exist"),
        (";".join(f"{name}=1,2,3,4,5,6,7" for name in "abcdefghijkl"), "over the limit of 10,000"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(catto, run_flags, grid, words):
    assert words in catto.refusal("sweep", **run_flags, grid=grid)
    assert not run_flags["output_dir"].exists()


def test_how_grids_are_read(tmp_path):
    (tmp_path / "sft.cfg").write_text("--dpo_weight=0\n--seed=7\n")
    grids = [
        f'seed=1; flagfile={tmp_path}/sft.cfg; mesh="fsdp=2,tensor=2"',
        "--beta = 0.10, 1e-1, 2 ;",
        "seed=0",  # The same run as beta=0.1.
        "question_template=../a/b,../a?b",
    ]
    options = SweepSettings(model="m", train_data="d", output_dir="out", grid=tuple(grids))
    (tmp_path / "saved.cfg").write_text(flag_files.render(options))
    assert parse_flags("sweep", [f"--flagfile={tmp_path}/saved.cfg"]) == options
    first, *others = runs = runs_of(options)
    assert (first.settings.seed, first.settings.dpo_weight) == (1, 0)
    assert first.settings.mesh == "fsdp=2,tensor=2" and first.swept["flagfile"] == "sft"
    assert [run.name for run in others[:2]] == ["beta=0.1", "beta=2.0"]
    folders = {Path("out", run.name) for run in runs}
    assert len(folders) == len(runs) == 5 and {each.parent for each in folders} == {Path("out")}


def test_text_stays_text_in_tables():
    assert tables.as_csv([{"a": "=1+1", "b": -1.5, "c": " @x"}]) == "a,b,c\n'=1+1,-1.5,' @x\n"
    cells = {"t": tables.Table(["a_b"], [["[\\input{x} 5% | <b>\n$"]], 1)}
    wanted = r"{[}\textbackslash{}input\{x\} 5\% \textbar{} \textless{}b\textgreater{} \$ \\"
    assert wanted in tables.as_latex(cells) and r"a\_b \\" in tables.as_latex(cells)
    assert r"| \[\\input{x} 5% \| \<b\> \$ |" in tables.as_markdown(cells)


def test_a_finished_run_is_known_by_its_flags_whatever_is_left_of_it(catto, run_flags, file):
    folder = run_flags["output_dir"]
    catto("sweep", **run_flags, grid="seed=0")
    shutil.rmtree(folder / "seed=0/checkpoints")
    before = stamps(folder / "seed=0")
    catto("sweep", **run_flags, grid="seed=0;beta=0.1,0.2")
    assert [row["run"] for row in table(folder)] == ["seed=0", "beta=0.2,seed=0"]
    longer = run_flags | {
        "output_dir": folder / "seed=0",
        "max_steps": 5,
        "cache_dir": folder / "cache",
    }
    assert "checkpoints are gone" in catto.refusal("train", **longer)
    assert stamps(folder / "seed=0") == before

    shutil.rmtree(folder / "seed=0")
    for change in ({"learning_rate": 1}, {"train_data": file(tiny.random_pairs(9))}):
        assert f"--{min(change)}" in catto.refusal("sweep", **run_flags | change, grid="seed=0")


def test_a_flag_that_a_swept_file_replaces_gets_a_column(tmp_path):
    (tmp_path / "a.cfg").write_text("--learning_rate=0.5")
    names = {"model": "m", "train_data": "d", "output_dir": "o", "learning_rate": 0.1}
    (run,) = runs_of(SweepSettings(**names, grid=(f"flagfile={tmp_path}/a.cfg",)))
    assert run.swept == {"flagfile": "a", "learning_rate": 0.5}


def test_confidence_is_also_measured_over_the_whole_vocabulary(catto, run_flags, file):
    questions = file(tiny.random_questions(12), "questions.jsonl")
    catto("sweep", **run_flags | {"eval_data": questions, "lora_rank": 2}, grid="seed=0")
    (row,) = table(folder := run_flags["output_dir"])
    lines = tiny.read_jsonl(folder / "seed=0/eval/questions/4.jsonl")
    confidence = np.mean([np.exp(max(line["logits"])) for line in lines])
    assert confidence < 0.1  # Random weights put little on the letters, so one bin holds every row.
    gap = abs(float(row["questions/accuracy"]) - confidence)
    assert float(row["questions/vocabulary_mean_confidence"]) == pytest.approx(confidence)
    assert float(row["questions/vocabulary_ece"]) == pytest.approx(gap)


def test_a_sweep_whose_only_run_fails_says_why(catto, run_flags):
    assert "not finite" in catto.refusal("sweep", **run_flags, grid="learning_rate=1e38")
    assert table(run_flags["output_dir"], "summary.csv")[0]["failed"] == "1"


def test_objects_in_a_grid_get_names(model):
    first, second = (catto_jax.load(model(family)) for family in ("llama3", "qwen3"))
    rows = [tiny.random_pairs(6, seed) for seed in (0, 1)]
    grid = [
        {"train_data": rows, "seed": np.arange(1)},
        {"train_data": {"again": rows[1]}, "model": [first, second], "calibration": "none"},
    ]
    runs = runs_of(SweepSettings(model="m", grid=grid))
    assert [run.name for run in runs[:2]] == ["seed=0,train_data=1", "seed=0,train_data=2"]
    assert [run.settings.train_data.rows for run in runs] == [rows[0], *[rows[1]] * 3]
    assert runs[3].settings.model is second and runs[3].swept == {
        "train_data": "again",
        "seed": 0,
        "model": str(model("qwen3")),
        "calibration": "none",
    }
    for bad, words in (({"beta": []}, "has no value"), (3, "Give a dict"), (None, "no setting")):
        with pytest.raises(catto_jax.UserError, match=words):
            catto_jax.sweep(first, rows[0], grid=bad)


def test_a_swept_flag_file_adds_its_sets_and_may_be_a_runs_own(tmp_path):
    (tmp_path / "more.cfg").write_text("--eval_data=b.jsonl\n--detect_cluster=false")
    (tmp_path / "only.cfg").write_text("--eval_data=\n--eval_data=b.jsonl")
    grid = {"flagfile": sorted(tmp_path.iterdir())}
    runs = runs_of(SweepSettings("m", "d", eval_data="a.jsonl", grid=grid))
    assert [[each.name for each in run.settings.eval_data] for run in runs] == [["a", "b"], ["b"]]


def pull(pairs, towards):
    return pairs.chosen.mean((pairs.chosen.confidence - towards) ** 2)


def test_a_terms_setting_sweeps_from_python_and_nothing_is_written(
    model, run_flags, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    start, pairs = catto_jax.load(model(), dtype="float32"), tiny.random_pairs(20)
    how = {k: v for k, v in run_flags.items() if k not in ("model", "train_data", "output_dir")}
    sets = {"q": tiny.random_questions(24), "p": tiny.random_pairs(4, 1)}
    how |= {"terms": [catto_jax.Term("pull", pull, 5, {"towards": 0.5})], "eval_data": sets}
    step.compiled_gradients.cache_clear()
    result = catto_jax.sweep(start, pairs, grid={"pull_towards": [0, 1]}, **how)
    assert step.compiled_gradients.cache_info().currsize == 1
    assert [path.name for path in tmp_path.iterdir()] == ["pairs.jsonl"]
    assert result.summary == {
        "results": None,
        "report": None,
        "finished": 2,
        "pending": 0,
        "failed": {},
    }

    frame = result.frame.set_index(["pull_towards", "set"])
    assert list(frame.index) == [(0, "q"), (0, "p"), (1, "q"), (1, "p")]
    alone = catto_jax.train(start, pairs, pull_towards=1, **how)
    (before, after), row = alone.evaluations["q"].values(), frame.loc[1, "q"]
    wanted = {"brier": after["brier"], "start_brier": before["brier"]}
    wanted |= {"brier_difference": after["brier"] - before["brier"]}
    wanted |= {"train_pull_loss": alone.history[-1]["pull_loss"]}
    assert dict(row[[*wanted]]) == pytest.approx(wanted, abs=1e-5)
    assert frame["pull_loss"][1, "p"] == pytest.approx(
        alone.evaluations["p"]["after"]["pull_loss"], abs=1e-5
    )
    assert frame["train_pull_loss"][0, "q"] != pytest.approx(row["train_pull_loss"], abs=1e-2)
    assert f"{after['brier']:.3f}" in result.markdown and f"{after['brier']:.3f}" in result.latex
    assert result.plot().axes[-1].get_xlabel() == "Pull towards"


def test_a_deleted_run_is_known_by_its_key_and_opens_with_another_jax(run_flags):
    def sweep(slope):
        term = catto_jax.Term("pull", pull, lambda done: slope * done, {"towards": 0.5})
        return catto_jax.sweep(**run_flags, terms=[term], grid={"seed": [0]}, save_model=False)

    loss, folder = sweep(1).frame["train_loss"][0], run_flags["output_dir"]
    (path := folder / "outcomes/seed=0.json").write_text('{"status": "fini')
    assert sweep(1).frame["train_loss"][0] == loss  # A torn outcome is made again.
    shutil.rmtree(folder / "seed=0")
    with pytest.raises(catto_jax.UserError, match="the schedule of a weight"):
        sweep(2)
    outcome = json.loads(path.read_text())
    outcome["contents"] |= {"key": "another", "key_maker": ["0.3.0", "another", "float32"]}
    outcome["contents"]["programs"]["pull"] |= {"program": "another", "tracer": "another"}
    path.write_text(json.dumps(outcome))
    assert sweep(1).frame["train_loss"][0] == loss and not (folder / "seed=0").exists()
