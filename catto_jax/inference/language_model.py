"""A model with its tokenizer, as the Python interface hands it round."""

import copy
import dataclasses
import functools
import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from catto_jax.data.packing import Example
from catto_jax.data.tokens import Encoder
from catto_jax.inference.settings import (
    DeviceSettings,
    HostedSettings,
    ModelSettings,
    SavingSettings,
)
from catto_jax.models import weights as weight_files
from catto_jax.models.architecture import Architecture
from catto_jax.models.attention.choice import checked_attention, with_attention
from catto_jax.models.decoder import Decoder, Model, Weights, is_matrix
from catto_jax.models.hub import ModelFiles, has_tokenizer, is_mended, load_tokenizer, open_files
from catto_jax.models.precision import resolve_dtype
from catto_jax.models.sharding import make_mesh
from catto_jax.models.spec import ModelSpec
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.store import key_of

_log = logging.getLogger(__name__)


def spec_on_devices(arch: Architecture, settings: DeviceSettings) -> ModelSpec:
    """How a model of that shape runs on this job's devices."""
    dtype, mesh = resolve_dtype(settings.dtype), make_mesh(settings.mesh, arch)
    spec = ModelSpec(arch, mesh, dtype, max_length=arch.context_length)
    return with_attention(spec, settings.attention)


@dataclasses.dataclass(frozen=True)
class HostedModel:
    """A model behind an OpenAI-compatible endpoint."""

    name: str
    settings: HostedSettings
    key_variable: str = "OPENAI_API_KEY"  # Of the environment.

    @property
    def identity(self) -> str:
        return f"hosted:{self.name}"


class OtherWeights(NamedTuple):
    """Weights that take the place of those in a model's files, such as a run's."""

    name: str
    read: Callable[[], Weights]
    fingerprint: Callable[[], str]
    identity: Callable[[], str]


class _FilesAsRead(NamedTuple):
    """A model's files, as they were when they were first read."""

    stamps: list[tuple[int, int]]
    fingerprint: str
    identity: str


def _stamps(source: ModelFiles) -> list[tuple[int, int]]:
    """They change when a local file of weights is replaced."""
    found = (path.stat() for path in source.weight_files if not files.is_remote(path))
    return [(each.st_size, each.st_mtime_ns) for each in found]


class LanguageModel:
    """What `catto.load` returns. Nothing that it is passed to changes its values.

    Each part is read when it is first needed, so a caller can check its inputs before any weight.
    Its fingerprint and identity are fixed by the time that any weight is read.
    """

    def __init__(self, settings: ModelSettings, other: OtherWeights | None = None) -> None:
        self.settings, self._other = settings.part(ModelSettings), other
        self._place = str(settings.model)
        self.name = other.name if other else self._place

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"LanguageModel({self.name!r}, dtype={self.spec.dtype!r})"

    @functools.cached_property
    def source(self) -> ModelFiles:
        return open_files(self._place)

    @functools.cached_property
    def spec(self) -> ModelSpec:
        return spec_on_devices(self.source.architecture, self.settings)

    @functools.cached_property
    def encoder(self) -> Encoder:
        return Encoder(load_tokenizer(self.settings.tokenizer or self._place))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes when the weights or the maths do."""
        return self._other.fingerprint() if self._other else self._files_as_read.fingerprint

    def later_fingerprint(self) -> Callable[[], str]:
        """It does not keep the weights in memory."""
        vars(light := copy.copy(self)).pop("weights", None)
        return lambda: light.fingerprint

    @functools.cached_property
    def identity(self) -> str:
        """What predictions and calibrators call it. A run's model and its exports share one."""
        return self._other.identity() if self._other else self._files_as_read.identity

    @property
    def content_key(self) -> str:
        """Its part of a key in the store: all that its results depend on, and not its name."""
        tokens = self.encoder.fingerprint, self.encoder.verbatim, self.source.end_tokens
        return key_of(self.fingerprint, self.spec.dtype, tokens)

    @functools.cached_property
    def _files_as_read(self) -> _FilesAsRead:
        source = self.source
        return _FilesAsRead(_stamps(source), source.fingerprint, source.identity)

    def _read_weights(self, trainable: bool = False) -> Weights:
        """Refuses files that are no longer those of the fingerprint."""
        found = self._files_as_read
        weights = weight_files.load_weights(self.source, self.spec, trainable=trainable)
        if _stamps(self.source) != found.stamps:
            raise UserError(
                f"The weights of {self.name} were replaced while they were in use. Wait until "
                "nothing writes to that folder, or use a copy of it, and run this again."
            )
        return weights

    @functools.cached_property
    def weights(self) -> Weights:
        """By path. Those of the layers are stacked along a first axis."""
        if not self._other:
            return self._read_weights()
        layouts = {path: like.sharding for path, like in Decoder(self.spec).shapes().items()}
        weights = jax.device_put(self._other.read(), layouts)
        self._other = self._other._replace(read=dict)  # Frees what they were made from.
        return weights

    def open(self) -> "LanguageModel":
        """Reads and checks all but the weights."""
        _ = self.spec, self.encoder
        return self

    def check_weights(self) -> None:
        if not self._in_memory:
            weight_files.check_weights(self.source, self.spec)

    def borrowed_weights(self) -> Weights:
        """`weights`, but if they are read for this call, the model does not keep them."""
        return self.weights if self._in_memory else self._read_weights()

    def trainable_weights(self) -> Weights:
        """A float32 copy, which training may use up."""
        if self._in_memory:
            return {path: jnp.array(each, jnp.float32) for path, each in self.weights.items()}
        return self._read_weights(trainable=True)

    @property
    def _in_memory(self) -> bool:
        return bool(self._other) or "weights" in vars(self)

    def limited_to(self, max_length: int) -> ModelSpec:
        """The spec with that length limit, or with the model's context where that is shorter."""
        if max_length > (context := self.spec.max_length):
            _log.info("The length limit is the model's context, %d tokens.", context)
        return dataclasses.replace(self.spec, max_length=min(max_length or context, context))

    def for_scoring(self, spec: ModelSpec | None = None) -> Model:
        return Model(checked_attention(spec or self.spec), self.weights)

    def for_sampling(self) -> Model:
        """Every step reads every weight, so they are converted once and not in each step."""
        dtype, weights = self.spec.dtype, dict(self.weights)
        if dtype == "float32":  # That changes no value, so each takes the narrow one's place.
            self.weights = weights
        for path in weights:
            if dtype == "float32" or is_matrix(path):
                weights[path] = weights[path].astype(dtype).block_until_ready()
        return Model(checked_attention(self.spec), weights)

    def forget_weights(self) -> None:
        """Frees those of its files, which are read again if they are needed."""
        if not self._other:
            vars(self).pop("weights", None)

    def with_settings(self, **changes: str) -> "LanguageModel":
        """The same weights with another tokenizer, dtype, mesh or attention."""
        if (settings := dataclasses.replace(self.settings, **changes)) == self.settings:
            return self
        if not self._in_memory:
            return LanguageModel(settings)
        same = OtherWeights(
            self.name, lambda: self.weights, lambda: self.fingerprint, lambda: self.identity
        )
        model = LanguageModel(settings, same)
        model.source = self.source  # Its folder may have changed since, or be gone.
        if settings.tokenizer == self.settings.tokenizer:
            model.encoder = self.encoder
        return model

    def verbatim_encoder(self) -> Encoder:
        """That of a run which has `verbatim_chats`."""
        tokenizer = self.encoder.tokenizer
        if is_mended(tokenizer):
            tokenizer = load_tokenizer(self.settings.tokenizer or self._place, True)
        return Encoder(tokenizer, verbatim=True).taught_chats()

    def with_encoder(self, encoder: Encoder) -> "LanguageModel":
        if encoder is self.encoder:
            return self
        model = copy.copy(self)
        model.encoder = encoder
        return model

    def with_weights(self, other: OtherWeights) -> "LanguageModel":
        model = LanguageModel(self.settings, other)
        model.source, model.spec, model.encoder = self.source, self.spec, self.encoder
        return model

    def at(self, folder: Path) -> "LanguageModel":
        """The model in that folder, computed as this one is."""
        changes = {"model": str(folder), "tokenizer": "", "dtype": self.spec.dtype}
        return LanguageModel(dataclasses.replace(self.settings, **changes))

    def partner(self, other: "str | LanguageModel", setting: str) -> "LanguageModel":
        """Another model that is to read this one's tokens, computed in the same way.

        `setting` is the one that named it, for a refusal.
        """
        if isinstance(other, str):
            other = LanguageModel(ModelSettings(model=other))
        partner = other.with_settings(
            dtype=self.spec.dtype, mesh=self.settings.mesh, attention=self.settings.attention
        )
        alike = partner.spec.architecture.vocab_size == self.spec.architecture.vocab_size
        if alike and has_tokenizer(partner.source.folder):
            # An Instruct model may add or rename special tokens, so compare the ordinary ones.
            ours, theirs = self.encoder.tokenizer, partner.encoder.tokenizer
            special = {*ours.added_tokens_decoder, *theirs.added_tokens_decoder}
            vocabulary = ours.get_vocab()
            alike = all(
                vocabulary.get(t) == i for t, i in theirs.get_vocab().items() if i not in special
            )
        if not alike:
            raise UserError(
                f"`{setting}={partner.name}` has another vocabulary than {self.name}. "
                "Choose one that shares the model's tokens."
            )
        return partner

    def check_tokens(self, examples: Sequence[Example]) -> None:
        """JAX clamps an index that is out of range, so such a token would go unnoticed."""
        size = self.spec.architecture.vocab_size
        for example in examples:
            if (token := max(t.max() for t in (example.prompt, *example.responses))) >= size:
                raise UserError(
                    f"The tokenizer gives token {token}, but {self.name} has only {size}. "
                    "Use the tokenizer that belongs to this model."
                )

    def save(self, output: str | os.PathLike[str], export_dtype: str = "float32") -> None:
        """Writes a new folder in Hugging Face format, which `load` and transformers open."""
        SavingSettings(export_dtype=export_dtype)
        folder = files.new_folder(os.fspath(output))
        with tempfile.TemporaryDirectory() as scratch:
            weight_files.save_description(self.source, self.encoder.tokenizer, Path(scratch))
            model = Model(self.spec, self.weights)
            weight_files.export(model, open_files(scratch), folder, export_dtype, self.identity)
