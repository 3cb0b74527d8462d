"""The checks of an operator's point, and of what mirrors it."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.core.arguments import Argnums, Point
from prim.core.errors import describe
from prim.core.signature import as_array
from prim.graph.dataflow import is_inexact
from prim.graph.index_maps import numpy_for
from prim.graph.types import Value

Function = Callable[..., Any]


def traced_at(
    name: str,
    f: Function,
    argnums: Argnums,
    has_aux: bool,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    prefers_arrays: bool,
) -> Point:
    """A list whose items stack is both an array and a pytree. It is the one that f takes."""
    forms = [args]
    if isinstance(argnums, int) and -len(args) <= argnums < len(args):
        with suppress(TypeError, ValueError):
            if isinstance(args[argnums], (list, tuple)):
                stacked = list(args)
                stacked[argnums] = jnp.asarray(as_array(args[argnums]))
                forms.insert(not prefers_arrays, stacked)
    for form in forms[:-1]:
        with suppress(TypeError, AttributeError, KeyError, ValueError):
            return _checked(name, Point(name, f, argnums, has_aux, form, kwargs))
    return _checked(name, Point(name, f, argnums, has_aux, forms[-1], kwargs))


def _checked(name: str, point: Point) -> Point:
    if wrong := [x for x in point.leaves if not is_inexact(x)]:
        raise TypeError(
            f"{name}: x is {describe(wrong[0])}, which has no derivative. Give it a float dtype."
        )
    if not size_of(point):
        raise ValueError(
            f"{name}: x is {describe(point.leaves)}, so there is nothing to differentiate in."
        )
    return point


def size_of(point: Point) -> int:
    return sum(x.size for x in point.leaves)


def by_names(
    f: Function, names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Function, list[Any]]:
    """f as a function of the named scalars alone, and their values."""
    try:
        signature = inspect.signature(f)
    except ValueError:
        signature = inspect.Signature()
    if unknown := [name for name in names if name not in signature.parameters]:
        raise ValueError(
            f"partials: indices holds {unknown[0]!r}, but f's parameters are "
            f"{list(signature.parameters)}. Use one of those, or whole numbers with argnums=."
        )
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    for name in names:
        value = bound.arguments[name]
        if (
            not jax.tree.all(jax.tree.map(lambda x: np.size(x) == 1, value))
            or len(jax.tree.leaves(value)) != 1
        ):
            raise ValueError(
                f"partials: {name} is {describe(value)}, but a name stands for a scalar. Use "
                "jax.vmap for many points, or whole numbers with argnums= for an array's entries."
            )

    def of_names(*values: Any) -> Any:
        moved = inspect.BoundArguments(signature, bound.arguments | dict(zip(names, values)))  # type: ignore[arg-type]
        return f(*moved.args, **moved.kwargs)

    return of_names, [bound.arguments[name] for name in names]


def flat_weights(name: str, point: Point, weights: Any) -> Value:
    """A vector or a matrix over the point's entries: a NumPy array, unless it is traced."""
    size, shapes = size_of(point), [x.shape for x in point.leaves]
    if weights is None:
        return np.ones(size)
    flat = None
    with suppress(TypeError, ValueError):
        parts = list(map(as_array, point.leaves_of(weights)))
        if all(np.shape(part) in (shape, ()) for part, shape in zip(parts, shapes)):
            xp = numpy_for(*parts)
            flat = xp.concatenate([xp.broadcast_to(p, s).ravel() for p, s in zip(parts, shapes)])
    whole = shapes[0] if len(shapes) == 1 else (size,)
    with suppress(TypeError, ValueError):
        if flat is None and np.shape(array := as_array(weights)) in (whole, whole * 2):
            flat = array.reshape((size,) * (1 if array.shape == whole else 2))
    if flat is None or flat.dtype == object:
        came = (
            f"has shape {np.shape(as_array(weights))}"
            if len(shapes) == 1
            else f"is {describe(weights)}"
        )
        raise ValueError(
            f"{name}: weights {came}, but x is {describe(point.like_point(point.leaves))}. "
            f"Give a diagonal with x's structure and shapes, or a matrix of shape {whole * 2}."
        )
    if jnp.iscomplexobj(flat):
        raise TypeError(f"{name}: weights is complex. Take its real and imaginary parts in turn.")
    if isinstance(flat, jax.core.Tracer):
        return flat
    flat = np.asarray(flat, float)
    if not np.isfinite(flat).all():
        entry = tuple(np.argwhere(~np.isfinite(flat))[0].tolist())
        raise ValueError(f"{name}: weights is {flat[entry]} at {entry}. Give finite numbers.")
    return flat


def as_field(f: Function, argnums: Argnums, has_aux: bool) -> Function:
    """f, with its result in the structure of its point. A vector may stand for scalars."""

    def field(*args: Any, **kwargs: Any) -> Any:
        result = f(*args, **kwargs)
        if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
            return result
        x = [args[i] for i in argnums] if isinstance(argnums, Sequence) else args[argnums]
        out = _like(result[0] if has_aux else result, x)
        return (out, result[1]) if has_aux else out

    return field


def _like(out: Any, x: Any) -> Any:
    layout = lambda tree: [
        (path, jnp.shape(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)
    ]
    forms = [lambda: out, lambda: [out], lambda: list(out), lambda: jnp.asarray(out)]
    for form in forms:
        with suppress(TypeError, ValueError):
            if isinstance(out, dict) == isinstance(x, dict) and layout(found := form()) == layout(
                x
            ):
                return found
    raise ValueError(
        f"divergence: f returned {describe(out)}, but x is {describe(x)}. "
        "Return one component for each entry of x, in x's structure."
    )
