"""A file for `catto train --terms=examples/terms.py`. See docs/terms.md."""

import catto_jax as catto


def certainty(pairs):
    """Penalises a high top probability on the chosen response's tokens."""
    return pairs.chosen.mean(pairs.chosen.confidence**2)


TERMS = [catto.Term("certainty", certainty, weight=0.5)]
