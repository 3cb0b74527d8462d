"""The high-order operators, and the checks of their arguments."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.core.errors import describe
from prim.core.signature import as_array
from prim.graph.dataflow import is_inexact
from prim.taylor import directions as stencils
from prim.taylor.expansion import Expansion

Function = Callable[..., Any]

MAX_ORDER = 16  # coefficients carry 1 / order!, which has to leave room in float32's range


def _operator(
    name: str,
    f: Function,
    has_aux: bool,
    take: Callable[[Expansion], Any],
    rank: int | None = None,
) -> Function:
    """g(x, *args, **kwargs), which gives `take` the expansion of f at x."""
    if not callable(f):
        raise TypeError(f"{name}: f must be a function, but is {describe(f)}.")

    def paired(x: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        result = f(x, *args, **kwargs)
        if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError(
                f"{name}: has_aux is set, but f returned {describe(result)}. Return (out, aux)."
            )
        return (result[0], result[1]) if has_aux else (result, None)

    def g(x: Any, *args: Any, **kwargs: Any) -> Any:
        expansion = Expansion(name, lambda x: paired(x, args, kwargs), _point(name, x, rank))
        result = take(expansion)
        return (result, expansion.aux) if has_aux else result

    g.__name__ = g.__qualname__ = f"{name}_of_{getattr(f, '__name__', type(f).__name__)}"
    return g


def _point(name: str, x: Any, rank: int | None) -> jax.Array:
    try:
        x = jnp.asarray(as_array(x))
    except (TypeError, ValueError):
        raise TypeError(
            f"{name}: x must be one array, but is a {type(x).__name__}. "
            "The point is f's first argument: stack its parts, and pass parameters after it."
        ) from None
    if not is_inexact(x):
        raise TypeError(
            f"{name}: x is {describe(x)}, which has no derivative. Give it a float dtype."
        )
    if rank == 0 and x.ndim:
        raise ValueError(
            f"{name}: x must be a scalar, but has shape {x.shape}. "
            "Use jax.vmap for many points, or prim.partials for many variables."
        )
    if rank == 1 and x.ndim != 1:
        remedy = (
            "Use jax.vmap or prim.batch_mean for many points; flatten x if it is one point."
            if x.ndim
            else "Only the first argument is differentiated, so give the variables as one vector."
        )
        raise ValueError(f"{name}: x must be a vector, but has shape {x.shape}. {remedy}")
    if x.size == 0:
        raise ValueError(f"{name}: x has shape {x.shape}, so there is nothing to differentiate in.")
    return x


def _whole(name: str, what: str, value: Any) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name}: {what} is {value!r}. Give a whole number, known while tracing.")


def _order(name: str, order: Any) -> int:
    order = _whole(name, "order", order)
    if not 0 <= order <= MAX_ORDER:
        raise ValueError(f"{name}: order is {order}. Give one from 0 to the limit, {MAX_ORDER}.")
    return order


def derivative(f: Function, order: int = 1, *, has_aux: bool = False) -> Function:
    """The derivative of the given order, up to 16, of a function of one scalar.

    As with every operator here, f may return any pytree, further arguments are passed on to f, and
    with `has_aux` f returns `(out, aux)` and the operator returns `(result, aux)`.

    >>> import jax.numpy as jnp, prim
    >>> print(prim.derivative(lambda x: x**7, order=6)(1.0))
    5040.0
    """
    order = _order("derivative", order)
    return _operator("derivative", f, has_aux, lambda f: f.up_to(order)[-1], rank=0)


def derivatives_up_to(f: Function, order: int, *, has_aux: bool = False) -> Function:
    """`(f, f', ..., the derivative of the given order)` of a function of one scalar, in one pass.

    >>> import prim
    >>> print(*prim.derivatives_up_to(lambda x: x**3, 3)(2.0))
    8.0 12.0 12.0 6.0
    """
    order = _order("derivatives_up_to", order)
    return _operator("derivatives_up_to", f, has_aux, lambda f: f.up_to(order), rank=0)


def partials(f: Function, indices: Sequence[Sequence[int]], *, has_aux: bool = False) -> Function:
    """Chosen partial derivatives of a function of a vector, as a tuple.

    Each index lists the entries of x to differentiate in: `()` is f, and `(0, 0, 1)` is f_xxy.

    >>> import jax.numpy as jnp, prim
    >>> f = lambda x: x[0] ** 2 * x[1]
    >>> print(*prim.partials(f, [(), (1,), (0, 0, 1)])(jnp.array([3.0, 1.0])))
    9.0 9.0 2.0
    """
    try:
        given = [tuple(index) for index in indices]
    except TypeError:
        raise TypeError(
            f"partials: indices is {indices!r}. Give a list of tuples, like [(0,), (0, 1)]."
        ) from None
    given = [tuple(_whole("partials", "an entry of indices", i) for i in index) for index in given]
    _order("partials", max(map(len, given), default=0))

    def take(f: Expansion) -> tuple[Any, ...]:
        size = f.x.size
        if outside := [index for index in given if any(not -size <= i < size for i in index)]:
            raise ValueError(
                f"partials: indices holds {outside[0]}, but x has {size} entries. "
                f"Use 0 to {size - 1}."
            )
        return f.partials([[i % size for i in index] for index in given])

    return _operator("partials", f, has_aux, take, rank=1)


def _stencil(name: str, x: jax.Array, weights: Any, spanning: bool) -> stencils.Stencil:
    weights = np.ones(x.shape) if weights is None else as_array(weights)
    if np.shape(weights) not in (x.shape, x.shape * 2):
        raise ValueError(
            f"{name}: weights has shape {np.shape(weights)}, but x has shape {x.shape}. "
            f"Give a diagonal of shape {x.shape} or a matrix of shape {x.shape * 2}."
        )
    if jnp.iscomplexobj(weights):
        raise TypeError(f"{name}: weights is complex. Take its real and imaginary parts in turn.")
    is_matrix = np.shape(weights) != x.shape
    if not isinstance(weights, jax.core.Tracer):
        weights = np.asarray(weights, float)
        if not np.isfinite(weights).all():
            entry = tuple(np.argwhere(~np.isfinite(weights))[0].tolist())
            raise ValueError(
                f"{name}: weights is {weights[entry]} at {entry}. Give finite numbers."
            )
    weights = weights.reshape((x.size,) * (1 + is_matrix))
    return stencils.for_laplacian(x.size, weights, is_matrix, spanning)


def laplacian(f: Function, *, weights: Any = None, has_aux: bool = False) -> Function:
    """`sum(weights * Hessian)` of a function of an array; by default, the Hessian's trace.

    `weights` has the shape of x, for a diagonal, or that shape twice.

    >>> import jax.numpy as jnp, prim
    >>> print(prim.laplacian(lambda x: (x**2).sum(), weights=[1, 1, 0])(jnp.ones(3)))
    4.0
    """
    take = lambda f: f.summed(2, _stencil("laplacian", f.x, weights, spanning=False))
    return _operator("laplacian", f, has_aux, take)


def value_grad_laplacian(f: Function, *, weights: Any = None, has_aux: bool = False) -> Function:
    """`(f, its gradient, its Laplacian)` in one pass. The gradient has shape `out.shape + x.shape`.

    >>> import jax.numpy as jnp, prim
    >>> print(*prim.value_grad_laplacian(lambda x: (x**2).sum())(jnp.array([1.0, 2.0])))
    5.0 [2. 4.] 4.0
    """
    name = "value_grad_laplacian"
    take = lambda f: f.summed_with_gradient(2, _stencil(name, f.x, weights, spanning=True))
    return _operator(name, f, has_aux, take)


def biharmonic(f: Function, *, has_aux: bool = False) -> Function:
    """The Laplacian of the Laplacian of a function of an array.

    >>> import jax.numpy as jnp, prim
    >>> print(f"{prim.biharmonic(lambda x: x[0] ** 2 * x[1] ** 2)(jnp.ones(2)):.3f}")
    8.000
    """
    take = lambda f: f.summed(4, stencils.for_biharmonic(f.x.size))
    return _operator("biharmonic", f, has_aux, take)
