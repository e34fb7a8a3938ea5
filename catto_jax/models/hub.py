"""Finding a model in a folder or on the Hub, and reading its config and tokenizer."""

import dataclasses
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import transformers

from catto_jax.models.architecture import Architecture, read_architecture
from catto_jax.models.families import check_family
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError, first_line

INDEX_FILE = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """A checked model in Hugging Face format. Weights are fetched only when asked for."""

    name: str
    folder: Path
    config: Any  # transformers' config of the text model.
    architecture: Architecture

    @functools.cached_property
    def weight_files(self) -> list[Path]:
        index = self.folder / INDEX_FILE
        names = ["model.safetensors"]
        if index.exists() and not (self.folder / names[0]).exists():
            names = sorted(set(files.read_json(index).get("weight_map", {}).values()))
        paths = [self.folder / name for name in names]
        if not all(path.exists() for path in paths):
            _fetch(self.name, names, revision=self.folder.name)
        for path in paths:
            if not path.exists() and (self.folder / "consolidated.safetensors").exists():
                raise UserError(
                    f"{self.name} has no {path.name}, and consolidated.safetensors is in Mistral's "
                    "own format. Download the model*.safetensors files and their index too."
                )
            if not path.exists():
                raise UserError(
                    f"{self.name} has no {path.name}. Only safetensors are read: load the model "
                    "in transformers and call save_pretrained to convert it."
                )
        return paths

    @property
    def end_tokens(self) -> list[int]:
        """Those at which transformers' `generate` stops."""
        path = self.folder / "generation_config.json"
        given = files.read_json(path).get("eos_token_id") if path.exists() else None
        given = self.config.eos_token_id if given is None else given
        return [given] if isinstance(given, int) else list(given or ())

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes when the weights or the maths do, wherever the files are."""
        count, paths = jax.process_count(), self.weight_files
        shares = hosts.gather(list(map(sha256, paths[jax.process_index() :: count])))
        hashes = [shares[i % count][i // count] for i in range(len(paths))]
        return self.fingerprint_with(hashes)

    def fingerprint_with(self, hashes: list[str]) -> str:
        """What it would be, if the weight files had these hashes."""
        return files.digest(hashes, self.architecture.identity())


def open_files(name: str) -> ModelFiles:
    """`name` is a folder, or a Hub name with an optional `@revision`."""
    folder = _fetch(name, _SMALL_FILES)
    if not (folder / "config.json").exists() and (folder / "adapter_config.json").exists():
        raise UserError(
            f"{name} holds a PEFT adapter, and no whole model. Give a merged one: a run's model/ "
            "folder, or what `catto export` writes without --adapter."
        )
    if not (folder / "config.json").exists():
        raise UserError(
            f"{name} has no config.json. Give a folder in Hugging Face format; "
            "that of a finished run is its model/ folder."
        )
    check_family(files.read_json(folder / "config.json"), name)
    try:
        whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds for a bad field.
        reason = " ".join(str(error).split())
        raise UserError(f"{name}: {reason} Correct its config.json.") from None
    config = whole.get_text_config()
    if (ends := getattr(whole, "eos_token_id", None)) is not None:
        config.eos_token_id = ends  # Multimodal Gemma 3 names its end of turn in the outer config.
    return ModelFiles(name, folder, config, read_architecture(config, name))


def architecture_of(name: str) -> Architecture:
    """The sizes of the large models in configs/ are kept here, so a plan downloads nothing."""
    published = files.read_json(Path(__file__).with_name("published.json"))
    if name in published:
        return read_architecture(transformers.AutoConfig.for_model(**published[name]), name)
    return open_files(name).architecture


def load_tokenizer(name: str) -> Any:
    folder = _fetch(name, _SMALL_FILES)
    remedy = "Name a model or folder that has one with --tokenizer."
    if not has_tokenizer(folder):
        raise UserError(f"{name} has no tokenizer files. {remedy}")
    try:
        return transformers.AutoTokenizer.from_pretrained(
            folder,
            trust_remote_code=False,
            mistral_format=False,  # Mistral's own tokenizer, if installed, has no chat template.
        )
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise UserError(f"{name}: unreadable tokenizer ({first_line(error)}). {remedy}") from None


def has_tokenizer(folder: Path) -> bool:
    names = ("tokenizer.json", "tokenizer.model", "vocab.json")
    return any((folder / name).exists() for name in names)


def _fetch(name: str, patterns: list[str], revision: str | None = None) -> Path:
    if (folder := files.local_path(name)).is_dir():
        return folder
    repository, _, asked = name.partition("@")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository,
                revision=revision or asked or None,
                allow_patterns=patterns,
                ignore_patterns=["*/*.json", "*/tokenizer.model"],
            )
        )
    except huggingface_hub.errors.GatedRepoError:
        raise UserError(
            f"{name} is gated. Ask for access on its page on the Hub, then run `hf auth login` "
            "or set HF_TOKEN."
        ) from None
    except Exception as error:  # HTTP, validation and file errors share no base class.
        raise UserError(
            f"{name} is not a folder, and the Hub did not give it ({first_line(error)}). "
            "Check the name and the network; a private model needs `hf auth login`."
        ) from None


def sha256(path: Path) -> str:
    # The Hub's cache names each large file after its SHA-256, which saves reading it.
    blob = path.readlink() if path.is_symlink() else path  # A blob may itself be a link.
    if blob.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", blob.name):
        return blob.name
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
