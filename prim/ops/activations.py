"""Activation functions.

The rules repeat the helpers here operation for operation, so that under `jit` an op and all its
derivatives share one exponential and one division.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.graph import compat
from prim.ops._arguments import Shape, common_shape, some_axes
from prim.ops._precision import require_real, rounded, wide, widened
from prim.ops.arithmetic import multiply
from prim.ops.normalization import _per_channel

__all__ = [
    "celu",
    "dropout",
    "elu",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "log_sigmoid",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
    "softsign",
    "swiglu",
    "swish",
]

# exp(-SATURATED) is 0 in every dtype.
SATURATED = 1000.0

# The tanh form of gelu is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def _folded(x: Array) -> Array:
    """`-abs(x)`, in a form that is analytic on each side."""
    return jnp.where(x.real < 0, x, -x)


def _sigmoid_tail(x: Array) -> Array:
    """The lesser of sigmoid(x) and 1 - sigmoid(x). The other follows without cancellation."""
    return lax.logistic(_folded(x))


def _sigmoid(x: Array) -> Array:
    tail = _sigmoid_tail(x)
    return jnp.where(x.real < 0, tail, 1 - tail)


def _softplus_excess(x: Array) -> Array:
    """`softplus(x) - relu(x)`."""
    return -jnp.log1p(-_sigmoid_tail(x))


def _gated(x: Array, gate: Array) -> Array:
    """`x * gate`, for a gate that vanishes fast enough to make the limit at -inf 0."""
    return jnp.where(x.real < -SATURATED, -SATURATED, x) * gate


@builtin(kind="elementwise")
def relu(x: Array) -> Array:
    """`max(x, 0)`. The derivative at 0 is 0.

    >>> import prim
    >>> print(prim.relu([-1.0, 2.0]))
    [0. 2.]
    """
    require_real("relu", x=x)
    return jnp.where(x <= 0, 0, x)


@builtin(kind="elementwise")
def relu6(x: Array) -> Array:
    """`min(max(x, 0), 6)`. The derivative at 0 and at 6 is 0.

    >>> import prim
    >>> print(prim.relu6([-1.0, 2.0, 7.0]))
    [0. 2. 6.]
    """
    require_real("relu6", x=x)
    return jnp.where(x <= 0, 0, jnp.where(x >= 6, 6, x))


@builtin(wrt="x", attrs="negative_slope", kind="elementwise")
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    """x where `x >= 0`, and `negative_slope * x` elsewhere. The derivative at 0 is 1.

    >>> import prim
    >>> print(prim.leaky_relu([-1.0, 2.0], 0.5))
    [-0.5  2. ]
    """
    require_real("leaky_relu", x=x)
    y = rounded(x, x)
    return jnp.where(y >= 0, y, float(negative_slope) * y)


@builtin(wrt="x", attrs="alpha", kind="elementwise")
def elu(x: Array, alpha: float = 1.0) -> Array:
    """x where `x > 0`, and `alpha * (exp(x) - 1)` elsewhere. At 0 the derivatives are alpha.

    >>> import prim
    >>> print(prim.elu([-100.0, 2.0]))
    [-1.  2.]
    """
    require_real("elu", x=x)
    y = wide(x)
    return rounded(jnp.where(y > 0, y, float(alpha) * jnp.expm1(jnp.where(y > 0, 0, y))), x)


@builtin(wrt="x", attrs="alpha", kind="elementwise")
def celu(x: Array, alpha: float = 1.0) -> Array:
    """x where `x > 0`, and `alpha * (exp(x / alpha) - 1)` elsewhere, which includes 0.

    >>> import prim
    >>> print(prim.celu([-100.0, 2.0], 0.5))
    [-0.5  2. ]
    """
    require_real("celu", x=x)
    if alpha == 0:
        raise ValueError("celu: alpha is 0, and x is divided by it. Its limit there is prim.relu.")
    y = wide(x)
    left = float(alpha) * jnp.expm1(jnp.where(y > 0, 0, y) / float(alpha))
    return rounded(jnp.where(y > 0, y, left), x)


@builtin(wrt="x", attrs=("scale", "alpha"), kind="elementwise")
def selu(x: Array, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772) -> Array:
    """`scale * elu(x, alpha)`. The defaults keep a mean of 0 and a variance of 1.

    >>> import prim
    >>> print(prim.selu([-100.0, 2.0], 2, 0.5))
    [-1.  4.]
    """
    require_real("selu", x=x)
    return rounded(float(scale) * elu(wide(x), alpha), x)


def _slopes_shape(x_shape: Shape, weight_shape: Shape, data_format: str) -> Shape:
    """The shape in which prelu's weight broadcasts against x."""
    is_shared = weight_shape in ((), (1,))
    each = _per_channel("prelu", (1, 1) if is_shared else x_shape, data_format).parameters
    if not is_shared and weight_shape != each[:1]:
        raise ValueError(
            f"prelu: weight has shape {weight_shape}, but x of shape {x_shape} has {each[0]} "
            f"channels in format {data_format}. Give it shape ({each[0]},) or (1,)."
        )
    return () if is_shared else each


@builtin(attrs="data_format")
def prelu(x: Array, weight: Array, data_format: str = "NCHW") -> Array:
    """x where `x > 0`, and `weight * x` elsewhere, which includes 0.

    `weight` is one slope, or has shape (C,) for x of shape (N, C, ...), or (N, ..., C) if
    `data_format` ends in C.

    >>> import prim
    >>> print(prim.prelu([[-1.0, -1.0, 2.0]], [0.5, 0.25, 0.1]))
    [[-0.5  -0.25  2.  ]]
    """
    require_real("prelu", x=x, weight=weight)
    y, slopes = widened(x, weight.reshape(_slopes_shape(x.shape, weight.shape, data_format)))
    return rounded(jnp.where(y > 0, y, slopes * y), x, weight)


@builtin(kind="elementwise")
def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`.

    >>> import prim
    >>> print(prim.sigmoid(0.0))
    0.5
    """
    return rounded(_sigmoid(wide(x)), x)


@builtin(kind="elementwise")
def log_sigmoid(x: Array) -> Array:
    """`log(sigmoid(x))`, which is `-log(1 + exp(-x))`.

    >>> import prim
    >>> print(prim.log_sigmoid(-200.0))
    -200.0
    """
    y = wide(x)
    if jnp.iscomplexobj(y):
        return -_complex_softplus(-y)
    return rounded(jnp.where(y < 0, y, 0) - _softplus_excess(y), x)


def _complex_softplus(z: Array) -> Array:
    """`log(1 + exp(z))` on the principal branch."""
    out = jnp.where(z.real < 0, 0, z) + _softplus_excess(z)
    return lax.complex(out.real, out.imag - math.tau * jnp.round(out.imag / math.tau))


@builtin(wrt="x", attrs=("beta", "threshold"), kind="elementwise")
def softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    """`log(1 + exp(beta * x)) / beta`, but exactly x where `beta * x > threshold`.

    Nothing overflows, so `threshold=math.inf` gives the smooth function everywhere.

    >>> import jax, prim
    >>> print(f"{jax.hessian(prim.softplus)(18.0):.3e}")
    1.523e-08
    """
    if beta == 0:
        raise ValueError("softplus: beta is 0, and the result is divided by it. Use another value.")
    y = wide(x)
    z = y if beta == 1 else float(beta) * y
    if jnp.iscomplexobj(y):
        out = _complex_softplus(z) / float(beta)
    else:
        out = jnp.where(z < 0, 0, y) + _softplus_excess(z) * (1 / float(beta))
    return rounded(out if threshold == math.inf else jnp.where(z.real > threshold, y, out), x)


@builtin(kind="elementwise")
def silu(x: Array) -> Array:
    """`x * sigmoid(x)`.

    >>> import prim
    >>> print(prim.silu(0.0))
    0.0
    """
    y = wide(x)
    return rounded(_gated(y, _sigmoid(y)), x)


@builtin(kind="elementwise")
def swish(x: Array) -> Array:
    """`x * sigmoid(x)`: another name for `silu`.

    >>> import prim
    >>> print(prim.swish(100.0))
    100.0
    """
    y = wide(x)
    return rounded(_gated(y, _sigmoid(y)), x)


def _uses_tanh(approximate: Any) -> bool:
    if approximate not in (False, True, "none", "tanh"):
        raise ValueError(
            f"gelu: approximate is {approximate!r}. Use False, True, 'none' or 'tanh'."
        )
    return approximate in (True, "tanh")


def _gelu_logit(x: Array) -> Array:
    return x * (GELU_LINEAR + GELU_CUBIC * (x * x))


def _erfc_argument(x: Array) -> Array:
    return x * -math.sqrt(0.5)


def _normal_cdf(x: Array) -> Array:
    """`1 + erf` would have no digits left in the lower tail."""
    return 0.5 * lax.erfc(_erfc_argument(x))


@builtin(wrt="x", attrs="approximate", kind="elementwise")
def gelu(x: Array, approximate: bool | str = False) -> Array:
    """`x * Phi(x)`, where Phi is the standard normal distribution function.

    If `approximate` is True or "tanh", Phi is `(1 + tanh(sqrt(2/pi) * (x + 0.044715 x**3))) / 2`.

    >>> import prim
    >>> print(f"{prim.gelu(1.0):.4f} {prim.gelu(1.0, approximate=True):.4f}")
    0.8413 0.8412
    """
    y = wide(x)
    if _uses_tanh(approximate):
        return rounded(_gated(y, _sigmoid(_gelu_logit(y))), x)
    require_real("gelu", x=x)
    return rounded(_gated(y, _normal_cdf(y)), x)


def _mish_parts(x: Array) -> tuple[Array, Array, Array]:
    """`e = exp(-abs(x))`, the reciprocal of the gate's denominator, and the gate.

    The gate tanh(softplus(x)) is (u u + 2 u) / (u u + 2 u + 2) in u = exp(x). Where x is positive,
    both are divided by u u.
    """
    e = jnp.exp(_folded(x))
    numerator = jnp.where(x.real < 0, e * (e + 2), 1 + 2 * e)
    reciprocal = 1 / (numerator + jnp.where(x.real < 0, 2, 2 * e * e))
    return e, reciprocal, numerator * reciprocal


@builtin(kind="elementwise")
def mish(x: Array) -> Array:
    """`x * tanh(softplus(x))`.

    >>> import jax, prim
    >>> print(f"{jax.grad(prim.mish)(0.0):.4f}")
    0.6000
    """
    y = wide(x)
    return rounded(_gated(y, _mish_parts(y)[-1]), x)


def _softsign_side(x: Array) -> Array:
    """The derivative of abs that `jax.nn.soft_sign` uses."""
    return jnp.sign(x if compat.soft_sign_is_straight_at_0() else jnp.where(x == 0, 1, x))


@builtin(kind="elementwise")
def softsign(x: Array) -> Array:
    """`x / (1 + abs(x))`. At 0 the derivatives are those of `jax.nn.soft_sign`.

    >>> import prim
    >>> print(prim.softsign([-1.0, 3.0]))
    [-0.5   0.75]
    """
    require_real("softsign", x=x)
    y = jnp.clip(wide(x), -1e18, 1e18)  # the result is 1 there already, and inf / inf is NaN
    return rounded(y / (1 + y * _softsign_side(y)), x)


def _on_ramp(x: Array, slope: float, offset: float) -> Array:
    """Where hardsigmoid rises. The offset is not added, or a fused multiply would move the ends."""
    rise = float(slope) * wide(x)
    return (rise > -float(offset)) & (rise < 1 - float(offset))


@builtin(wrt="x", attrs=("slope", "offset"), kind="elementwise")
def hardsigmoid(x: Array, slope: float = 0.1666667, offset: float = 0.5) -> Array:
    """`clip(slope * x + offset, 0, 1)`. The derivative at both corners is 0.

    >>> import prim
    >>> print(prim.hardsigmoid([-4.0, 0.0, 4.0]))
    [0.  0.5 1. ]
    """
    require_real("hardsigmoid", x=x)
    line = float(slope) * wide(x) + float(offset)
    return rounded(jnp.where(_on_ramp(x, slope, offset), line, jnp.round(jnp.clip(line, 0, 1))), x)


@builtin(kind="elementwise")
def hardswish(x: Array) -> Array:
    """`x * relu6(x + 3) / 6`. At -3 and 3 the derivatives are those of the straight parts.

    >>> import prim
    >>> print(prim.hardswish([-4.0, 1.5, 4.0]))
    [0.    1.125 4.   ]
    """
    require_real("hardswish", x=x)
    y = wide(x)
    return rounded(jnp.where(y <= -3, 0, jnp.where(y >= 3, y, y * (y + 3) * (1 / 6))), x)


@builtin(kind="composite")
def swiglu(x: Array, y: Array | None = None) -> Array:
    """`silu(x) * y`, broadcast. Without y, they are the two halves of x's last axis.

    >>> import prim
    >>> print(prim.swiglu([100.0, 2.0]))
    [200.]
    """
    if y is None:
        if x.ndim == 0 or x.shape[-1] % 2:
            raise ValueError(
                f"swiglu: x has shape {x.shape}, so its last axis cannot be halved. "
                "Give it an even size, or pass y."
            )
        x, y = jnp.split(x, 2, axis=-1)
    common_shape("swiglu", x=x, y=y)
    gate, value = widened(x, y)
    return rounded(multiply(silu(gate), value), x, y)


@builtin(wrt="x", attrs=("p", "axis", "training", "inplace", "mode"), kind="composite")
def dropout(
    x: Array,
    p: float = 0.5,
    axis: Any = None,
    training: bool = True,
    inplace: bool = False,
    mode: str = "upscale_in_train",
    *,
    key: Array | None = None,
) -> Array:
    """Set each entry to 0 with probability p, drawn from the JAX random `key`.

    The mask varies along `axis` (one axis, several, or None for all) and is shared along the
    others. Mode "upscale_in_train" divides what is kept by `1 - p`. Mode "downscale_in_infer"
    multiplies by `1 - p` when not `training`. Arrays are immutable, so `inplace` must be False.

    >>> import jax, prim
    >>> print(set(prim.dropout([1.0] * 64, key=jax.random.key(0)).tolist()))
    {0.0, 2.0}
    """
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p is {p}, but is a probability. Use one from 0 to 1.")
    if mode not in ("upscale_in_train", "downscale_in_infer"):
        raise ValueError(
            f"dropout: mode is {mode!r}. Use 'upscale_in_train' or 'downscale_in_infer'."
        )
    if inplace:
        raise ValueError(
            f"dropout: inplace is {inplace!r}, but arrays are immutable. Use the result instead."
        )
    axes = some_axes("dropout", axis, x.ndim)
    y, kept = wide(x), 1 - float(p)
    if not training or p == 0:
        return rounded(y * kept if mode == "downscale_in_infer" else y, x)
    if p == 1:
        return rounded(jnp.where(False, y, 0), x)
    if key is None:
        raise TypeError("dropout: training needs a random key. Pass key=jax.random.key(seed).")
    shape = tuple(size if i in axes else 1 for i, size in enumerate(x.shape))
    # Drawn in float32, so that a key gives the same mask with and without 64-bit types.
    keep = jax.random.uniform(key, shape, jnp.float32) < kept
    return rounded(jnp.where(keep, y * (1 / kept) if mode == "upscale_in_train" else y, 0), x)
