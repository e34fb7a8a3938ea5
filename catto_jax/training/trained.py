"""A run's result as a model that can be scored, sampled or trained further."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array

from catto_jax.data.tokens import Encoder
from catto_jax.inference.language_model import LanguageModel, OtherWeights
from catto_jax.models import identity
from catto_jax.models.decoder import Model, Weights
from catto_jax.models.hub import open_files
from catto_jax.models.lora import merged_weight, trainable_shapes
from catto_jax.models.temperature import with_temperature
from catto_jax.runtime import files, hosts
from catto_jax.training.checkpoints import restore_weights
from catto_jax.training.recipe import Recipe


def trained_model(job: Recipe, in_hand: Model | None, temperature: float = 1) -> LanguageModel:
    """From the weights `in_hand`, or else from the finished run's folder when they are needed.

    Its values, and its fingerprint, are those of the run's export in float32. So what was made
    with the one, such as a LitCab layer or a later run, goes on with the other.
    """
    start, spec, settings, folder = job.start, job.spec, job.settings, job.folder
    if start.encoder.verbatim:  # That is for the run alone.
        start = start.with_encoder(Encoder(start.encoder.tokenizer))
    export = None
    if folder and settings.save_model and not files.is_remote(folder.path):
        export = folder.model
    is_exact = settings.export_dtype == "float32"
    if folder and export and not in_hand and (is_exact or not folder.saved_step):
        return start.at(export)

    # The fingerprint holds on to the trained weights alone, so that frozen ones can be freed.
    paths, step = trainable_shapes(spec), settings.max_steps
    trained: Callable[[], Weights]
    if in_hand:
        trained = functools.partial(dict, {path: in_hand.weights[path] for path in paths})
    else:
        assert folder
        trained = functools.cache(lambda: restore_weights(folder.checkpoints, step, spec))
    known = job.record.fingerprints["model"]
    of_start = (lambda: known) if known else start.later_fingerprint()

    def of_weights() -> str:
        hashes = {
            k: hashlib.sha256(hosts.to_numpy(v).data).hexdigest() for k, v in trained().items()
        }
        untempered = files.digest(of_start(), spec.lora_alpha, hashes)
        return identity.with_temperature(untempered, temperature)

    def known_as() -> str:
        return identity.with_temperature(identity.of_weights(trained()), temperature)

    # Nothing below holds the old weights but `held`, so a merge does not need room for both.
    held = dict(in_hand.weights) if in_hand else {}
    frozen = start.borrowed_weights if spec.lora_rank and not in_hand else dict

    def read() -> Weights:
        model = Model(spec, held or frozen() | trained())
        return with_temperature(_merged_in_place(model), temperature).weights

    if export and is_exact:
        other = OtherWeights(str(export), read, _while_unchanged(export, of_weights), known_as)
    else:
        other = OtherWeights(f"{start.name}, trained", read, of_weights, known_as)
    return start.with_weights(other)


def _while_unchanged(export: Path, otherwise: Callable[[], str]) -> Callable[[], str]:
    """The export's fingerprint, unless its run has gone on since or its folder is gone."""

    def stamp() -> int | None:
        return hosts.on_leader(lambda: export.stat().st_mtime_ns if export.exists() else None)

    written = stamp()
    return lambda: open_files(str(export)).fingerprint if stamp() == written else otherwise()


def merged_weights(model: Model) -> Weights:
    """With LoRA's adapters added in, as an export has them."""
    return _merged_in_place(Model(model.spec, dict(model.weights))).weights


def _merged_in_place(model: Model) -> Model:
    """Each old weight is let go in its turn."""
    weights = model.weights
    for stem in [path.removesuffix(".lora_a") for path in weights if path.endswith(".lora_a")]:
        whole = jnp.array(weights[path := f"{stem}.weight"], jnp.float32)
        for place in range(len(whole))[-len(weights[f"{stem}.lora_a"]) :]:
            whole = _with_layer(whole, place, merged_weight(model, path, place))
        weights[path] = whole.block_until_ready()
        del weights[f"{stem}.lora_a"], weights[f"{stem}.lora_b"]
    return model


@functools.partial(jax.jit, donate_argnums=0)
def _with_layer(stack: Array, i: int, layer: Array) -> Array:
    return stack.at[i].set(layer)
