import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from catto_jax.models import weights
from catto_jax.models.decoder import Model
from catto_jax.models.hub import load_tokenizer, open_files
from catto_jax.models.sharding import make_mesh
from catto_jax.models.spec import ModelSpec
from catto_jax.runtime.errors import UserError

import tiny


def load(folder, **how):
    source = open_files(str(folder))
    spec = ModelSpec(source.architecture, make_mesh("", source.architecture))
    return Model(spec, weights.load_weights(source, spec, **how))


def export(folder, scratch, dtype="float32"):
    source = open_files(str(folder))
    weights.save_description(source, load_tokenizer(str(folder)), scratch / "base")
    weights.export(load(folder), open_files(str(scratch / "base")), scratch / "out", dtype)
    return scratch / "out"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_an_export_has_the_tensors_and_maths_of_its_source(model, family, tmp_path):
    output = export(model(family), tmp_path)
    original = load_file(model(family) / "model.safetensors")
    wanted = {
        name.replace("language_model.", ""): value
        for name, value in original.items()
        if "mm_" not in name and "vision" not in name
    }
    np.testing.assert_equal(load_file(output / "model.safetensors"), wanted)
    assert load(output).spec == load(model(family)).spec
    assert load_tokenizer(str(output)).chat_template == tiny.TEMPLATE


def test_sharded_files_are_written_and_read(model, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_BYTES", 40_000)
    output = export(model(), tmp_path)
    assert len(list(output.glob("model-*-of-*.safetensors"))) > 2
    np.testing.assert_equal(
        *({k: np.array(v) for k, v in load(f).weights.items()} for f in (output, model()))
    )


def test_bfloat16_files_give_float32_master_weights(model, tmp_path):
    output = export(model(), tmp_path, "bfloat16")
    rounded = np.array(load(model()).weights["norm.weight"]).astype(ml_dtypes.bfloat16)
    master = load(output, trainable=True).weights["norm.weight"]
    assert (master.dtype, load(output).weights["norm.weight"].dtype) == ("float32", "bfloat16")
    np.testing.assert_array_equal(master, rounded.astype(np.float32))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "phi3"}, "'phi3' is not supported"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE scaling 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"num_hidden_layers": 2}, "no place for the weight model.layers.2"),
        ({"intermediate_size": 64}, "not a float array of"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, change, named):
    config = tiny.write_model(tmp_path, "llama3") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=named):
        load(tmp_path)


def test_a_stored_head_that_contradicts_tying_is_refused(tmp_path):
    file = tiny.write_model(tmp_path, "llama3") / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + 1}, file)
    with pytest.raises(UserError, match="ties the embeddings"):
        load(tmp_path)


def test_damaged_and_pickled_weights_are_refused(tmp_path):
    file = tiny.write_model(tmp_path, "llama3") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(UserError, match="is damaged"):
        load(tmp_path)
    file.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="Only safetensors"):
        load(tmp_path)
