"""The function under check, as a map from flat float arrays to flat float arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from prim.core import jaxprs, walker
from prim.core.jaxprs import Values
from prim.core.op import Op
from prim.core.primitive import call_of
from prim.core.signature import parameter_names

Flat = Callable[[Sequence[Any]], Values]


def is_float(leaf: Any) -> bool:
    if walker.is_array(leaf):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, (float, complex))


class Subject:
    """f and its arguments. Integer inputs, attributes and keyword arguments are held fixed."""

    def __init__(self, f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op = f if isinstance(f, Op) else None
        if isinstance(f, Op):
            self.name, signature = f.name, f._signature
            named = dict(zip(signature.names, signature.bind(tuple(args), kwargs)))
            smooth, fixed = set(f.wrt), set(f.attrs)
            self._call = lambda values: signature.call(f, values)
        else:
            self.name = getattr(f, "__name__", type(f).__name__)
            named = dict(zip(parameter_names(f, len(args)), args))
            smooth, fixed = set(named), set()
            self._call = lambda values: f(*values.values(), **kwargs)
        self._parameters = list(named)
        paths, self._tree = jax.tree.flatten_with_path(list(named.values()))
        self._leaves = [leaf for _, leaf in paths]
        owners = [self._parameters[path[0].idx] for path, _ in paths]
        self._floats = [o in smooth and is_float(leaf) for o, leaf in zip(owners, self._leaves)]
        self._integers = [
            owner not in fixed and walker.is_array(leaf) and not is_float(leaf)
            for owner, leaf in zip(owners, self._leaves)
        ]
        chosen = lambda items, mask: [item for item, keep in zip(items, mask) if keep]
        names = [o + jax.tree_util.keystr(path[1:]) for o, (path, _) in zip(owners, paths)]
        self.names, self.owners = chosen(names, self._floats), chosen(owners, self._floats)
        self.inputs = [np.array(leaf) for leaf in chosen(self._leaves, self._floats)]
        self.integers = chosen(self._leaves, self._integers)

    def __call__(self, inputs: Sequence[Any], integers: Sequence[Any] | None = None) -> Values:
        # JAX remembers the dtype it gave a NumPy array, whatever the float64 setting is later.
        leaves = [x.copy() if isinstance(x, np.ndarray) else x for x in self._leaves]
        leaves = walker.merge(inputs, self._floats, leaves)
        leaves = walker.merge(integers, self._integers, leaves) if integers else leaves
        result = self._call(dict(zip(self._parameters, jax.tree.unflatten(self._tree, leaves))))
        return [jnp.asarray(leaf) for leaf in jax.tree.leaves(result) if is_float(leaf)]


def without_rules(f: Flat) -> Flat:
    """f with each op replaced by its `jax.numpy` body, for JAX to differentiate."""

    def open_up(eqn: JaxprEqn, operands: Values) -> Values | None:
        call = call_of(eqn)
        return walker.walk(call.body(), operands, open_up) if call else None

    return walker.transformed(f, open_up)


def coarsest_step(f: Flat, inputs: Sequence[Any]) -> float:
    """The machine epsilon of the least precise float that f computes from its inputs."""
    jaxpr = jaxprs.inline(jax.make_jaxpr(f)(inputs))
    avals = [var.aval for var in jaxprs.dependents(jaxpr, (True,) * len(inputs))]
    return max(float(jnp.finfo(aval.dtype).eps) for aval in avals if jaxprs.is_inexact(aval))
