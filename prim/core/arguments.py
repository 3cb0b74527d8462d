"""The function and the point that a differential operator is given."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.core.errors import describe
from prim.core.float64 import keeps_its_digits
from prim.core.templates import is_dynamic
from prim.graph import tracing
from prim.graph.dataflow import is_inexact
from prim.graph.types import Array, Mask, Value, Values
from prim.graph.values import merge, selected

Argnums = int | Sequence[int]


def whole(name: str, what: str, value: Any) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name}: {what} is {value!r}. Give a whole number, known while tracing.")


def require_function(name: str, f: object, argnums: Argnums) -> None:
    if not callable(f):
        raise TypeError(f"{name}: f must be a function, but is {describe(f)}.")
    if not _listed(name, argnums):
        raise ValueError(f"{name}: argnums is empty. Give the place of at least one argument.")


def _listed(name: str, argnums: Argnums) -> list[int]:
    return [
        whole(name, "argnums", i) for i in (argnums if isinstance(argnums, Sequence) else [argnums])
    ]


def _is_float_array(leaf: object) -> bool:
    is_concrete = tracing.is_array(leaf) and not isinstance(leaf, jax.core.Tracer)
    return is_concrete and is_inexact(jax.typeof(leaf))


# The leaves of f's other arguments to trace, in the order in which that is tried.
_TRACED: list[Callable[[Any], bool]] = [
    lambda leaf: type(leaf) is float or _is_float_array(leaf),
    _is_float_array,
    lambda leaf: _is_float_array(leaf) and isinstance(leaf, jax.Array),
    lambda leaf: False,
]


def _as_operand(x: Value) -> Value:
    """A mask of zeros and ones goes in as booleans, so that its zeros discard what they meet."""
    ones = np.asarray(x) == 1
    return ones if ones.any() and not ones.all() and (ones == np.asarray(x)).all() else x


def _as_given(operand: Array, x: Value) -> Array:
    return operand.astype(jax.typeof(x).dtype) if operand.dtype == bool else operand


class Point:
    """The arguments that f is differentiated in, with f traced there.

    The floats among its other arguments are traced too, unless it needs their values.

    Attributes:
        name: f's.
        places: those arguments' places.
        leaves: their arrays.
        operands: those other floats, and then the leaves.
        jaxpr: from the operands to the leaves of f's result, and then to the arrays of its `aux`.
        outs: the types of the result's leaves.
    """

    def __init__(
        self,
        name: str,
        f: Callable[..., Any],
        argnums: Argnums,
        has_aux: bool,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self._tree: Any
        self._out_tree: Any
        given, self.name = _listed(name, argnums), getattr(f, "__name__", "f")
        self.places = [i % len(args) for i in given if -len(args) <= i < len(args)]
        if len(set(self.places)) != len(given):
            raise TypeError(
                f"{name}: argnums is {argnums}, but there are {len(args)} positional arguments. "
                "Name each once, and pass it by position."
            )
        chosen, is_one = tuple(args[i] for i in self.places), not isinstance(argnums, Sequence)
        leaves, self._tree = jax.tree.flatten(chosen[0] if is_one else chosen)
        if wrong := [leaf for leaf in leaves if not is_dynamic(leaf)]:
            raise TypeError(
                f"{name}: the point holds {wrong[0]!r}, which is not an array. Let f close over it."
            )
        self.leaves: list[Array] = list(map(jnp.asarray, leaves))

        unchosen = [None if i in self.places else arg for i, arg in enumerate(args)], kwargs
        try:
            others, tree = jax.tree.flatten(unchosen)
        except (TypeError, ValueError):  # a dict whose keys cannot be sorted
            others = []

        def flat(traced: Mask, floats: Values, leaves: Values) -> tuple[Values, Any]:
            point, (args, kwargs) = self.like_point(leaves), unchosen
            if floats:
                floats = list(map(_as_given, floats, selected(others, traced)))
                args, kwargs = jax.tree.unflatten(tree, merge(floats, traced, others))
            moved = dict(zip(self.places, [point] if is_one else point))
            result = f(*(moved.get(i, arg) for i, arg in enumerate(args)), **kwargs)
            if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
                raise TypeError(
                    f"{name}: has_aux is set, but f returned {describe(result)}. Return (out, aux)."
                )
            out, aux = result if has_aux else (result, None)
            outs, self._out_tree = jax.tree.flatten(out)
            return list(map(jnp.asarray, outs)), aux

        *tries, last = dict.fromkeys(tuple(map(test, others)) for test in _TRACED)
        for traced in *tries, last:
            arrays = list(map(_as_operand, selected(others, traced))), self.leaves
            try:
                self.jaxpr, self.operands, self._build = tracing.stage(
                    partial(flat, traced), arrays, {}, is_dynamic
                )
            except Exception:  # whatever Python or NumPy raises when it is given a tracer
                if traced is last:
                    raise
            else:
                if keeps_its_digits(self.jaxpr, self.operands):
                    break
        self.outs = self.jaxpr.out_avals[: self._out_tree.num_leaves]

    def like_point(self, leaves: Iterable[Value]) -> Any:
        return jax.tree.unflatten(self._tree, list(leaves))

    def leaves_of(self, like_point: Any) -> Values:
        """What stands in the place of each of the point's arrays."""
        return self._tree.flatten_up_to(like_point)

    def like_out(self, leaves: Iterable[Value]) -> Any:
        return jax.tree.unflatten(self._out_tree, list(leaves))

    def aux(self, arrays: Values) -> Any:
        return self._build([None] * len(self.outs) + arrays)[1]
