"""Calibration error without bins."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from catto_jax.metrics.binned import bin_index, bin_sums

_CELLS = 4096  # Of the grid on which the residuals are smoothed.
_HALVINGS = 24


def smooth_calibration_error(
    *, confidence: Float[Array, " n"], correct: Shaped[Array, " n"]
) -> Float[Array, ""]:
    """Smooth ECE (Błasiok and Nakkiran, 2023).

    The residuals `confidence - correct` are smoothed with a Gaussian that is reflected at 0 and 1,
    and their absolute value is integrated. The Gaussian's width is the one that equals the result.
    """
    residuals = jnp.asarray(confidence, float) - jnp.asarray(correct, float)
    cells = bin_sums(residuals, bin_index(confidence, _CELLS), _CELLS) / len(residuals)
    # Reflecting at both ends is smoothing around a circle that holds the grid and its mirror image.
    spectrum = jnp.fft.rfft(jnp.concatenate([cells, cells[::-1]]))
    frequencies = jnp.pi * jnp.arange(len(spectrum))

    def error(width: Array) -> Array:
        smoothed = jnp.fft.irfft(spectrum * jnp.exp(-jnp.square(frequencies * width) / 2))
        return jnp.abs(smoothed[:_CELLS]).sum()

    def halve(i: Array, width: Array) -> Array:  # The error falls as the width grows.
        return width + jnp.where(error(width) > width, 0.25, -0.25) / 2**i

    return error(jax.lax.fori_loop(0, _HALVINGS, halve, jnp.asarray(0.5, float)))
