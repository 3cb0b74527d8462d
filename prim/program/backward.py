"""Append a backward pass to a program. JAX differentiates; this chooses what, and prunes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.core import jaxprs, templates
from prim.core.jaxprs import Values
from prim.core.op import describe
from prim.core.signature import as_array
from prim.program.integers import through_floats
from prim.program.program import Program, checked


def append_backward(
    p: Program, parameter_list: Iterable[str] | None = None, no_grad_set: Iterable[str] = ()
) -> Program:
    """A Program with p's inputs that returns `(loss, {name: gradient})`. p must return a scalar.

    Args:
        parameter_list: the inputs, or paths into them, to differentiate in. By default, all.
        no_grad_set: those to hold constant. They get None, as do those the loss does not reach.

    >>> import prim
    >>> p = prim.make_program(lambda x, y: prim.square(x), 3.0, 1.0)
    >>> loss, grads = prim.append_backward(p)(3.0, 1.0)
    >>> print(loss, grads["x"], grads["y"])
    9.0 6.0 None
    """
    outs = checked("append_backward", p).jaxpr.out_avals
    if len(outs) != 1 or outs[0].size != 1 or outs[0].dtype.kind == "c":
        raise ValueError(
            f"append_backward: the loss must be one real scalar, but {p.name} returns "
            f"{describe(outs)}. "
            "Reduce it with prim.sum or prim.mean, or use prim.gradients, which takes any outputs."
        )
    by_name = parameter_list is not None
    names = parameter_list if by_name else p._inputs.parameters
    chosen = p._inputs.select("append_backward", "parameter_list", names)
    result = lambda outs, grads: (templates.fill(p._outputs, outs), grads)
    return _backward("append_backward", p, chosen, no_grad_set, [None], by_name, result)


def gradients(
    p: Program, inputs: Iterable[str], target_gradients: Any = None, no_grad_set: Iterable[str] = ()
) -> Program:
    """A Program with p's inputs that returns `{name: gradient}`. It can be differentiated again.

    An integer input gets an integer gradient, through linear ops.

    Args:
        inputs: the names of the inputs, or paths into them, to differentiate in.
        target_gradients: the cotangents of p's outputs, in their structure or as a flat list.
            None, for all or for one, stands for ones.
        no_grad_set: those to hold constant. They get None, as do those no output reaches.

    >>> import prim
    >>> p = prim.make_program(prim.tanh, 0.0)
    >>> prim.gradients(prim.gradients(p, ["x"]), ["x"]).op_names
    ['tanh_double_grad']
    """
    chosen = checked("gradients", p)._inputs.select("gradients", "inputs", inputs)
    seeds = _seeds(p, target_gradients)
    return _backward("gradients", p, chosen, no_grad_set, seeds, True, lambda _, grads: grads)


def _seeds(p: Program, given: Any) -> Values:
    avals, names = p.jaxpr.out_avals, p._output_names()
    places = templates.fill(p._outputs, range(len(avals)), keep_static=False)
    seeds: Values = [None] * len(avals)
    takes = ", ".join(f"{name}: {describe(aval)}" for name, aval in zip(names, avals))
    is_flat = isinstance(given, (list, tuple)) and len(given) == len(avals)
    if is_flat and all(s is None or np.shape(as_array(s)) == a.shape for s, a in zip(given, avals)):
        seeds = list(given)
    elif given is not None:
        if len(avals) == 1 and templates.is_dynamic(given):
            places = 0
        try:
            is_none = lambda place: place is None
            jax.tree.map(
                lambda i, seed: i is None or seeds.__setitem__(i, seed),
                places,
                given,
                is_leaf=is_none,
            )
        except ValueError:
            raise ValueError(
                f"gradients: target_gradients does not mirror the outputs, which are {takes}."
            ) from None
    seeds = list(map(as_array, seeds))
    for name, seed, aval in zip(names, seeds, avals):
        if seed is not None and np.shape(seed) != aval.shape:
            raise ValueError(
                f"gradients: target_gradients has shape {np.shape(seed)} for {name}. "
                f"The outputs are {takes}."
            )
    return seeds


def _backward(
    function: str,
    p: Program,
    chosen: dict[str, Any],
    no_grad_set: Any,
    seeds: Sequence[Any],
    with_integers: bool,
    result: Callable[[Values, dict[str, Any]], Any],
) -> Program:
    avals = p.jaxpr.in_avals
    held = set(
        jax.tree.leaves(list(p._inputs.select(function, "no_grad_set", no_grad_set).values()))
    )
    wanted = set(jax.tree.leaves(list(chosen.values()))) - held
    is_integer = [
        i in wanted and with_integers and jnp.issubdtype(a.dtype, jnp.integer)
        for i, a in enumerate(avals)
    ]
    live = tuple(
        is_integer[i] or (i in wanted and jaxprs.is_inexact(a)) for i, a in enumerate(avals)
    )
    count = len(seeds)

    def differentiate(*xs: Any) -> Values:
        def forward(*some: Any) -> tuple[Values, Values]:
            moved = jaxprs.spread(some, live)
            args = [
                x if m is None or integer else m for x, m, integer in zip(xs, moved, is_integer)
            ]
            outs, floats = through_floats(p.jaxpr, args, jaxprs.masked(moved, is_integer))
            return floats, outs

        start = [jnp.astype(x, float) if integer else x for x, integer in zip(xs, is_integer)]
        floats, pullback, outs = jax.vjp(
            forward, *jaxprs.compact(jaxprs.masked(start, live)), has_aux=True
        )
        seed = lambda y, s: (
            y if y is None else jnp.ones_like(y) if s is None else jnp.asarray(s, y.dtype)
        )
        return [*outs, *jaxprs.spread(pullback(list(map(seed, floats, seeds))), live)]

    with p._settings.entered():
        traced = jaxprs.trace(differentiate, avals).without_zeros(first=count)

    def run(*xs: Any) -> Any:
        values = traced(*xs)
        cast = lambda g, aval, integer: (
            jnp.round(g).astype(aval.dtype) if integer and g is not None else g
        )
        grads = list(map(cast, values[count:], avals, is_integer))
        trees = {name: jax.tree.map(grads.__getitem__, places) for name, places in chosen.items()}
        return result(
            values[:count], {n: t if jax.tree.leaves(t) else None for n, t in trees.items()}
        )

    return Program._trace(f"{p.name}_grad", p._inputs, avals, run, p._settings)
