"""The function under check, as a map from flat float arrays to flat float arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.core import dispatch
from prim.core.definition import Definition
from prim.core.op import Op, definition_of
from prim.core.signature import parameter_names
from prim.graph import tracing, walker
from prim.graph.calls import call_of
from prim.graph.tracing import is_array
from prim.graph.types import Eqn, Values
from prim.graph.values import merge, selected

Flat = Callable[[Sequence[Any]], Values]

# What tracing raises for a function that branches on its inputs.
NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def is_float(leaf: Any) -> bool:
    if is_array(leaf):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, (float, complex))


class Subject:
    """f and its arguments. Integer inputs, attributes and keyword arguments are held fixed."""

    def __init__(self, f: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """f is a function, an op, or an op's definition with a value for each of its parameters."""
        if isinstance(f, Op):
            f = definition_of(f)
            args = f.signature.bind(tuple(args), kwargs)
        self._call: Callable[[Values], Any]
        self.op = f if isinstance(f, Definition) else None
        if self.op:
            self.name, named = f.name, dict(zip(f.signature.names, args))
            smooth, fixed = set(f.wrt), set(f.attrs)
            self._call = partial(dispatch.call, f)
        else:
            self.name = getattr(f, "__name__", type(f).__name__)
            named = dict(zip(parameter_names(f, len(args)), args))
            smooth, fixed = set(named), set()
            self._call = lambda values: f(*values, **kwargs)
        paths, self._tree = jax.tree.flatten_with_path(list(named.values()))
        self._leaves = [leaf for _, leaf in paths]
        owners = [list(named)[path[0].idx] for path, _ in paths]
        self._floats = [o in smooth and is_float(leaf) for o, leaf in zip(owners, self._leaves)]
        self._integers = [
            owner not in fixed and is_array(leaf) and not is_float(leaf)
            for owner, leaf in zip(owners, self._leaves)
        ]
        names = [o + jax.tree_util.keystr(path[1:]) for o, (path, _) in zip(owners, paths)]
        self.names, self.owners = selected(names, self._floats), selected(owners, self._floats)
        self.inputs = [np.array(leaf) for leaf in selected(self._leaves, self._floats)]
        self.integers = selected(self._leaves, self._integers)

    def __call__(self, inputs: Sequence[Any], integers: Sequence[Any] | None = None) -> Values:
        # JAX remembers the dtype it gave a NumPy array, whatever the float64 setting is later.
        leaves = [x.copy() if isinstance(x, np.ndarray) else x for x in self._leaves]
        leaves = merge(inputs, self._floats, leaves)
        leaves = merge(integers, self._integers, leaves) if integers else leaves
        result = self._call(jax.tree.unflatten(self._tree, leaves))
        return [jnp.asarray(leaf) for leaf in jax.tree.leaves(result) if is_float(leaf)]


def without_rules(f: Flat) -> Flat:
    """f with each op replaced by its `jax.numpy` body, for JAX to differentiate."""

    def open_up(eqn: Eqn, operands: Values) -> Values | None:
        call = call_of(eqn)
        return walker.walk(call.body(), operands, open_up) if call else None

    return tracing.transformed(f, open_up)
