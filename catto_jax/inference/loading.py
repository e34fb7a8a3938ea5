"""From the model flags to a checked model and tokenizer, before any weight is read."""

import dataclasses
import logging
from collections.abc import Sequence

from catto_jax.data.packing import Example
from catto_jax.data.tokens import Encoder
from catto_jax.errors import UserError
from catto_jax.models.hub import Pretrained, load_tokenizer, open_pretrained
from catto_jax.models.precision import resolve_dtype
from catto_jax.models.sharding import make_mesh
from catto_jax.models.spec import ModelSpec
from catto_jax.options import ModelOptions

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Opened:
    source: Pretrained
    spec: ModelSpec
    encoder: Encoder

    def length_limit(self, max_length: int) -> int:
        """`max_length`, or the model's context where that is shorter or `max_length` is 0."""
        context = self.spec.architecture.context_length
        if max_length > context:
            _log.info("The length limit is the model's context, %d tokens.", context)
        return min(max_length or context, context)

    def check_tokens(self, examples: Sequence[Example]) -> None:
        """JAX clamps an index that is out of range, so such a token would go unnoticed."""
        size = self.spec.architecture.vocab_size
        for example in examples:
            if (token := max(t.max() for t in (example.prompt, *example.responses))) >= size:
                raise UserError(
                    f"The tokenizer gives token {token}, but {self.source.name} has only {size}. "
                    "Use the tokenizer that belongs to this model."
                )


def open_model(options: ModelOptions) -> Opened:
    source = open_pretrained(options.model)
    mesh = make_mesh(options.mesh, source.architecture)
    spec = ModelSpec(source.architecture, mesh, resolve_dtype(options.dtype))
    return Opened(source, spec, Encoder(load_tokenizer(options.tokenizer or options.model)))
