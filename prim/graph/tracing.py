"""Turn functions into jaxprs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from prim.graph import jaxprs, walker
from prim.graph.dataflow import zero_test
from prim.graph.types import Aval, Flat, Jaxpr, Mask, PyTree, Value, Values
from prim.graph.values import compact, masked, merge, narrowed, present, selected, spread

Builder = Callable[[Sequence[Value]], PyTree]  # a jaxpr's results -> the function's


def is_array(leaf: object) -> bool:
    """Whether a leaf is an array or a NumPy scalar. A Python number is neither."""
    return isinstance(leaf, (jax.Array, np.ndarray, np.number, np.bool_))


@dataclass(frozen=True, eq=False)
class Traced:
    """A function of flat values, traced once. Its absent inputs and outputs are None."""

    jaxpr: Jaxpr
    inputs: Mask
    outputs: Mask

    def __call__(self, *args: Value) -> Values:
        return spread(jaxprs.evaluate(self.jaxpr, selected(args, self.inputs)), self.outputs)

    def without_zeros(self, first: int = 0) -> "Traced":
        """The same function, with None for each output from `first` on that is filled with 0."""
        is_zero = zero_test(self.jaxpr)
        nonzero = tuple(i < first or not is_zero(a) for i, a in enumerate(self.jaxpr.outvars))
        if all(nonzero):
            return self
        outputs = narrowed(self.outputs, nonzero)
        return Traced(jaxprs.dce(self.jaxpr, nonzero), self.inputs, outputs)


def trace(f: Flat, avals: Sequence[Aval | None]) -> Traced:
    """Trace f to a flat jaxpr with no dead code."""
    inputs, outputs = present(avals), list[bool]()

    def traced(*args: Value) -> Values:
        results = f(*spread(args, inputs))
        outputs.extend(present(results))
        return compact(results)

    jaxpr = jax.make_jaxpr(traced)(*compact(avals))
    return Traced(walker.inline(jaxpr), inputs, tuple(outputs))


def retraced(jaxpr: Jaxpr, handler: walker.Handler) -> Jaxpr:
    return trace(lambda *xs: walker.walk(jaxpr, xs, handler), jaxpr.in_avals).jaxpr


def stage(
    f: Callable[..., PyTree],
    args: Sequence[object],
    kwargs: dict[str, object],
    is_traced: Callable[[object], bool] = is_array,
) -> tuple[Jaxpr, Values, Builder]:
    """Trace f in the arrays among its arguments: (the jaxpr, those arrays, a result builder).

    Other leaves of the arguments and of the result, Python numbers included, stay as they are.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    traced = tuple(map(is_traced, leaves))
    arrays, leaves = selected(leaves, traced), masked(leaves, [not t for t in traced])
    result: dict[str, PyTree] = {}

    def flat(*arrays: Value) -> Values:
        args, kwargs = jax.tree.unflatten(tree, merge(arrays, traced, leaves))
        outs, result["tree"] = jax.tree.flatten(f(*args, **kwargs))
        result["traced"] = tuple(map(is_array, outs))
        result["static"] = [None if is_array(out) else out for out in outs]
        return list(filter(is_array, outs))

    def build(outs: Sequence[Value]) -> PyTree:
        return jax.tree.unflatten(result["tree"], merge(outs, result["traced"], result["static"]))

    return jax.make_jaxpr(flat)(*arrays), arrays, build


def transformed(f: Callable[..., PyTree], handler: walker.Handler) -> Callable[..., PyTree]:
    """f, with every equation offered to the handler."""

    def run(*args: object, **kwargs: object) -> PyTree:
        jaxpr, arrays, build = stage(f, args, kwargs)
        return build(walker.walk(jaxpr, arrays, handler))

    return run
