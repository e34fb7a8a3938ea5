"""The manual's examples, run on a tiny model and a few rows; and its links, flags and names."""

import importlib
import json
import re
import shlex
from pathlib import Path

import matplotlib
import numpy as np
import pytest

import catto_jax

import endpoint
import surface
import tiny
from surface import parse_flags

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("catto ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_and_names_exist(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = page.read_text()
    for name, *flags in commands(page):
        parse_flags(name, flags)
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        assert (linked := page.parent / target if target else page).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    for package, name in re.findall(rf"`({'|'.join(surface.PACKAGES)})\.(?!jsonl)(\w+)", text):
        assert name in importlib.import_module(f"catto_jax.{package}").__all__
    if page.stem not in ("pods", "speed"):  # Those also name scripts' flags.
        known = {name for flags in surface.flags().values() for name in flags}
        named = {flag.removeprefix("no") for flag in re.findall(r"`--(\w+)", text)}
        named -= {"NAME_weight", "NAME_SETTING", "certainty_weight"}  # Of a user's terms.
        assert named <= known | {"flagfile", "help", "log_samples"}  # The last is the harness's.


def write_input(path):
    """A few rows of the kind that the manual means by this name."""
    ratings = [(i % 5, f"{i * 37} words") for i in range(50)]
    if path.name.startswith("sst_"):
        path.write_text("".join(f"__label__{stars + 1}\t{text}\n" for stars, text in ratings))
    elif path.stem == "biographies":
        tiny.write_jsonl(path, [{"prompt": "Bio:", "text": "Born in 1815.", "claims": ["1815"]}])
    elif path.suffix == ".csv":  # An answer is right if its first sample repeats it.
        rows = (
            f"Why {i}?,x,{'xy'[i % 2]},{'xy'[i % 2 or i % 3 == 0]},{1 - i % 2}\n"
            for i in range(200)
        )
        path.write_text("question,text,sample_1,sample_2,correct\n" + "".join(rows))
    elif path.stem == "pairs":
        tiny.write_jsonl(path, tiny.random_pairs(12))
    else:
        tiny.write_jsonl(path, tiny.random_questions(12, seed=len(path.name)))


# The commands of `dca` and `litcab` need a model that can answer, and those of `pods` a pod.
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if commands(page) and page.stem not in ("dca", "litcab", "pods")],
    ids=lambda page: page.name,
)
@pytest.mark.slow
def test_a_pages_commands_run_in_order(catto, page, model, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("configs", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    server.answer = lambda _: endpoint.chat_reply({"A": 0.6, "B": 0.3})
    small = {"model": model(), "dtype": "float32", "max_steps": 2, "max_new_tokens": 4, "step": 2}
    small |= {"resamples": 0}
    for command, *flags in commands(page):
        line = " ".join(flags)
        for data in re.findall(r"[\w/-]+\.\w+", " ".join(re.findall(r"--\w*data=\S+", line))):
            write_input(Path(data))
        for name in re.findall(r"--predictions=(\S+)", line):
            if not Path(name).exists():
                draw = np.random.RandomState(len(name))
                size = 4 if "--task=mmlu" in line else 3
                rows = [{"logits": draw.randn(size).tolist(), "label": i % 3} for i in range(60)]
                tiny.write_jsonl(Path(name), rows)
        takes = surface.flags()[command]
        changes = {flag: value for flag, value in small.items() if flag in takes}
        if "_pairs.cfg" in line:
            changes["lora_layers"] = 1
        if "--base_url" in line:
            changes = {"base_url": server.url}
        elif command == "compare" and "--predictions" in line:
            changes = {}
        elif command == "compare" and "--beliefs" not in line:  # Random weights write no rating.
            server.answer = lambda request: endpoint.written((str(request["seed"] % 5 + 1), 0.5))
            changes = {"base_url": server.url, "num_samples": 2}
        elif "--judge_model" in line:
            changes["judge_model"] = model()
        elif command == "estimate":
            changes = {}
        elif command == "table":
            flags += ["--models=", f"--models=a={model()},b={model()}"]
        catto(command, *flags, **changes)
        for output in re.findall(r"--(?:output|output_dir|report)=(\S+)", line):
            assert Path(output).exists()


def test_the_librarys_example():
    logits = np.random.RandomState(0).randn(50, 3)
    names = {"logits": 2 * logits, "base_logits": logits, "new_logits": np.log([[1, 4, 4.0]])}
    names |= {"confidence": np.array([0.95, 1.0]), "correct": np.array([1, 0])}
    exec(*blocks(ROOT / "docs/calibrating.md", "python"), names)
    np.testing.assert_allclose(np.exp(names["log_probs"]), [[0.2, 0.4, 0.4]], atol=1e-3)
    assert names["ece"] == pytest.approx(0.475)


def test_the_python_of_estimating(run_python):
    write_input(Path("labelled.csv"))
    lines = catto_jax.estimate("labelled.csv")
    catto_jax.calibrate(lines, target_accuracy=0.6, output="decider.json")
    names = run_python("docs/estimating.md", "")
    assert not names["line"]["abstain"] and names["lines"][0]["scores"] == {
        "least_sure_token": -0.7
    }


def test_the_task_that_the_manual_defines():
    (code,) = (each for each in blocks(ROOT / "docs/deciding.md", "python") if "TASK =" in each)
    exec(code, names := {})
    assert np.asarray(names["TASK"].costs())[2].tolist() == [9, 4, 0]


def with_a_tiny_model(code, model):
    code = re.sub(r'"HuggingFaceTB/[^"]+"', f'{str(model)!r}, dtype="float32"', code)
    code = re.sub(r"(catto\.dca\(.*)\)", r"\1, format_steps=1, max_steps=2)", code)
    return re.sub(r"lora_layers=\d+", "lora_layers=1", code)


@pytest.fixture
def run_python(tmp_path, monkeypatch):
    """Runs a page's Python with this model, in an empty folder, and returns its variables."""
    monkeypatch.chdir(tmp_path)

    def run(page, model):
        exec(with_a_tiny_model("".join(blocks(ROOT / page, "python")), model), names := {})
        return names

    return run


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/terms.md", "docs/sweeps.md"])
def test_a_pages_python_runs_in_order(page, model, run_python):
    for name in ("train", "held_out", "test"):
        write_input(Path(f"{name}.jsonl"))
    names = run_python(page, model())
    assert np.isfinite([line["loss"] for line in names["run"].history]).all()


@pytest.mark.slow
def test_the_python_of_deciding(model, run_python):
    """A sure belief picks its class, and an even one the action that always costs 1."""
    sure = [{"logits": (9 * np.eye(3)[i % 3]).tolist(), "label": i % 3} for i in range(60)]
    tiny.write_jsonl(Path("validation.jsonl"), sure)
    tiny.write_jsonl(Path("test.jsonl"), [*sure[:3], {"logits": [0, 0, 0], "label": 0}])
    levels = ["low", "normal", "high"]
    tickets = [{"text": f"{i * 37} words", "answer": levels[i % 3]} for i in range(60)]
    tiny.write_jsonl(Path("tickets.jsonl"), tickets)
    names = run_python("docs/deciding.md", model())
    assert [line["decision"] for line in names["decisions"]] == [0, 1, 2, 3]
    # The three constant decisions cost 11/3, 5/3 and 1.
    assert names["comparison"].summary["methods"]["constant"]["loss"] == pytest.approx(1)


@pytest.mark.slow
def test_the_python_of_dca(run_python):
    tiny.write_jsonl(Path("train.jsonl"), tiny.questions(12)[:8])
    tiny.write_jsonl(Path("held_out.jsonl"), tiny.questions(12)[8:])
    result = run_python("docs/dca.md", tiny.write_stater(Path("stater")))["result"]
    assert [line["verbalized"] for line in result.before] == [0.9] * 4


@pytest.mark.slow
def test_the_python_of_litcab(run_python):
    rows = [{"question": f"{i * 37} why?", "answer": "23"[i % 2]} for i in range(30)]
    tiny.write_jsonl(Path("train.jsonl"), rows[:20])
    tiny.write_jsonl(Path("held_out.jsonl"), rows[20:])
    guesser = tiny.write_reciter(Path("guesser"), {"\n": "23", "2": ["</s>"], "3": ["</s>"]})
    names = run_python("docs/litcab.md", guesser)
    assert len(names["result"].after) == 10 and names["answers"][0]["answer"] in ("2", "3")


@pytest.mark.slow
def test_the_notebook_runs_top_to_bottom(model):
    cells = json.loads((ROOT / "examples/own_loss.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    code = re.sub(r"max_steps=\d+", "max_steps=2", with_a_tiny_model(code, model()))
    matplotlib.use("agg")
    exec(code.replace("plt.show()", "plt.close()"), names := {})
    assert names["mine"].history[-1]["answer_nll_loss"] > 0 and len(names["figure"].axes) == 4
    assert len({result["ece"] for result in names["results"].values()}) == 4


@pytest.mark.slow
def test_the_on_policy_example_learns_from_its_own_samples(tmp_path, monkeypatch):
    """The model writes one digit at random, so it can learn the sums' answers only from pairs."""
    monkeypatch.chdir(tmp_path)
    digits = {digit: ["</s>"] for digit in "23456"}
    guesser = tiny.write_reciter(tmp_path / "guesser", {"\n": "23456", **digits})
    code = with_a_tiny_model((ROOT / "examples/on_policy.py").read_text(), guesser)
    exec(code, names := {})
    history = names["trainer"].history
    assert len(history) == names["ROUNDS"] and history[-1]["rewards/margins"] > 0
    assert Path("runs/on_policy/checkpoints", str(len(history))).exists()
