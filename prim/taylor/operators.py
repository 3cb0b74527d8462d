"""The high-order operators, and the checks of their options."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.core.arguments import Argnums, Point, require_function, whole
from prim.core.errors import describe
from prim.graph import fingerprint
from prim.graph.types import Array, Value, Values
from prim.taylor import directions as stencils
from prim.taylor import points
from prim.taylor.expansion import Expansion, expanded
from prim.taylor.points import Function

MAX_ORDER = 16  # coefficients carry 1 / order!, which has to leave room in float32's range

Found = tuple[Any, Values]  # an operator's result, and the arrays of f's aux


def _operator(
    name: str, f: Function, argnums: Argnums, has_aux: bool, take: Callable[[Point], Found]
) -> Function:
    require_function(name, f, argnums)
    prefers_arrays = name not in ("hessian_diagonal", "divergence")

    def g(*args: Any, **kwargs: Any) -> Any:
        if not args and "x" in kwargs:
            args = (kwargs.pop("x"),)
        traced = points.as_field(f, argnums, has_aux) if name == "divergence" else f
        point = points.traced_at(name, traced, argnums, has_aux, args, kwargs, prefers_arrays)
        result, aux = take(point)
        return (result, point.aux(aux)) if has_aux else result

    return _named(name, f, g)


def _named(name: str, f: Function, g: Function) -> Function:
    """g shows f's parameters, so that an operator on g can name them."""
    g.__name__ = g.__qualname__ = f"{name}_of_{getattr(f, '__name__', type(f).__name__)}"
    with suppress(TypeError, ValueError):
        g.__signature__ = inspect.signature(f)  # type: ignore[attr-defined]
    return g


def _order(name: str, order: Any) -> int:
    order = whole(name, "order", order)
    if not 0 <= order <= MAX_ORDER:
        raise ValueError(f"{name}: order is {order}. Give one from 0 to the limit, {MAX_ORDER}.")
    return order


def _up_to(name: str, f: Function, order: int, argnums: Argnums, has_aux: bool) -> Function:
    order, first = _order(name, order), -1 if name == "derivative" else 0

    def take(point: Point) -> Found:
        if [x.shape for x in point.leaves] != [()]:
            came = (
                f"has shape {point.leaves[0].shape}"
                if len(point.leaves) == 1
                else "has several arrays"
            )
            raise ValueError(
                f"{name}: x must be a scalar, but {came}. "
                "Use jax.vmap for many points, or prim.partials for many variables."
            )
        found, aux = expanded(name, point, order, lambda f: f.up_to(order)[first:])
        results = tuple(map(point.like_out, found))
        return results[0] if first else results, aux

    return _operator(name, f, argnums, has_aux, take)


def derivative(
    f: Function, order: int = 1, *, argnums: Argnums = 0, has_aux: bool = False
) -> Function:
    """The derivative of the given order, up to 16, in one scalar argument.

    As with every operator here, the result takes f's arguments, `argnums` chooses those that are
    differentiated, and f may return any pytree. With `has_aux`, f returns `(out, aux)` and the
    operator returns `(result, aux)`.

    >>> import jax.numpy as jnp, prim
    >>> print(prim.derivative(lambda x: x**7, order=6)(1.0))
    5040.0
    """
    return _up_to("derivative", f, order, argnums, has_aux)


def derivatives_up_to(
    f: Function, order: int, *, argnums: Argnums = 0, has_aux: bool = False
) -> Function:
    """`(f, f', ..., the derivative of the given order)` in one scalar argument, in one pass.

    >>> import prim
    >>> print(*prim.derivatives_up_to(lambda x: x**3, 3)(2.0))
    8.0 12.0 12.0 6.0
    """
    return _up_to("derivatives_up_to", f, order, argnums, has_aux)


def partials(
    f: Function,
    indices: Sequence[Sequence[int | str]],
    *,
    argnums: Argnums = 0,
    has_aux: bool = False,
) -> Function:
    """Chosen partial derivatives, as a tuple.

    Each index lists what to differentiate in, and `()` is f itself. A name is one of f's scalar
    parameters. A whole number counts over the entries of the arguments that `argnums` chooses.

    >>> import jax.numpy as jnp, prim
    >>> u = lambda c, t, x: c * t * x**2
    >>> print(*prim.partials(u, [(), ("t",), ("x", "x")])(2.0, 1.0, 3.0))
    18.0 18.0 4.0
    >>> print(*prim.partials(lambda x: x[0] ** 2 * x[1], [(0, 0, 1)])(jnp.array([3.0, 1.0])))
    2.0
    """
    require_function("partials", f, argnums)
    try:
        given: Any = [tuple(None if isinstance(index, str) else index) for index in indices]  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(
            f"partials: indices is {indices!r}. Give a list of tuples, like [(0,), (0, 1)] or "
            "[('t',), ('x', 'x')]."
        ) from None
    entries = [entry for index in given for entry in index]
    if entries and all(isinstance(entry, str) for entry in entries):
        return _named_partials(f, given, has_aux)
    if any(isinstance(entry, str) for entry in entries):
        raise TypeError(f"partials: indices is {indices!r}. Give names or whole numbers, not both.")
    given = [tuple(whole("partials", "an entry of indices", i) for i in index) for index in given]
    _order("partials", max(map(len, given), default=0))

    def take(point: Point) -> Found:
        size = points.size_of(point)
        if outside := [index for index in given if any(not -size <= i < size for i in index)]:
            raise ValueError(
                f"partials: indices holds {outside[0]}, but x has {size} entries. "
                f"Use 0 to {size - 1}, or choose more arguments with argnums=."
            )
        wanted = tuple(tuple(i % size for i in index) for index in given)
        found, aux = expanded("partials", point, wanted, lambda f: f.partials(wanted))
        return tuple(map(point.like_out, found)), aux

    return _operator("partials", f, argnums, has_aux, take)


def _named_partials(f: Function, indices: Sequence[Sequence[str]], has_aux: bool) -> Function:
    names = list(dict.fromkeys(name for index in indices for name in index))
    numbered = [list(map(names.index, index)) for index in indices]
    _order("partials", max(map(len, numbered)))

    def g(*args: Any, **kwargs: Any) -> Any:
        h, values = points.by_names(f, names, args, kwargs)
        return partials(h, numbered, argnums=range(len(names)), has_aux=has_aux)(*values)

    return _named("partials", f, g)


def _samples(name: str, samples: Any, key: Any) -> int | None:
    if (samples is None) != (key is None):
        raise TypeError(
            f"{name}: samples is {samples!r} and key is {describe(key)}. "
            "Give both for an estimate, with key=jax.random.key(...), or neither."
        )
    if samples is None:
        return None
    if (samples := whole(name, "samples", samples)) < 1:
        raise ValueError(f"{name}: samples is {samples}. Give 1 or more.")
    try:
        jax.eval_shape(jax.random.bits, key)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name}: key is {describe(key)}. Give one key, such as jax.random.key(0), and use "
            "jax.vmap for several."
        ) from None
    return samples


def _weighted(
    name: str,
    point: Point,
    weights: Any,
    samples: int | None,
    key: Any,
    take: Callable[[Expansion, Value, Any], Any],
) -> Found:
    """`take(f's expansion, flat weights, key)`. Weights that are known shape the program."""
    flat = points.flat_weights(name, point, weights)
    if isinstance(flat, np.ndarray):
        known = samples, None if weights is None else fingerprint.of_array(flat)
        return expanded(name, point, known, lambda f, key: take(f, flat, key), key)
    return expanded(name, point, samples, take, flat, key)


def _stencil(weights: Value, samples: int | None, key: Any) -> stencils.Stencil:
    if samples is None:
        return stencils.for_laplacian(weights)
    return stencils.sampled_laplacian(weights, samples, key)


def laplacian(
    f: Function,
    *,
    argnums: Argnums = 0,
    weights: Any = None,
    samples: int | None = None,
    key: Array | None = None,
    has_aux: bool = False,
) -> Function:
    """`sum(weights * Hessian)`; by default, the Hessian's trace.

    Args:
        weights: a diagonal, with the point's structure and shapes, or a matrix. That has x's shape
            twice, or for a pytree a row and a column for each entry.
        samples: with `key`, how many second derivatives an unbiased estimate is made from.

    >>> import jax.numpy as jnp, prim
    >>> print(prim.laplacian(lambda x: (x**2).sum(), weights=[1, 1, 0])(jnp.ones(3)))
    4.0
    >>> print(prim.laplacian(lambda t, x, y: t * x**2 * y**2, argnums=(1, 2))(3.0, 1.0, 2.0))
    30.0
    """
    samples = _samples("laplacian", samples, key)

    def take(point: Point) -> Found:
        total = lambda f, weights, key: f.summed(2, _stencil(weights, samples, key))[1]
        found, aux = _weighted("laplacian", point, weights, samples, key, total)
        return point.like_out(found), aux

    return _operator("laplacian", f, argnums, has_aux, take)


def value_grad_laplacian(
    f: Function, *, argnums: Argnums = 0, weights: Any = None, has_aux: bool = False
) -> Function:
    """`(f, its gradient, its Laplacian)` in one pass. The gradient is as `jax.jacobian`'s.

    >>> import jax.numpy as jnp, prim
    >>> print(*prim.value_grad_laplacian(lambda x: (x**2).sum())(jnp.array([1.0, 2.0])))
    5.0 [2. 4.] 4.0
    """
    name = "value_grad_laplacian"

    def all_three(f: Expansion, weights: Value, _: None) -> tuple[Values, Values, Values]:
        stencil = stencils.for_laplacian(weights, spanning=True)
        jets, totals = f.summed(2, stencil)
        return [jet.value for jet in jets], [f.gradient(jet) for jet in jets], totals

    def take(point: Point) -> Found:
        (values, slopes, totals), aux = _weighted(name, point, weights, None, None, all_three)
        return tuple(map(point.like_out, (values, map(point.like_point, slopes), totals))), aux

    return _operator(name, f, argnums, has_aux, take)


def biharmonic(
    f: Function,
    *,
    argnums: Argnums = 0,
    weights: Any = None,
    samples: int | None = None,
    key: Array | None = None,
    has_aux: bool = False,
) -> Function:
    """The Laplacian of the Laplacian, both with these weights. The options are `laplacian`'s.

    >>> import jax.numpy as jnp, prim
    >>> print(f"{prim.biharmonic(lambda x: x[0] ** 2 * x[1] ** 2)(jnp.ones(2)):.3f}")
    8.000
    """
    samples = _samples("biharmonic", samples, key)

    def total(f: Expansion, flat: Value, key: Any) -> Values:
        if samples is None and weights is None:
            return f.biharmonic()
        if samples is None:
            return f.twice(*[stencils.for_laplacian(flat)] * 2)
        if weights is None:
            return f.summed(4, stencils.sampled_biharmonic(len(flat), samples, key))[1]
        one = lambda keys: (f.twice(*(stencils.probe(flat, key) for key in keys)), f.aux)
        totals, f.aux = jax.vmap(one, out_axes=(0, None))(jax.random.split(key, (samples, 2)))
        return [jnp.mean(total, 0) for total in totals]

    def take(point: Point) -> Found:
        found, aux = _weighted("biharmonic", point, weights, samples, key, total)
        return point.like_out(found), aux

    return _operator("biharmonic", f, argnums, has_aux, take)


def hessian_diagonal(f: Function, *, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The second derivative in each entry of the point, in arrays of shape `out.shape + x.shape`.

    >>> import jax.numpy as jnp, prim
    >>> print(prim.hessian_diagonal(lambda x: (x**3).sum())(jnp.array([1.0, 2.0])))
    [ 6. 12.]
    """

    def take(point: Point) -> Found:
        found, aux = expanded("hessian_diagonal", point, None, Expansion.diagonal)
        return point.like_out(map(point.like_point, found)), aux

    return _operator("hessian_diagonal", f, argnums, has_aux, take)


def divergence(
    f: Function,
    *,
    argnums: Argnums = 0,
    samples: int | None = None,
    key: Array | None = None,
    has_aux: bool = False,
) -> Function:
    """The Jacobian's trace, for an f whose result has the point's structure.

    >>> import jax.numpy as jnp, prim
    >>> print(prim.divergence(lambda x: x**2)(jnp.array([1.0, 2.0])))
    6.0
    """
    samples = _samples("divergence", samples, key)
    total = lambda f, ones, key: f.divergence(_stencil(ones, samples, key))
    take = lambda point: _weighted("divergence", point, None, samples, key, total)
    return _operator("divergence", f, argnums, has_aux, take)
