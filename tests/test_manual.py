"""The manual's examples, run on a tiny model and a few rows; and its links, flags and names."""

import dataclasses
import importlib
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from catto_jax.cli.main import COMMANDS
from catto_jax.options import flagfile
from catto_jax.training import objective

import endpoint
import surface
import tiny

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
        flagfile.parse(COMMANDS[name].OPTIONS, flags)
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        assert (linked := page.parent / target if target else page).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    for package, name in re.findall(rf"`({'|'.join(surface.PACKAGES)})\.(?!jsonl)(\w+)", text):
        assert name in importlib.import_module(f"catto_jax.{package}").__all__
    if page.stem not in ("launching", "pods", "speed"):  # Those also name scripts' flags.
        known = {
            f.name for command in COMMANDS.values() for f in dataclasses.fields(command.OPTIONS)
        }
        named = {flag.removeprefix("no") for flag in re.findall(r"`--(\w+)", text)}
        assert named <= known | {"flagfile", "help", "log_samples"}  # The last is the harness's.


def write_input(path):
    """A few rows of the kind that the manual means by this name."""
    ratings = [(i % 5, f"{i * 37} words") for i in range(50)]
    if path.name.startswith("sst_"):
        path.write_text("".join(f"__label__{stars + 1}\t{text}\n" for stars, text in ratings))
    elif path.stem == "biographies":
        tiny.write_jsonl(path, [{"prompt": "Bio:", "text": "Born in 1815.", "claims": ["1815"]}])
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
def test_a_pages_commands_run_in_order(catto, page, model, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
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
                rows = [{"logits": draw.randn(3).tolist(), "label": i % 3} for i in range(60)]
                tiny.write_jsonl(Path(name), rows)
        takes = {field.name for field in dataclasses.fields(COMMANDS[command].OPTIONS)}
        changes = {flag: value for flag, value in small.items() if flag in takes}
        if "--base_url" in line:
            changes = {"base_url": server.url}
        elif command == "compare":  # Random weights write no rating.
            server.answer = lambda request: endpoint.written((str(request["seed"] % 5 + 1), 0.5))
            changes = {"base_url": server.url, "num_samples": 2}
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


def test_the_task_that_the_manual_defines():
    exec(*blocks(ROOT / "docs/deciding.md", "python"), names := {})
    assert np.asarray(names["TASK"].costs())[2].tolist() == [9, 4, 0]


def test_the_loss_that_the_manual_adds(catto, run_flags, monkeypatch):
    exec(*blocks(ROOT / "docs/development.md", "python"), names := {})
    monkeypatch.setitem(objective.TERMS, "certainty", names["_certainty"])
    catto("train", **run_flags | {"max_steps": 1})
    assert 1 / tiny.VOCAB < tiny.logged(run_flags["output_dir"], "certainty_loss")[0] < 1
