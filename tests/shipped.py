"""Adapters and model cards, built alike by the tests and by `golden/write_shipping.py`."""

import hashlib
import json
import re
import zlib

import jax
import numpy as np
from safetensors.numpy import load_file

import catto_jax as catto
from catto_jax.data.packing import Example
from catto_jax.inference.forward import token_stats
from catto_jax.models import adapters
from catto_jax.models.decoder import Model
from catto_jax.models.hub import load_tokenizer, open_files
from catto_jax.models.lora import trainable_shapes
from catto_jax.models.sharding import make_mesh
from catto_jax.models.spec import ModelSpec
from catto_jax.models.weights import load_weights
from catto_jax.predictions import calibrator_files
from catto_jax.training import card
from catto_jax.training.trained import merged_weights

import tiny

ADAPTERS = [(family, 2) for family in tiny.FAMILIES] + [("llama3", tiny.LAYERS)]  # And its layers.

_DRAW = np.random.RandomState(0)
PARAMS = {
    "none": {},
    "temperature": {"temperature": 2.5},
    "platt": {"slope": 0.6, "intercept": 0.9},
    "isotonic": {"knots": [0, 0.5, 1], "values": [0.4, 0.5, 0.8]},
    "histogram": {"values": np.linspace(0.4, 0.9, 10)},
    "vector": {"weights": 1 + _DRAW.rand(4) / 9, "bias": _DRAW.randn(4)},
    "matrix": {"weights": np.eye(4) + _DRAW.randn(4, 4) / 19, "bias": _DRAW.randn(4)},
    "dirichlet": {
        "weights": np.eye(4) + _DRAW.randn(4, 4) / 9,
        "bias": _DRAW.randn(4),
        "penalty": 1,
    },
    "decision": {"partitions": _DRAW.randn(3, 4, 4), "shifts": _DRAW.randn(3, 4, 4) / 9},
}
HOSTILE = "```\n</pre><script>\"'\\ {{ 1 + 1 }} é\n\n# {Topic Name}: {question}\\n{choices}"
GREEDY = {"temperature": 0.0, "max_new_tokens": 6}
# By name: the calibrator's method, the command, and its flags.
CARDS = {method: (method, "score", {}) for method in PARAMS} | {
    "by_text": ("temperature", "score", {"answer_by": "text", "length_norm": "tokens"}),
    "yes_no": ("platt", "score", {"answer_by": "yes_no"}),
    "positive_class": ("isotonic", "score", {}),
    "shots_and_cape": ("vector", "score", {"shots": 2, "cape": True}),
    "plain": (
        "matrix",
        "score",
        {"plain": True, "shots": 1, "answer_by": "text", "length_norm": "characters"},
    ),
    "hostile": ("temperature", "score", {"question_template": HOSTILE}),
    "generated": ("platt", "generate", GREEDY),
    "generated_plain": ("temperature", "generate", GREEDY | {"plain": True, "shots": 1}),
}
_POSITIVE_CLASSES = {"yes_no": 1, "positive_class": 2}
_QUESTION = {"question": "What is 2 + 2?", "topic name": "Your topic_name"}


def write_adapter(start, folder, layers):
    """Returns the model that it describes."""
    source = open_files(str(start))
    arch = source.architecture
    lora = {"lora_rank": 2, "lora_alpha": 5.0, "trunk_layers": arch.layers - layers}
    spec = ModelSpec(arch, make_mesh("", arch), **lora)
    weights = {
        path: jax.device_put(_noise(path, like.shape), like.sharding)
        for path, like in trainable_shapes(spec).items()
    }
    (empty := folder.with_name("empty")).mkdir(exist_ok=True)
    adapters.export(weights, spec, adapters.Base.of(source), empty, folder, "float32")
    return Model(spec, load_weights(source, spec) | weights)


def token_logps(model):
    """Of each of `tiny.TOKENS` after the first."""
    tokens = np.array(tiny.TOKENS, np.int32)
    merged = Model(ModelSpec(model.spec.architecture, model.spec.mesh), merged_weights(model))
    ((stats,),) = token_stats(merged, [Example(tokens[:1], (tokens[1:],))], "scoring")
    return stats.target_logp


def _noise(path, shape):
    return np.float32(0.1 * np.random.RandomState(zlib.crc32(path.encode())).randn(*shape))


def adapter_digest(folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    del config["base_model_name_or_path"]
    tensors = load_file(folder / "adapter_model.safetensors")
    return digest(repr((config, [(k, tensors[k].tolist()) for k in sorted(tensors)])))


def write_card(model, folder, name):
    """Writes the card and its calibrator. Returns our confidence on the card's own example."""
    method, command, flags = CARDS[name]
    row = _QUESTION | ({"answer": "4"} if name == "yes_no" else {})
    shots = [{"question": f"{i}?", "answer": "so"} for i in range(2)]
    if command == "score" and name != "yes_no":
        row, shots = row | {"choices": list("4567")}, tiny.questions(2)
    flags = flags | ({"shot_data": shots} if "shots" in flags else {})
    (line,) = getattr(catto, command)(model, [row], **flags)

    fitted_on = {"form": "logits", "classes": [len(line["logits"])]} if "logits" in line else {}
    asked = {key: value for key, value in line["made_by"].items() if key != "model"}
    stored = {
        "format_version": 1,
        "method": method,
        "params": {key: np.asarray(value).tolist() for key, value in PARAMS[method].items()},
        "fitted_on": {"form": "confidence", "models": [model.identity], "asked": asked} | fitted_on,
    }
    if name in _POSITIVE_CLASSES:
        stored |= {"format_version": 2, "positive_class": _POSITIVE_CLASSES[name]}
    (folder / "calibrator.json").write_text(json.dumps(stored))
    fitted = calibrator_files.load(folder / "calibrator.json")
    tokenizer = load_tokenizer(model.name)
    text = card.render(fitted, asked, tokenizer, model.source.end_tokens, None)
    (folder / "README.md").write_text(text)
    return fitted.apply([line])[0]["confidence"]


def code_of(folder):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)
    return code


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]
