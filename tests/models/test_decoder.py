import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from catto_jax.data.packing import Batch, Example, Shape, pack
from catto_jax.inference.forward import forward
from catto_jax.models import decoder, head
from catto_jax.models.hub import open_files
from catto_jax.models.sharding import make_mesh
from catto_jax.models.spec import ModelSpec
from catto_jax.models.weights import load_weights

import naive
import tiny


def load(folder):
    source = open_files(str(folder))
    spec = ModelSpec(source.architecture, make_mesh("", source.architecture))
    return spec, load_weights(source, spec)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_match_transformers_past_the_window(model, family):
    spec, weights = load(model(family))
    length = len(tiny.TOKENS)
    assert all(window is None or 5 * window < length for window in spec.architecture.windows)

    @jax.jit
    def logits(weights):
        bound = decoder.Decoder(spec).bind(weights)
        tokens, slots = jnp.array([tiny.TOKENS]), jnp.arange(length)[None]
        batch = Batch(tokens, slots, jnp.full((1, length), length), slots, tokens, 0 * slots)
        hidden = bound.on_rows(batch).hidden
        return head.logits(spec, bound.norm(hidden), bound.output_matrix())[0]

    np.testing.assert_allclose(logits(weights), tiny.golden_logits(family), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "family",
    [
        *("llama2", "llama3", "gemma1", "gemma2", "gemma3", "gemma3_multimodal"),
        *("ministral", "mistral", "qwen2", "qwen3"),
    ],
)
def test_the_naive_model_matches_transformers(model, family):
    spec, weights = load(model(family))
    plain = jax.jit(lambda w: naive.logits(spec.architecture, w, tiny.TOKENS))(weights)
    np.testing.assert_allclose(plain, tiny.golden_logits(family), rtol=0, atol=1e-4)


def test_bfloat16_rounds_operands_only(model):
    spec, weights = load(model("gemma2"))
    tokens = np.array(tiny.TOKENS, np.int32)
    (batch,) = pack([Example(tokens[:1], (tokens[1:],))], Shape(1, 64, 39))
    logps = forward(dataclasses.replace(spec, dtype="bfloat16"), weights, batch).target_logp[0]

    exact = jax.nn.log_softmax(tiny.golden_logits("gemma2"))[np.arange(39), tokens[1:]]
    assert logps.dtype == jnp.float32
    assert 1e-4 < np.abs(logps - exact).max() < 0.1
