"""Models that follow one another do not pile up in memory."""

import weakref

import numpy as np
import pytest

import catto_jax

import tiny

MATRIX = "layers.mlp.up_proj.weight"


def test_sampling_in_float32_keeps_no_narrow_copy(model, tmp_path):
    catto_jax.load(model()).save(tmp_path / "narrow", export_dtype="bfloat16")
    loaded = catto_jax.load(tmp_path / "narrow", dtype="float32")
    narrow, values = weakref.ref(loaded.weights[MATRIX]), np.array(loaded.weights[MATRIX])
    assert values.dtype == "bfloat16"
    assert loaded.for_sampling().weights[MATRIX] is loaded.weights[MATRIX] and narrow() is None
    np.testing.assert_array_equal(loaded.weights[MATRIX], values.astype(np.float32))


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_trained_model_lets_go_of_the_one_that_it_began_from(model, tmp_path, has_folder):
    loaded = catto_jax.load(model(), dtype="float32")
    old, how = weakref.ref(loaded.weights[MATRIX]), {"lora_rank": 1, "lora_layers": 1}
    how |= {"output_dir": tmp_path} if has_folder else {}
    trained = catto_jax.train(loaded, tiny.PAIRS, batch_size=2, max_steps=1, **how).model
    identity = loaded.fingerprint
    del loaded
    assert old() is not None
    assert trained.weights[MATRIX] is not None and old() is None
    assert trained.fingerprint != identity
