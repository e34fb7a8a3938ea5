"""Finding a model in a folder, in a bucket or on the Hub, and reading its config and tokenizer."""

import atexit
import dataclasses
import functools
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, cast

import huggingface_hub
import jax
import transformers
from upath import UPath

from catto_jax.data.thought_tags import GEMMA_4_TURN
from catto_jax.data.tokens import BASE_MODEL, Encoder
from catto_jax.models.architecture import Architecture, read_architecture
from catto_jax.models.families import FAMILIES, check_family
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError, first_line

INDEX_FILE = "model.safetensors.index.json"
GENERATION_FILE = "generation_config.json"
NOTE_FILE = "catto.json"  # In every export.
HUB = "hf://"
_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """A checked model in Hugging Face format. Weights are fetched only when asked for."""

    name: str
    folder: Path  # On this machine. Of a remote model it holds all but the weights.
    config: Any  # transformers' config of the text model.
    architecture: Architecture
    generation: dict[str, Any] = dataclasses.field(default_factory=dict)  # generation_config.json

    @functools.cached_property
    def weight_files(self) -> list[Path]:
        index = self.folder / INDEX_FILE
        names = ["model.safetensors"]
        place = _remote(self.name) or self.folder
        if index.exists() and not (place / names[0]).exists():
            names = sorted(set(files.read_json(index).get("weight_map", {}).values()))
        paths = [place / name for name in names]
        if self.is_downloaded and not all(path.exists() for path in paths):
            self._require_room(names)
            _download(self.name, names, self.folder.name)
        for path in paths:
            if not path.exists() and (place / "consolidated.safetensors").exists():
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
    def is_downloaded(self) -> bool:
        """Whether its folder is in the Hub's cache."""
        return "://" not in self.name and not files.local_path(self.name).is_dir()

    @property
    def repository(self) -> str:
        """Its name on the Hub, if it is from there. Its folder is then named for the commit."""
        on_hub = self.is_downloaded or self.name.startswith(HUB)
        return self.name.removeprefix(HUB).partition("@")[0] if on_hub else ""

    def _require_room(self, names: list[str]) -> None:
        listed = _download(self.name, names, self.folder.name, dry_run=True)
        needed = sum(each.file_size or 0 for each in listed if each.will_download)
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise UserError(
                f"{self.name} needs {needed / 1e9:.1f} GB, and the disk of {self.folder} has "
                f"{free / 1e9:.1f}. Set HF_HOME to a larger disk. Or name it as {HUB}{self.name}, "
                "or a copy in a bucket: those are read in parts, and not stored."
            )

    @property
    def end_tokens(self) -> list[int]:
        """Those at which transformers' `generate` stops."""
        return _ids(self.generation.get("eos_token_id")) or _ids(self.config.eos_token_id)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes when the weights or the maths do, wherever the files are."""
        count, paths = jax.process_count(), self.weight_files
        stamps = hosts.gather(list(map(_stamp, paths)))
        if all(each == stamps[0] for each in stamps):  # One copy, so the hosts share the reading.
            shares = hosts.gather(list(map(sha256, paths[jax.process_index() :: count])))
            return self.fingerprint_with([shares[i % count][i // count] for i in range(len(paths))])
        hashes = list(map(sha256, paths))
        hosts.require_alike({"The hash of the model's weights": files.digest(hashes)})
        return self.fingerprint_with(hashes)

    @property
    def identity(self) -> str:
        """An export's note counts only beside the very weights that it was written for."""
        note = _json_if_any(self.folder / NOTE_FILE)
        is_current = note.get("fingerprint") == self.fingerprint and "model" in note
        return str(note["model"]) if is_current else self.fingerprint

    def fingerprint_with(self, hashes: list[str]) -> str:
        """What it would be, if the weight files had these hashes."""
        return files.digest(hashes, self.architecture.identity())


def open_files(name: str) -> ModelFiles:
    """`name` is a folder, here or remote, or a Hub name with an optional `@revision`."""
    folder = _small_files(name)
    if not (folder / "config.json").exists() and (folder / "adapter_config.json").exists():
        raise UserError(
            f"{name} holds a PEFT adapter, and no whole model. Give a merged one: a run's model/ "
            "folder, or what `catto export` writes without `adapter`."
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
    generation = _json_if_any(folder / GENERATION_FILE)
    return ModelFiles(name, folder, config, read_architecture(config, name), generation)


def architecture_of(name: str) -> Architecture:
    """The sizes of the large models in configs/ are kept here, so a plan downloads nothing."""
    published = files.read_json(Path(__file__).with_name("published.json"))
    if name in published:
        return read_architecture(transformers.AutoConfig.for_model(**published[name]), name)
    return open_files(name).architecture


def load_tokenizer(name: str, verbatim: bool = False) -> Any:
    """Older Mistral tokenizers split text otherwise than in training, unless they are mended.

    `verbatim` leaves them so, as for the `Encoder` of that kind.
    """
    folder = _small_files(name)
    remedy = "Name a model or folder that has one with `tokenizer`."
    if not has_tokenizer(folder):
        raise UserError(f"{name} has no tokenizer files. {remedy}")
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            folder,
            trust_remote_code=False,
            mistral_format=False,  # Mistral's own tokenizer, if installed, has no chat template.
            fix_mistral_regex=not verbatim,  # It applies to that family's large vocabularies.
        )
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise UserError(f"{name}: unreadable tokenizer ({first_line(error)}). {remedy}") from None
    if is_mended(tokenizer) and getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False):
        return load_tokenizer(name, verbatim=True)  # SentencePiece, which that pattern would ruin.
    if GEMMA_4_TURN in str(tokenizer.chat_template) and not tokenizer.encode(""):
        tokenizer.add_bos_token = True  # It is left to the template, but plain text needs it too.
    settings = tokenizer.init_kwargs
    settings.pop("fix_mistral_regex", None)  # It is saved mended.
    # An export that does not say may have been taught its template, and not to stop.
    may_be_base = settings.pop(BASE_MODEL, not (folder / NOTE_FILE).exists())
    if may_be_base and _has_untaught_template(folder, tokenizer):
        settings[BASE_MODEL] = True
    return tokenizer


def is_mended(tokenizer: Any) -> bool:
    """Whether `load_tokenizer` replaced its pattern, as transformers notes on the back end."""
    return getattr(getattr(tokenizer, "backend_tokenizer", None), "fix_mistral_regex", False)


def _has_untaught_template(folder: Path, tokenizer: Any) -> bool:
    """Qwen's base models ship a chat template, but do not stop where it ends a turn.

    In other families that is no sign: Gemma's and Llama 3's chat models were published so too.
    """
    config = _json_if_any(folder / "config.json")
    generation = _json_if_any(folder / GENERATION_FILE)
    family = FAMILIES.get(str(config.get("model_type")))
    if not (family and family.bases_have_templates) and tokenizer.eos_token != "<|endoftext|>":
        return False
    ends = (*_ids(config.get("eos_token_id")), *_ids(generation.get("eos_token_id")))
    return Encoder(tokenizer).turn_end not in (None, tokenizer.eos_token_id, *ends)


def _json_if_any(path: Path) -> dict[str, Any]:
    return files.read_json(path) if path.exists() else {}


def _ids(given: int | list[int] | None) -> list[int]:
    return [given] if isinstance(given, int) else list(given or ())


def has_tokenizer(folder: Path) -> bool:
    names = ("tokenizer.json", "tokenizer.model", "vocab.json")
    return any((folder / name).exists() for name in names)


def _remote(name: str) -> Path | None:
    if name.startswith(HUB):
        return cast(Path, UPath(name))
    return files.shared_path(name) if "://" in name else None


def _small_files(name: str) -> Path:
    """A local folder with the model's config and tokenizer."""
    if (remote := _remote(name)) and not name.startswith(HUB):
        folder = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        for path in (path for pattern in _SMALL_FILES for path in remote.glob(pattern)):
            files.copy(path, folder / path.name)
        return folder
    if not remote and (folder := files.local_path(name)).is_dir():
        return folder
    return Path(_download(name, _SMALL_FILES))


def _download(name: str, patterns: list[str], revision: str | None = None, **more: Any) -> Any:
    """What `snapshot_download` returns, to which `more` is passed."""
    repository, _, asked = name.removeprefix(HUB).partition("@")
    try:
        return huggingface_hub.snapshot_download(
            repository,
            revision=revision or asked or None,
            allow_patterns=patterns,
            ignore_patterns=["*/*.json", "*/tokenizer.model"],
            **more,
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


def _stamp(path: Path) -> object:
    """Equal on two hosts only if they see the very same file."""
    if files.is_remote(path):
        return str(path)
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


def sha256(path: Path) -> str:
    if str(path).startswith(HUB) and (large := cast(Any, path).fs.info(str(path))["lfs"]):
        return large.sha256
    # The Hub's cache names each large file after its SHA-256, which saves reading it.
    is_link = not files.is_remote(path) and path.is_symlink()
    blob = path.readlink() if is_link else path  # A blob may itself be a link.
    if blob.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", blob.name):
        return blob.name
    return files.sha256(path)
