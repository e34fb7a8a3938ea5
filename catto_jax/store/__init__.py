"""The one place that knows what finished work may be reused.

A value is kept under a key made from the content of all that went into it:

    states = store.cached(key_of("states", model, tokens), compute)
"""

from catto_jax.store.entries import Arrays
from catto_jax.store.keys import key_of
from catto_jax.store.store import NO_STORE, Store

__all__ = ["NO_STORE", "Arrays", "Store", "key_of"]
