"""Mixed precision: only the operands of matrix products are rounded; all else is float32."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_FEW_TOKENS = 64


def resolve_dtype(dtype: str) -> str:
    """Turns `auto` into bfloat16 where the device multiplies it natively, else float32."""
    if dtype != "auto":
        return dtype
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        cpuinfo = Path("/proc/cpuinfo")
        native = cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()
    else:
        native = device.platform == "tpu" or not device.compute_capability.startswith(("6.", "7."))
    return "bfloat16" if native else "float32"


def product(subscripts: str, a: Array, b: Array, dtype: str) -> Array:
    """An einsum of operands rounded to `dtype`, summed and returned in float32."""
    if dtype == "float32":
        return _einsum(subscripts, a, b, dtype)
    return ordered_product(subscripts, a, b, dtype)


def ordered_product(subscripts: str, a: Array, b: Array, dtype: str) -> Array:
    """`product`, with `a` kept on the left. Make it the larger: a CPU copies the other."""
    return jax.lax.platform_dependent(
        a.astype(dtype),
        b.astype(dtype),
        cpu=functools.partial(_product_by_rows, subscripts),
        default=functools.partial(_einsum, subscripts, dtype=dtype),
    )


def _einsum(subscripts: str, a: Array, b: Array, dtype: str) -> Array:
    return jnp.einsum(
        subscripts,
        a.astype(dtype),
        b.astype(dtype),
        # Accelerators would otherwise round float32 operands too.
        precision="highest" if dtype == "float32" else None,
        preferred_element_type=jnp.float32,
    )


def _product_by_rows(subscripts: str, a: Array, b: Array) -> Array:
    """The same einsum, with `a` on the left and its summed axes last, where XLA must leave them.

    A CPU's only bfloat16 kernel needs that order. XLA picks the kernel first, and may afterwards
    fold a transpose of the left operand into the product, which then fails when it runs.
    """
    of_a, of_b, of_result = re.split(",|->", subscripts)
    summed = [axis for axis in of_a if axis not in of_result]
    batch = [axis for axis in of_a if axis in of_b and axis in of_result]
    rows = [axis for axis in of_a if axis not in of_b]
    columns = [axis for axis in of_b if axis not in of_a]

    of_left = batch + rows + summed
    left = jax.lax.optimization_barrier(a.transpose(_places(of_left, of_a)))
    summed_in_each = _places(summed, of_left), _places(summed, of_b)
    batch_in_each = _places(batch, of_left), _places(batch, of_b)
    result = jax.lax.dot_general(
        left, b, (summed_in_each, batch_in_each), preferred_element_type=jnp.float32
    )
    if batch + rows + columns != [*of_result]:  # XLA would swap the operands to save this step.
        result = jax.lax.optimization_barrier(result)
    return result.transpose(_places(of_result, batch + rows + columns))


def _places(axes: Sequence[str], among: Sequence[str]) -> list[int]:
    return [among.index(axis) for axis in axes]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def project(
    x: Float[Array, "rows tokens in"], weight: Float[Array, "out in"], dtype: str
) -> Float[Array, "rows tokens out"]:
    """`x @ weight.T`, with the backward products in `dtype` as well.

    Autodiff would multiply the float32 cotangent as it is, which is slow, and then round the
    weight's gradient to bfloat16.
    """
    if dtype == "float32" and x.shape[0] * x.shape[1] <= _FEW_TOKENS:
        return ordered_product("oi,rti->rto", weight, x, dtype)
    return product("rti,oi->rto", x, weight, dtype)


def _project_forward(x: Array, weight: Array, dtype: str) -> tuple[Array, tuple[Array, Array]]:
    return project(x, weight, dtype), (x, weight)


def _project_backward(dtype: str, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, weight = saved
    dx, dw = projection_gradients(x, weight, dy, dtype)
    return dx.astype(x.dtype), dw.astype(weight.dtype)


def projection_gradients(
    x: Float[Array, "rows tokens in"],
    weight: Float[Array, "out in"],
    dy: Float[Array, "rows tokens out"],
    dtype: str,
) -> tuple[Float[Array, "rows tokens in"], Float[Array, "out in"]]:
    """Those of `project`'s two operands, in float32."""
    # With one axis of tokens XLA multiplies in place; with two it first copies a transpose.
    flat_x, dy = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
    dx = product("to,oi->ti", dy, weight, dtype).reshape(x.shape)

    def plain() -> Array:
        return _einsum("to,ti->oi", dy, flat_x, dtype)

    def with_hidden_transpose() -> Array:
        # This XLA multiplies in float32 if it can see that the left operand is a transpose.
        hidden = jax.lax.optimization_barrier(dy.astype(dtype).T.ravel())
        return product("ot,ti->oi", hidden.reshape(dy.shape[::-1]), flat_x, dtype)

    if dtype == "bfloat16" and jax.__version_info__ < (0, 12):
        return dx, jax.lax.platform_dependent(cpu=with_hidden_transpose, default=plain)
    return dx, plain()


project.defvjp(_project_forward, _project_backward)


def soft_cap(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    """Gemma 2's smooth limit on a logit's size."""
    return x if cap is None else cap * jnp.tanh(x / cap)
