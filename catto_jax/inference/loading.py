"""From the model flags to a checked model and tokenizer, before any weight is read."""

import dataclasses
import logging
from collections.abc import Sequence

from catto_jax.data.packing import Example
from catto_jax.data.tokens import Encoder
from catto_jax.models.attention.choice import checked_attention, with_attention
from catto_jax.models.decoder import Model
from catto_jax.models.hub import ModelFiles, has_tokenizer, load_tokenizer, open_files
from catto_jax.models.precision import resolve_dtype
from catto_jax.models.sharding import make_mesh
from catto_jax.models.spec import ModelSpec
from catto_jax.models.weights import load_weights
from catto_jax.options import ModelOptions
from catto_jax.runtime.errors import UserError

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Opened:
    source: ModelFiles
    spec: ModelSpec
    encoder: Encoder

    def check_tokens(self, examples: Sequence[Example]) -> None:
        """JAX clamps an index that is out of range, so such a token would go unnoticed."""
        size = self.spec.architecture.vocab_size
        for example in examples:
            if (token := max(t.max() for t in (example.prompt, *example.responses))) >= size:
                raise UserError(
                    f"The tokenizer gives token {token}, but {self.source.name} has only {size}. "
                    "Use the tokenizer that belongs to this model."
                )

    def load(self) -> Model:
        """The model, to score with."""
        return Model(checked_attention(self.spec), load_weights(self.source, self.spec))

    def open_partner(self, name: str, flag: str, mesh: str) -> ModelFiles:
        """Another model that is to read the same tokens."""
        partner = open_files(name)
        make_mesh(mesh, partner.architecture)
        alike = partner.architecture.vocab_size == self.spec.architecture.vocab_size
        if alike and has_tokenizer(partner.folder):
            # An Instruct model may add or rename special tokens, so compare the ordinary ones.
            ours, theirs = self.encoder.tokenizer, load_tokenizer(name)
            special = {*ours.added_tokens_decoder, *theirs.added_tokens_decoder}
            vocabulary = ours.get_vocab()
            alike = all(
                vocabulary.get(t) == i for t, i in theirs.get_vocab().items() if i not in special
            )
        if not alike:
            raise UserError(
                f"--{flag}={name} has another vocabulary than {self.source.name}. "
                "Choose one that shares the model's tokens."
            )
        return partner


def open_model(options: ModelOptions, max_length: int = 0) -> Opened:
    """The spec's length limit is the model's context, where that is shorter or none is given."""
    source = open_files(options.model)
    mesh = make_mesh(options.mesh, source.architecture)
    if max_length > (context := source.architecture.context_length):
        _log.info("The length limit is the model's context, %d tokens.", context)
    limit = min(max_length or context, context)
    spec = ModelSpec(source.architecture, mesh, resolve_dtype(options.dtype), max_length=limit)
    spec = with_attention(spec, options.attention)
    return Opened(source, spec, Encoder(load_tokenizer(options.tokenizer or options.model)))
