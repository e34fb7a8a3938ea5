"""Every kind of product against NumPy's. XLA on a CPU picks its kernel by shape and by order."""

import itertools

import jax
import ml_dtypes
import numpy as np
import pytest

from catto_jax.models.precision import ordered_product, product, project

DTYPES = ["float32", "bfloat16"]
OF_THE_CACHE = [
    "plhgd,phkd->plhgk",
    "plhkd,plhgd->plhgk",
    "plhgk,phkd->plhgd",
    "plhgk,plhkd->plhgd",
]
OF_ATTENTION = ["rhgqd,rhkd->rhgqk", "rhgqk,rhkd->rhgqd", "rhdgq,rhgqk->rhdk"]


def exact(subscripts, a, b, dtype):
    kind = ml_dtypes.bfloat16 if dtype == "bfloat16" else np.float32
    return np.einsum(subscripts, *(x.astype(kind).astype(np.float64) for x in (a, b)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("subscripts", OF_THE_CACHE + OF_ATTENTION)
def test_batched_products_of_any_shape(subscripts, dtype):
    """One or several rows, lanes, key-value heads and queries for each of those."""
    rng, operands = np.random.RandomState(0), []
    for rows, lanes, heads, group in itertools.product([1, 4], [1, 3], [1, 2], [1, 2]):
        sizes = {"p": rows, "r": rows, "l": lanes, "q": 8 * lanes, "h": heads, "g": group}
        sizes |= {"d": 8, "k": 32}
        shapes = [[sizes[axis] for axis in each] for each in subscripts.split("->")[0].split(",")]
        operands.append([np.float32(rng.randn(*shape)) for shape in shapes])

    times = ordered_product if subscripts in OF_THE_CACHE else product
    found = jax.jit(lambda pairs: [times(subscripts, *pair, dtype) for pair in pairs])(operands)
    for result, pair in zip(found, operands, strict=True):
        np.testing.assert_allclose(result, exact(subscripts, *pair, dtype), atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_projections_and_their_gradients_of_any_shape(transposed, dtype):
    """Sizes of 1 and 4 are those of one row, one lane and a low rank, as in LoRA and LitCab."""
    rng = np.random.RandomState(0)
    sizes = itertools.product([1, 3], [1, 16], [(32, 48), (32, 1), (1, 32), (4, 32)])
    operands = [
        [np.float32(rng.randn(*shape)) for shape in ((r, t, i), (o, i), (r, t, o))]
        for r, t, (i, o) in sizes
    ]

    def with_gradients(*arrays):
        x, weight, dy = (array.T if transposed else array for array in arrays)
        y, pull_back = jax.vjp(lambda x, weight: project(x, weight, dtype), x, weight)
        return y, *pull_back(dy)

    given = jax.tree.map(np.transpose, operands) if transposed else operands
    found = jax.jit(lambda cases: [with_gradients(*case) for case in cases])(given)
    for (y, dx, dw), (x, weight, dy) in zip(found, operands, strict=True):
        np.testing.assert_allclose(y, exact("rti,oi->rto", x, weight, dtype), atol=1e-4)
        np.testing.assert_allclose(dx, exact("rto,oi->rti", dy, weight, dtype), atol=1e-4)
        np.testing.assert_allclose(dw, exact("rto,rti->oi", dy, x, dtype), atol=1e-4)
