"""An export's config, tokenizer and end tokens, in a form that transformers 4 and 5 read alike."""

import copy
import logging
from pathlib import Path
from typing import Any

from catto_jax.data.tokens import BASE_MODEL, Encoder
from catto_jax.models.families import FAMILIES
from catto_jax.models.hub import (
    GENERATION_FILE,
    ModelFiles,
    has_tokenizer,
    load_tokenizer,
    open_files,
)
from catto_jax.models.traits import FULL, SLIDING
from catto_jax.runtime import files

_TOKENIZER_FILE = "tokenizer_config.json"
_OF_THIS_MACHINE = ("backend", "is_local", "local_files_only")

_log = logging.getLogger(__name__)


def rewrite_tokenizer(description: Path, folder: Path) -> None:
    """Makes the tokenizer and the end tokens in a copy of the description fit for an export."""
    if has_tokenizer(description):
        encoder = saved_encoder(description)
        _write_end_tokens(open_files(str(description)), encoder, folder)
        _write_tokenizer_settings(encoder, folder)


def rewrite_config(description: ModelFiles, folder: Path, dtype: str) -> None:
    """transformers 4 ignores `rope_parameters`, and would take a default RoPE without a word."""
    config, family = copy.deepcopy(description.config), FAMILIES[description.config.model_type]
    config.architectures, config.dtype = [family.model_class], dtype
    config.save_pretrained(folder)
    older = _flat_rope(config.rope_parameters) if family.in_transformers_4 else {}
    older |= family.published_fields(config) | {"torch_dtype": dtype}
    files.write_json(folder / "config.json", files.read_json(folder / "config.json") | older)


def _flat_rope(parameters: dict[str, Any]) -> dict[str, Any]:
    scaling = dict(parameters.get(FULL, parameters))
    fields = {"rope_theta": scaling.pop("rope_theta")}
    fields["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
    if local := parameters.get(SLIDING):  # The layers with a window, as Gemma 3 names them.
        fields["rope_local_base_freq"] = local["rope_theta"]
        if local["rope_type"] != "default":
            _log.warning("Only transformers 5 can scale RoPE in windows, as this model does.")
    return fields


def saved_encoder(folder: Path) -> Encoder:
    """Of a description. Its model takes chats unless it was saved as a base model."""
    encoder = Encoder(load_tokenizer(str(folder)))
    is_base = files.read_json(folder / _TOKENIZER_FILE).get(BASE_MODEL)
    return encoder if is_base else encoder.taught_chats()


def end_tokens(description: ModelFiles, encoder: Encoder) -> list[int]:
    """The starting model's, and those with which training ends a response."""
    taught = encoder.tokenizer.eos_token_id, encoder.turn_end if encoder.takes_chats else None
    return [each for each in dict.fromkeys([*description.end_tokens, *taught]) if each is not None]


def _write_end_tokens(description: ModelFiles, encoder: Encoder, folder: Path) -> None:
    if (ends := end_tokens(description, encoder)) != description.end_tokens:
        # Once there is this file, transformers no longer takes those two from config.json.
        own = {name: getattr(description.config, name) for name in ("bos_token_id", "pad_token_id")}
        settings = (description.generation or own) | {"eos_token_id": ends}
        settings.pop("_from_model_config", None)  # Or config.json's end tokens may come back.
        files.write_json(folder / GENERATION_FILE, settings)


def _write_tokenizer_settings(encoder: Encoder, folder: Path) -> None:
    """Names the class that takes tokenizer.json as it is: the others change it, each in its way."""
    if not (folder / "tokenizer.json").exists():
        return
    settings = files.read_json(folder / _TOKENIZER_FILE)
    settings = {name: value for name, value in settings.items() if name not in _OF_THIS_MACHINE}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings["padding_side"] = encoder.tokenizer.padding_side
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    # In transformers 4 the extra tokens are those with names, such as Gemma 3's `image_token`.
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.pop("model_specific_special_tokens", None):
        settings["extra_special_tokens"] = named
    files.write_json(folder / _TOKENIZER_FILE, settings)
