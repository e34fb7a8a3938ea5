"""Adapters, calibrators and model cards. `golden/write_shipping.py` ran PEFT and the cards."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from markdown_it import MarkdownIt
from safetensors.numpy import load_file, save_file

import catto_jax
from catto_jax.inference import local_scoring
from catto_jax.models import adapters
from catto_jax.models.hub import ModelFiles, open_files

import shipped
import tiny

STALE = "This has changed since PEFT and transformers ran it. Run `make golden`."
QUESTIONS = tiny.questions(6)


def _marked(cases, quick):
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in cases]


@pytest.mark.parametrize("case", _marked(shipped.ADAPTERS, [("llama3", 2)]), ids=str)
def test_peft_gave_our_log_probabilities_with_this_adapter(model, golden, tmp_path, case):
    family, layers = case
    ours = shipped.write_adapter(model(family), tmp_path / "adapter", layers)
    digest, wanted = golden("peft")[f"{family}/{layers}"]
    assert shipped.adapter_digest(tmp_path / "adapter") == digest, STALE
    np.testing.assert_allclose(shipped.token_logps(ours), wanted, atol=1e-4)
    without = jax.nn.log_softmax(tiny.golden_logits(family))[
        np.arange(39), np.array(tiny.TOKENS[1:])
    ]
    assert np.abs(without - np.array(wanted)).max() > 0.1


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    folder = tiny.write_talker(tmp_path_factory.mktemp("talker"), "llama3")
    return catto_jax.load(folder, dtype="float32")


@pytest.mark.parametrize("name", _marked(shipped.CARDS, ["temperature", "platt", "hostile"]))
def test_this_cards_code_printed_our_confidence(talker, golden, tmp_path, name):
    ours = shipped.write_card(talker, tmp_path, name)
    digest, printed = golden("peft")[name]
    assert shipped.digest(shipped.code_of(tmp_path)) == digest, STALE
    assert ours == pytest.approx(printed, abs=1e-4)
    page = MarkdownIt().render((tmp_path / "README.md").read_text())
    assert "<script" not in page and (page.count("<h1"), page.count("<pre>")) == (1, 2)


def test_a_base_on_the_hub_is_pinned_to_its_commit(model, tmp_path):
    local = open_files(str(model()))
    snapshot = shutil.copytree(model(), tmp_path / "0123abc")
    source = ModelFiles("org/name@v2", snapshot, local.config, local.architecture)
    assert adapters.Base.of(source) == ("org/name", "0123abc", False)


@pytest.fixture
def calibrator(catto, tmp_path):
    """`calibrator(predictions)` is a file."""

    def fit(predictions, name="c.json"):
        catto("calibrate", predictions=predictions, method="temperature", output=tmp_path / name)
        return tmp_path / name

    return fit


def test_a_run_its_checkpoints_and_its_exports_are_one_model(
    catto, run_flags, file, calibrator, tmp_path, monkeypatch
):
    run, data = run_flags["output_dir"], file(QUESTIONS, "q.jsonl")
    catto("train", **run_flags, eval_data=data, eval_steps=2, save_steps=2)
    start, middle, end = (calibrator(run / f"eval/q/{s}.jsonl", f"{s}.json") for s in (0, 2, 4))
    catto("export", run_dir=run, output=tmp_path / "2", step=2, calibrator=middle)
    catto("export", run_dir=run, output=tmp_path / "4", calibrator=end, export_dtype="bfloat16")
    assert "Rounding to bfloat16" in catto.log
    assert json.loads((tmp_path / "4/calibrator.json").read_text()) == json.loads(end.read_text())
    assert "Answer with one letter." in (tmp_path / "4/README.md").read_text()
    catto_jax.load(run / "model").save(tmp_path / "saved")

    def identity(folder):
        return [catto_jax.load(folder).identity]

    named = [json.loads(each.read_text())["fitted_on"]["models"] for each in (start, middle, end)]
    assert named == list(map(identity, (run_flags["model"], tmp_path / "2", tmp_path / "4")))
    assert identity(run / "model") == identity(tmp_path / "saved") == named[2] != named[1]

    message = catto.refusal("export", run_dir=run, output=tmp_path / "x", calibrator=middle)
    assert "another model than step 4" in message and not (tmp_path / "x").exists()
    assert "no adapter" in catto.refusal("export", run_dir=run, output=tmp_path / "x", adapter=True)
    monkeypatch.delattr(local_scoring, "response_logps")  # The refusal comes before any scoring.
    flags = {"model": run / "model", "data": data, "output": tmp_path / "s.jsonl"}
    assert "another model than" in catto.refusal("score", **flags, calibrator=start)

    # Other weights in an export's folder are another model, whatever its note says.
    tensors = load_file(path := tmp_path / "2/model.safetensors")
    save_file({name: 2 * each for name, each in tensors.items()}, path)
    assert identity(tmp_path / "2") != named[1]


def test_a_model_in_memory_is_known_by_the_same_name_as_its_export(run_flags, tmp_path):
    flags = {name: value for name, value in run_flags.items() if name != "output_dir"}
    in_memory, stored = catto_jax.train(**flags).model, catto_jax.train(**run_flags)
    assert in_memory.identity == catto_jax.load(stored.folder.model).identity


@pytest.mark.slow
def test_a_runs_adapter_is_what_its_export_has_merged(catto, run_flags, file, calibrator, tmp_path):
    run, out = run_flags["output_dir"], tmp_path / "adapter"
    lora = {"lora_rank": 2, "lora_alpha": 3, "lora_layers": 1}
    catto("train", **run_flags, **lora, eval_data=file(QUESTIONS, "q.jsonl"))
    fitted = calibrator(run / "eval/q/4.jsonl")
    catto("export", run_dir=run, output=out, adapter=True, calibrator=fitted)
    tensors, name = load_file(out / "adapter_model.safetensors"), "model.layers.2.mlp.up_proj"
    a, b = (tensors[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
    start, merged = (
        load_file(x / "model.safetensors") for x in (run_flags["model"], run / "model")
    )
    change = merged[f"{name}.weight"] - start[f"{name}.weight"]
    np.testing.assert_allclose(change, 1.5 * b @ a, atol=1e-6)
    assert len(tensors) == 14 and np.abs(change).max() > 1e-3
    assert "PeftModel.from_pretrained" in shipped.code_of(out)
    assert not (out / "config.json").exists()
    flags = {"data": tmp_path / "q.jsonl", "output": tmp_path / "s.jsonl"}
    assert "holds a PEFT adapter" in catto.refusal("score", model=out, **flags)


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    """A LoRA run of the first release, whose files are now in the current folder."""
    stored = Path(__file__).parents[1] / "stored" / "0.1.0"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "stored"))
    shutil.copytree(model(), "model")
    return Path("sweep/seed=0")


def test_a_run_and_calibrators_of_the_first_release(catto, calibrator, run):
    catto("export", run_dir=run, output="old", calibrator="calibrators/temperature.json")
    assert "does not say which model" in catto.log
    assert "does not record its model" in Path("old/README.md").read_text()

    # Its model/ had no note, so predictions from there know the model by its files.
    shutil.copytree(
        "old", run / "model", ignore=shutil.ignore_patterns("catto.json"), dirs_exist_ok=True
    )
    (run / "report.html").touch()
    record = (run / "run.json").read_text()
    (run / "run.json").write_text(record.replace('"save_model": false', '"save_model": true'))
    catto("score", model=run / "model", data="questions.jsonl", output="s.jsonl", dtype="float32")
    catto("export", run_dir=run, output="new", calibrator=calibrator("s.jsonl"))
    assert catto_jax.load("new").identity == catto_jax.load(run / "model").identity


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ({"litcab": True}, "a LitCab layer"),
        ({"shots": 2}, "without the first line"),
        ({"top_k": "0); print(1"}, "impossible --top_k"),
    ],
)
def test_what_no_card_can_show_is_refused(catto, run, tmp_path, asked, named):
    fitted = tmp_path / "c.json"
    catto("export", run_dir=run, output=tmp_path / "plain")
    known_as = json.loads((tmp_path / "plain/catto.json").read_text())["model"]
    stored = {"format_version": 1, "method": "temperature", "params": {"temperature": 2}}
    fitted.write_text(json.dumps(stored | {"fitted_on": {"models": [known_as], "asked": asked}}))
    assert named in catto.refusal("export", run_dir=run, output=tmp_path / "x", calibrator=fitted)
