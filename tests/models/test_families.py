"""The table of families, and the quirks of their published configs and folders."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from catto_jax.models import weights
from catto_jax.models.decoder import Model
from catto_jax.models.families import FAMILIES
from catto_jax.models.hub import INDEX_FILE, load_tokenizer, open_files
from catto_jax.models.sharding import make_mesh
from catto_jax.models.spec import ModelSpec
from catto_jax.runtime.errors import UserError

import tiny

# As release 0.1.0 computed them. Its runs and LitCab layers hold such values.
FINGERPRINTS = {
    "llama2": "79418f52f420d76d13ee69b9eb9b1249",
    "llama3": "1ded03b6a15a003b68a9f4cbb73364e1",
    "gemma1": "06bad91bfcf04f788819e66daceb5b64",
    "gemma2": "6567a3f707ed16c615261b191f08ffab",
    "gemma3": "d05b0c7b8d9bf0bd1641eaa02fc45315",
    "gemma3_multimodal": "379f2743e338c53de5b7dcd4b1ea3f48",
}
QWEN2_0_5B = {
    "model_type": "qwen2",
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "num_hidden_layers": 24,
    "max_position_embeddings": 32768,
    "max_window_layers": 21,
    "sliding_window": 32768,
    "use_sliding_window": False,
    "rope_theta": 1e6,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def with_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return open_files(str(folder))


def loaded(source):
    spec = ModelSpec(source.architecture, make_mesh("", source.architecture))
    return Model(spec, weights.load_weights(source, spec))


def test_every_family_has_a_golden_file(model):
    assert {open_files(str(model(name))).config.model_type for name in tiny.FAMILIES} == {*FAMILIES}


@pytest.mark.parametrize("family", FINGERPRINTS)
def test_fingerprints_are_those_that_were_released(model, family):
    assert open_files(str(model(family))).fingerprint == FINGERPRINTS[family]


@pytest.mark.parametrize(
    ("change", "windows"),
    [
        ({}, (None,) * 24),
        ({"use_sliding_window": True}, (None,) * 21 + (32768,) * 3),
        ({"model_type": "mistral"}, (32768,) * 24),
        ({"model_type": "mistral", "sliding_window": None}, (None,) * 24),
    ],
)
def test_which_layers_have_a_window(tmp_path, change, windows):
    assert with_config(tmp_path, QWEN2_0_5B | change).architecture.windows == windows


@pytest.mark.parametrize(
    ("extra", "lengthened"),
    [
        ({}, 1 + 0.1 * np.log(4)),
        ({"attention_factor": 1.5}, 1.5),
        ({"mscale": 2.0, "mscale_all_dim": 1.0}, (1 + 0.2 * np.log(4)) / (1 + 0.1 * np.log(4))),
    ],
)
def test_yarn_slows_the_slow_features_and_extends_the_context(tmp_path, extra, lengthened):
    arch = with_config(tmp_path, QWEN2_0_5B | {"rope_scaling": YARN | extra}).architecture
    # Pair i turns 32768 / 2π × 1e6^(-i / 32) times: 32 times at i = 11.8, and once at i = 19.8.
    slowed = np.interp(np.arange(32), [11, 20], [1, 1 / 4])
    assert arch.rope_frequencies[0] == pytest.approx(1e6 ** -(np.arange(32) / 32) * slowed)
    assert (arch.query_scale, arch.context_length) == pytest.approx((lengthened**2 / 8, 131072))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, r"mlp_only_layers=\[0\]"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 2}, "decoder_sparse_step=2"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise=0.1"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9 of 8 experts"),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, "None of None experts"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 27}, "num_kv_shared_layers=27"),
        ({"model_type": "gemma4_text", "vocab_size": 9}, "vocab_size_per_layer_input"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional"),
        ({"model_type": "llama", "is_causal": False}, "is_causal"),
        (
            {"model_type": "llama", "per_layer_config": {"1": {"intermediate_size": 8}}},
            "intermediate_size for each layer",
        ),
        ({"model_type": "gemma3", "quantization_config": {"bits": 4}}, "quantised"),
        ({"model_type": "llama", "quantization": {"bits": 4}}, "quantised"),
        (
            {"model_type": "qwen3_5", "text_config": {"linear_num_key_heads": 16}},
            "'qwen3_5' is not supported: it has linear attention",
        ),
        ({"model_type": "qwen2_vl"}, r"'qwen2_vl' is not supported\. Use .* qwen2, qwen3"),
        ({"model_type": ["llama"]}, "is not supported"),
        ({}, "None is not supported"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 2.0}, "attn_logit_softcapping"),
        (QWEN2_0_5B | {"rope_scaling": YARN | {"factor": None}}, "no factor"),
    ],
)
def test_what_is_not_implemented_is_refused_on_opening(tmp_path, config, named):
    with pytest.raises(UserError, match=named):
        with_config(tmp_path, config)


@pytest.mark.parametrize(
    ("outer", "generation", "wanted"),
    [
        ({"eos_token_id": [2, 3]}, None, [2, 3]),
        ({"eos_token_id": [2, 3]}, {"do_sample": True}, [2, 3]),
        ({"eos_token_id": [2, 3]}, {"eos_token_id": [5, 2]}, [5, 2]),
        ({}, None, [2]),
    ],
)
def test_multimodal_gemma_keeps_its_end_of_turn(tmp_path, outer, generation, wanted):
    folder = tiny.write_model(tmp_path / "source", "gemma3_multimodal")
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    source = with_config(folder, json.loads((folder / "config.json").read_text()) | outer)
    weights.save_description(source, load_tokenizer(str(folder)), tmp_path / "base")
    weights.export(loaded(source), open_files(str(tmp_path / "base")), tmp_path / "out", "float32")
    assert source.end_tokens == open_files(str(tmp_path / "out")).end_tokens == wanted


def test_mistrals_own_copy_of_the_weights_is_not_read(tmp_path):
    whole = tiny.write_model(tmp_path, "mistral") / "model.safetensors"
    save_file({"tok_embeddings.weight": np.zeros(2)}, tmp_path / "consolidated.safetensors")
    shard = whole.rename(tmp_path / "model-00001-of-00001.safetensors")
    with pytest.raises(UserError, match="Mistral's own format"):
        loaded(open_files(str(tmp_path)))
    (tmp_path / INDEX_FILE).write_text(json.dumps({"weight_map": {"lm_head.weight": shard.name}}))
    assert loaded(open_files(str(tmp_path))).weights["lm_head.weight"].shape == (tiny.VOCAB, 32)
