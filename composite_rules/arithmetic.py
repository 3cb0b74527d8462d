"""Rules for arithmetic. The binding undoes broadcasting."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from composite_rules._formulas import (
    falling,
    first_partials,
    larger,
    partial_rules,
    polar,
    second_partials,
    size_of_y,
    times_power,
)
from composite_rules._kinds import (
    Cotangent,
    _derivative,
    _per_unit,
    decomposed_rules,
    elementwise_rules,
    step_rules,
    through,
    times,
    total,
)
from composite_rules.elementary import tanh_derivative
from prim.ops import arithmetic
from prim.ops.arithmetic import (
    Whole,
    add,
    add_n,
    clip,
    divide,
    fmax,
    fmin,
    hypot,
    increment,
    lerp,
    logaddexp,
    maximum,
    minimum,
    multiply,
    reciprocal,
    rsqrt,
    sign,
    sqrt,
    square,
    subtract,
)


def _scaled(cotangent: Cotangent, alpha: Any) -> Cotangent:
    return cotangent if alpha == 1 else times(cotangent, alpha)


@add.grad
def add_grad(out_grad: Array, alpha: Any = 1) -> tuple[Cotangent, Cotangent]:
    return out_grad, _scaled(out_grad, alpha)


@add.double_grad
def add_double_grad(grad_x_grad: Cotangent, grad_y_grad: Cotangent, alpha: Any = 1) -> Cotangent:
    return total(grad_x_grad, _scaled(grad_y_grad, alpha))


@subtract.grad
def subtract_grad(out_grad: Array, alpha: Any = 1) -> tuple[Cotangent, Cotangent]:
    return out_grad, _scaled(-out_grad, alpha)


@subtract.double_grad
def subtract_double_grad(
    grad_x_grad: Cotangent, grad_y_grad: Cotangent, alpha: Any = 1
) -> Cotangent:
    return total(grad_x_grad, _scaled(through(jnp.negative, grad_y_grad), alpha))


@add_n.grad
def add_n_grad(inputs_shape: Any, out_grad: Array) -> Any:
    several = any(isinstance(shape, tuple) for shape in inputs_shape)
    return [out_grad] * len(inputs_shape) if several else out_grad


@add_n.double_grad
def add_n_double_grad(grad_inputs_grad: Any) -> Cotangent:
    several = isinstance(grad_inputs_grad, (list, tuple))
    return total(*grad_inputs_grad) if several else grad_inputs_grad


@multiply.grad
def multiply_grad(x: Array, y: Array, out_grad: Array) -> tuple[Array, Array]:
    return out_grad * y, out_grad * x


@multiply.double_grad
def multiply_double_grad(
    x: Array, y: Array, out_grad: Array, grad_x_grad: Cotangent, grad_y_grad: Cotangent
) -> tuple[Cotangent, ...]:
    moved = total(times(grad_x_grad, y), times(grad_y_grad, x))
    return times(grad_y_grad, out_grad), times(grad_x_grad, out_grad), moved


@arithmetic.scale.grad
def scale_grad(out_grad: Array, scale: Any) -> Array:
    return arithmetic.scale(out_grad, scale)


@arithmetic.scale.double_grad
def scale_double_grad(grad_x_grad: Array, scale: Any) -> Array:
    return arithmetic.scale(grad_x_grad, scale)


@increment.grad
def increment_grad(out_grad: Array) -> Array:
    return arithmetic.scale(out_grad)


@increment.double_grad
def increment_double_grad(grad_x_grad: Array) -> Array:
    return arithmetic.scale(grad_x_grad)


def _divide_partial(x: Array, y: Array, i: int, j: int, unit: Any = None) -> Array:
    inverse = 1 / y
    return times_power(falling(-1.0, j) * (1 if i else x * inverse), inverse, i + j, unit)


@divide.grad
def divide_grad(x: Array, y: Array, out_grad: Array, rounding_mode: str | None = None) -> Any:
    if rounding_mode:
        return None
    return out_grad / y, first_partials(_divide_partial, x, y, out_grad, True, size_of_y)[1]


@divide.double_grad
def divide_double_grad(
    x: Array,
    y: Array,
    out_grad: Array,
    grad_x_grad: Cotangent,
    grad_y_grad: Cotangent,
    rounding_mode: str | None = None,
) -> Any:
    if rounding_mode:
        return None
    return second_partials(
        _divide_partial, x, y, out_grad, grad_x_grad, grad_y_grad, True, size_of_y
    )


def _falling_derivatives(y: Array, count: int, order: int) -> list[Any]:
    """`falling(y, count)` and its derivatives, by the product rule so that its zeros are exact."""
    derivatives: list[Any] = [1.0]
    for k in range(count):
        higher = [n * lower for n, lower in enumerate(derivatives, 1)]
        derivatives = [d * (y - k) for d in derivatives]
        derivatives[1:] = [*(d + h for d, h in zip(derivatives[1:], higher)), higher[-1]]
    return derivatives[: order + 1]


def _pow_partial(x: Array, y: Array, i: int, j: int) -> Array:
    """Leibniz's rule in y, on `falling(y, i) * x ** (y - i)`. The power depends on i alone."""
    factor, *derivatives = _falling_derivatives(y, i, j)
    if i == 0 or jnp.iscomplexobj(x):
        power, rest = x ** (y - i), jnp.ones((), x.dtype)
    else:  # beside an extreme factor the power may leave the float range, so it comes in halves
        split = (x > 0) & ((jnp.abs(factor) < 2.0**-8) | (jnp.abs(factor) > 2.0**16))
        power = x ** jnp.where(split, (y - i) / 2, y - i)
        rest = jnp.where(split, power, 1)
    if j == 0:  # a whole power's derivatives end in zeros, also where x ** (y - i) is infinite
        return factor * jnp.where(factor == 0, 0, power) * jnp.where(factor == 0, 1, rest)
    log = jnp.log(jnp.where(x == 0, 1, x))
    if i:  # at x = 0 any power outweighs the log, whose own infinity shows only at y = i
        log = jnp.where(x == 0, math.log(jnp.finfo(x.dtype).tiny), log)
        power = jnp.where((x == 0) & (y == i), jnp.inf, power)
    for k in range(1, j + 1):
        factor = factor * log + math.comb(j, k) * derivatives[k - 1] if k <= i else factor * log
    return factor * power * rest


def _negative_power_derivative(x: Array, order: int, n: int, unit: Any = None) -> Array:
    return times_power(falling(float(n), order) * (1 / x) ** -n, 1 / x, order, unit)


def _size(x: Array, n: int) -> Array:
    return jnp.abs(x)


def _whole_power_term(seed: Cotangent, x: Array, n: int, order: int) -> Cotangent:
    if 0 <= n < order:
        return None
    if n > 0:  # a polynomial ends, and `pow` knows where
        return times(seed, falling(float(n), order) * arithmetic.pow(x, n - order))
    term = times(seed, _derivative(x, _negative_power_derivative, order, (n,), _size))
    return term if order == 1 else times(term, _per_unit(x, None, _size, (n,)))


@arithmetic.pow.grad
def pow_grad(x: Array, y: Array, out_grad: Array) -> tuple[Cotangent, Cotangent]:
    if isinstance(y, Whole):
        return _whole_power_term(out_grad, x, y.value, 1), None
    return first_partials(_pow_partial, x, y, out_grad)


@arithmetic.pow.double_grad
def pow_double_grad(
    x: Array, y: Array, out_grad: Array, grad_x_grad: Cotangent, grad_y_grad: Cotangent
) -> tuple[Cotangent, ...]:
    if isinstance(y, Whole):
        curved = times(_whole_power_term(grad_x_grad, x, y.value, 2), out_grad)
        return curved, None, _whole_power_term(grad_x_grad, x, y.value, 1)
    return second_partials(_pow_partial, x, y, out_grad, grad_x_grad, grad_y_grad)


@square.grad
def square_grad(x: Array, out_grad: Array) -> Array:
    return out_grad * (2 * x)


@square.double_grad
def square_double_grad(x: Array, out_grad: Array, grad_x_grad: Array) -> tuple[Array, Array]:
    return 2 * grad_x_grad * out_grad, grad_x_grad * (2 * x)


def reciprocal_derivative(x: Array, order: int, unit: Any = None) -> Array:
    return _negative_power_derivative(x, order, -1, unit)


def sqrt_derivative(x: Array, order: int, unit: Any = None) -> Array:
    q = lax.rsqrt(x)
    return times_power(falling(0.5, order) * q, q * (q if unit is None else q * unit), order - 1)


def rsqrt_derivative(x: Array, order: int, unit: Any = None) -> Array:
    q = lax.rsqrt(x)
    return times_power(falling(-0.5, order) * q, q * q, order, unit)


@arithmetic.abs.grad
def abs_grad(x: Array, out_grad: Array) -> Array:
    if jnp.iscomplexobj(x):
        return out_grad * jnp.conj(sign(x))
    return jnp.where(x >= 0, out_grad, -out_grad)


@arithmetic.abs.double_grad
def abs_double_grad(x: Array, out_grad: Array, grad_x_grad: Array) -> tuple[Cotangent, Array]:
    if not jnp.iscomplexobj(x):
        return None, jnp.where(x >= 0, grad_x_grad, -grad_x_grad)
    turned = grad_x_grad * jnp.conj(sign(x))  # along x and across it; only the latter curves
    return -1j * out_grad * turned.imag * reciprocal(jnp.where(x == 0, 1, x)), turned.real


def _share(seed: Cotangent, high: Any, low: Any) -> Cotangent:
    """All of a cotangent where `high` is above `low`, and half of it at a tie."""
    if seed is None or high is None or low is None:
        return seed
    half = jnp.asarray(0.5, jnp.result_type(seed))
    return seed * jnp.where(high > low, 1, jnp.where(high == low, half, 0))


@maximum.grad
def maximum_grad(x: Array, y: Array, out_grad: Array) -> tuple[Cotangent, Cotangent]:
    return _share(out_grad, x, y), _share(out_grad, y, x)


@maximum.double_grad
def maximum_double_grad(
    x: Array, y: Array, grad_x_grad: Cotangent, grad_y_grad: Cotangent
) -> tuple[Cotangent, ...]:
    return None, None, total(_share(grad_x_grad, x, y), _share(grad_y_grad, y, x))


@minimum.grad
def minimum_grad(x: Array, y: Array, out_grad: Array) -> tuple[Cotangent, Cotangent]:
    return maximum_grad(y, x, out_grad)


@minimum.double_grad
def minimum_double_grad(
    x: Array, y: Array, grad_x_grad: Cotangent, grad_y_grad: Cotangent
) -> tuple[Cotangent, ...]:
    return maximum_double_grad(y, x, grad_x_grad, grad_y_grad)


def _either(first: Array, of_x: Cotangent, of_y: Cotangent) -> Array:
    return jnp.where(first, 0 if of_x is None else of_x, 0 if of_y is None else of_y)


@fmax.grad
def fmax_grad(x: Array, y: Array, out_grad: Array) -> tuple[Array, Array]:
    first = (x > y) | jnp.isnan(y)
    return _either(first, out_grad, None), _either(first, None, out_grad)


@fmax.double_grad
def fmax_double_grad(
    x: Array, y: Array, grad_x_grad: Cotangent, grad_y_grad: Cotangent
) -> tuple[Cotangent, ...]:
    return None, None, _either((x > y) | jnp.isnan(y), grad_x_grad, grad_y_grad)


@fmin.grad
def fmin_grad(x: Array, y: Array, out_grad: Array) -> tuple[Array, Array]:
    first = (x < y) | jnp.isnan(y)
    return _either(first, out_grad, None), _either(first, None, out_grad)


@fmin.double_grad
def fmin_double_grad(
    x: Array, y: Array, grad_x_grad: Cotangent, grad_y_grad: Cotangent
) -> tuple[Cotangent, ...]:
    return None, None, _either((x < y) | jnp.isnan(y), grad_x_grad, grad_y_grad)


def _clip_shares(
    x: Array, min: Array | None, max: Array | None, seeds: Sequence[Cotangent]
) -> tuple[Cotangent, ...]:
    """One cotangent each for x, min and max, times the share of the result that is theirs."""
    raised = x if min is None else jnp.maximum(x, min)
    return (
        _share(_share(seeds[0], max, raised), x, min),
        None if min is None else _share(_share(seeds[1], max, raised), min, x),
        None if max is None else _share(seeds[2], raised, max),
    )


@clip.grad
def clip_grad(
    x: Array, min: Array | None, max: Array | None, out_grad: Array
) -> tuple[Cotangent, ...]:
    return _clip_shares(x, min, max, [out_grad] * 3)


@clip.double_grad
def clip_double_grad(
    x: Array,
    min: Array | None,
    max: Array | None,
    grad_x_grad: Cotangent,
    grad_min_grad: Cotangent,
    grad_max_grad: Cotangent,
) -> tuple[Cotangent, ...]:
    shares = _clip_shares(x, min, max, [grad_x_grad, grad_min_grad, grad_max_grad])
    return None, None, None, total(*shares)


@cache
def _hypot_numerator(i: int, j: int) -> dict[int, int]:
    """A partial of order n is the sum of `c[k] * x ** k * y ** (n - k)`, over `r ** (2 n - 1)`."""
    n = i + j
    if n == 1:
        return {i: 1}
    if i == 0:
        return {n - k: c for k, c in _hypot_numerator(j, 0).items()}
    last = _hypot_numerator(i - 1, j)
    terms = {
        k: (k + 1) * last.get(k + 1, 0) + (k + 2 - 2 * n) * last.get(k - 1, 0) for k in range(n + 1)
    }
    return {k: c for k, c in terms.items() if c}


def _hypot_partial(x: Array, y: Array, i: int, j: int, unit: Any = 1) -> Array:
    n, terms, origin = i + j, _hypot_numerator(i, j), (x == 0) & (y == 0)
    c, s, inverse = polar(jnp.where(origin, 1, x), y)
    of_c, of_s = min(terms), n - max(terms)
    value: Any = sum(
        float(a) * (c * c) ** ((k - of_c) // 2) * (s * s) ** ((n - k - of_s) // 2)
        for k, a in terms.items()
    )
    # Small and large factors take turns, and one that may be 0 comes before any overflow.
    for turn in range(n):
        value = value * c if turn < of_c else value
        value = value * s if turn < of_s else value
        value = value * (inverse * unit) if turn < n - 1 else value
    # At the origin, 0 is the subgradient of least norm, and higher derivatives do not exist.
    return jnp.where(origin, 0 if n == 1 else jnp.inf, value)


def _logaddexp_partial(x: Array, y: Array, i: int, j: int) -> Array:
    """The first partials are `sigmoid(x - y)` and `sigmoid(y - x)`."""
    gap = jnp.where(x == y, 0, x) - jnp.where(x == y, 0, y)  # infinities may be equal
    if i + j > 1:
        return (-1) ** j / 2 ** (i + j) * tanh_derivative(gap / 2, i + j - 1)
    return 1 / (1 + jnp.exp(-gap if i else gap))


reciprocal_grad, reciprocal_double_grad = elementwise_rules(
    reciprocal, reciprocal_derivative, jnp.abs
)
sqrt_grad, sqrt_double_grad = elementwise_rules(sqrt, sqrt_derivative, jnp.abs)
rsqrt_grad, rsqrt_double_grad = elementwise_rules(rsqrt, rsqrt_derivative, jnp.abs)
sign_grad, sign_double_grad = step_rules(sign)
lerp_grad, lerp_double_grad = decomposed_rules(lerp)
hypot_grad, hypot_double_grad = partial_rules(hypot, _hypot_partial, length=larger)
logaddexp_grad, logaddexp_double_grad = partial_rules(logaddexp, _logaddexp_partial)
