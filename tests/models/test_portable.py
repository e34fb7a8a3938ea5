"""Exports as other tools read them. `golden/write_exports.py` ran transformers 4 and 5 on them."""

import json
import shutil
from pathlib import Path

import exported
import pytest

import catto_jax
from catto_jax.data.records import Request
from catto_jax.data.tokens import Exchange
from catto_jax.models.hub import open_files

import tiny

STALE = "This has changed since transformers 4 and 5 read it. Run `make check-exports`."


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.parametrize("name", exported.CASES)
def test_an_export_has_the_settings_that_both_versions_read(golden, tmp_path, name):
    start = exported.write_start(tmp_path / "start", name)
    model = catto_jax.load(start, dtype="float32")
    model.save(out := tmp_path / "out")
    given, config = read(start, "config"), read(out, "config")
    assert exported.settings(out) == golden("exports")[name], STALE
    assert open_files(str(out)).architecture == model.source.architecture

    if name.startswith("gemma4"):  # Other readers take the fields that it was published with.
        del config["per_layer_config"]
    else:
        assert config["rope_theta"] == given.get("text_config", given).get("rope_theta", 10_000)
        del config["rope_parameters"]  # Which is how transformers 4 sees it.
    (out / "config.json").write_text(json.dumps(config))
    assert open_files(str(out)).architecture == model.source.architecture


def test_an_adapters_tokenizer_is_that_of_a_whole_export(tmp_path):
    model = catto_jax.load(exported.write_start(tmp_path / "start", "gemma_pieces"))
    model.save(tmp_path / "whole")
    exported.write_adapter(model, tmp_path / "adapter")
    whole, adapter = (read(tmp_path / each, "tokenizer_config") for each in ("whole", "adapter"))
    assert whole == adapter and whole["additional_special_tokens"] == ["<turn>"]


def test_a_stored_runs_export_is_right_too(catto, tmp_path):
    stored = Path(__file__).parents[1] / "stored/half_made_0.1.0/dca_in_dpo/dpo"
    run, start = shutil.copytree(stored, tmp_path / "run"), tiny.write_stater(tmp_path / "start")
    catto("export", run_dir=run, model=start, output=tmp_path / "out")
    config = read(tmp_path / "out", "config")
    assert (config["rope_theta"], config["rope_scaling"]["rope_type"]) == (500, "llama3")
    tokenizer = read(tmp_path / "out", "tokenizer_config")
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast"


# Its turns end in token 3, while the tiny models and their tokenizer end a text with token 2.
OWN_END = tiny.TEMPLATE.replace("<turn>", "<pad>").replace("</s>", "<turn>")
QUESTION = [{"question": "Q", "answer": "4"}]


def is_asked_as_chat(model):
    exchange = Exchange(Request("Q"), (), {}, "")
    return "Answer:" not in model.encoder.tokenizer.decode(model.encoder.prompts([exchange])[0])


@pytest.mark.parametrize(
    ("family", "changes", "generation", "chats"),
    [
        ("qwen2", {}, None, False),
        ("qwen3", {}, {"eos_token_id": 2}, False),
        ("qwen3", {"eos_token_id": 3}, None, True),
        ("qwen2", {}, {"eos_token_id": [3, 2]}, True),
        ("gemma2", {}, None, True),  # As gemma-2-9b-it, which does not list its end of turn.
    ],
)
def test_a_template_alone_makes_no_chat_model_of_a_qwen(
    tmp_path, family, changes, generation, chats
):
    start = tiny.write_model(tmp_path / "start", family, template=OWN_END, **changes)
    if generation:
        (start / "generation_config.json").write_text(json.dumps(generation))
    model = catto_jax.load(start)
    model.save(tmp_path / "out")
    saved = catto_jax.load(tmp_path / "out")
    assert is_asked_as_chat(model) == is_asked_as_chat(saved) == chats
    assert (3 in saved.source.end_tokens) == chats


def test_an_earlier_export_of_a_qwen_base_is_still_asked_as_it_was_taught(tmp_path):
    tiny.write_model(tmp_path, "qwen2", template=OWN_END)
    (tmp_path / "catto.json").write_text('{"format_version": 1}')
    assert is_asked_as_chat(catto_jax.load(tmp_path))


@pytest.mark.parametrize("apart", [False, True], ids=["own_tokenizer", "another"])
def test_a_model_stops_where_its_template_ends_a_turn(tmp_path, apart):
    steps = {"\n": "4", "4": ["<turn>"], "<turn>": "7", "7": "7"}
    start = tiny.write_reciter(tmp_path / "start", steps, None if apart else OWN_END)
    (start / "generation_config.json").write_text('{"eos_token_id": 2, "top_k": 7}')
    tokenizer = str(tiny.write_model(tmp_path / "t", "llama3", template=OWN_END)) if apart else ""
    model = catto_jax.load(start, tokenizer=tokenizer, dtype="float32")
    (line,) = catto_jax.generate(model, QUESTION, temperature=0, max_new_tokens=6)
    assert line["answer"] == "4"
    model.save(tmp_path / "out")
    exported.write_adapter(model, tmp_path / "adapter")
    for name in ("out", "adapter"):
        assert read(tmp_path / name, "generation_config") == {"eos_token_id": [2, 3], "top_k": 7}
