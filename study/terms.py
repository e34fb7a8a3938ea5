"""A candidate of the study's screen that is no built-in term."""

import jax
import jax.numpy as jnp

import catto_jax as catto
from catto_jax.training.pairs import Pairs, PerPair


def unbounded(pairs: Pairs) -> PerPair:
    """CATTO's term without its two bounds: z is of the log-odds, and the gap is a cross-entropy."""
    chosen = pairs.chosen
    z = jax.lax.stop_gradient(jax.nn.sigmoid(chosen.token_logp - chosen.rival_logp))
    log_top = jnp.minimum(jnp.maximum(chosen.token_logp, chosen.rival_logp), -1e-6)
    return chosen.mean(-z * log_top - (1 - z) * jnp.log(-jnp.expm1(log_top)))


TERMS = [catto.Term("unbounded", unbounded, weight=1.0)]
