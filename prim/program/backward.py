"""Append a backward pass to a program. JAX differentiates; this chooses what, and prunes."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.core import templates
from prim.core.errors import describe
from prim.core.signature import as_array
from prim.graph import tracing
from prim.graph.dataflow import is_inexact
from prim.graph.types import Aval, Jaxpr, Mask, Values
from prim.graph.values import merge, selected, spread
from prim.program.integers import through_floats
from prim.program.program import Frame, Program, frame_of, traced_program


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
    frame, outs = frame_of("append_backward", p), p.jaxpr.out_avals
    if len(outs) != 1 or outs[0].size != 1 or outs[0].dtype.kind == "c":
        raise ValueError(
            f"append_backward: the loss must be one real scalar, but {p.name} returns "
            f"{describe(outs)}. "
            "Reduce it with prim.sum or prim.mean, or use prim.gradients, which takes any outputs."
        )
    by_name = parameter_list is not None
    names = parameter_list if by_name else frame.inputs.parameters
    select = partial(frame.inputs.select, "append_backward")
    chosen, held = select("parameter_list", names), select("no_grad_set", no_grad_set)
    backward = _backward(p.jaxpr, frame, chosen, held, [None], with_integers=by_name)
    return traced_program(
        f"{p.name}_grad", frame.inputs, p.jaxpr.in_avals, backward, frame.settings
    )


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
    frame = frame_of("gradients", p)
    select = partial(frame.inputs.select, "gradients")
    chosen, held = select("inputs", inputs), select("no_grad_set", no_grad_set)
    seeds = _seeds(frame, p.jaxpr.out_avals, target_gradients)
    backward = _backward(p.jaxpr, frame, chosen, held, seeds, with_integers=True)
    grads = lambda *xs: backward(*xs)[1]
    return traced_program(f"{p.name}_grad", frame.inputs, p.jaxpr.in_avals, grads, frame.settings)


def _seeds(frame: Frame, avals: Sequence[Aval], given: Any) -> Values:
    """A cotangent for each output array, or None for ones."""
    takes = ", ".join(f"{name}: {describe(aval)}" for name, aval in zip(frame.output_names, avals))
    fits = lambda seed, aval: seed is None or np.shape(as_array(seed)) == aval.shape
    is_flat = isinstance(given, (list, tuple)) and len(given) == len(avals)
    seeds: Values = [None] * len(avals)

    def put(place: int | None, seed: Any) -> None:
        if place is not None:
            seeds[place] = seed

    if is_flat and all(map(fits, given, avals)):
        seeds = list(given)
    elif len(avals) == 1 and templates.is_dynamic(given):
        seeds = [given]
    elif given is not None:
        try:
            jax.tree.map(put, frame.output_places, given, is_leaf=lambda place: place is None)
        except ValueError:
            raise ValueError(
                f"gradients: target_gradients does not mirror the outputs, which are {takes}."
            ) from None
    for name, seed, aval in zip(frame.output_names, seeds, avals):
        if not fits(seed, aval):
            raise ValueError(
                f"gradients: target_gradients has shape {np.shape(as_array(seed))} for {name}. "
                f"The outputs are {takes}."
            )
    return list(map(as_array, seeds))


def _backward(
    jaxpr: Jaxpr,
    frame: Frame,
    chosen: dict[str, Any],
    held: dict[str, Any],
    seeds: Values,
    with_integers: bool,
) -> Callable[..., tuple[Any, dict[str, Any]]]:
    """The flat inputs -> (outputs, {name: gradient}). `chosen` and `held` are `Inputs.select`'s."""
    avals, count = jaxpr.in_avals, len(seeds)
    places = set(jax.tree.leaves(chosen)) - set(jax.tree.leaves(held))
    wanted = [(i in places, aval) for i, aval in enumerate(avals)]
    floats = tuple(is_wanted and is_inexact(aval) for is_wanted, aval in wanted)
    integers = tuple(
        is_wanted and with_integers and jnp.issubdtype(aval.dtype, jnp.integer)
        for is_wanted, aval in wanted
    )
    with frame.settings.entered():
        differentiate = partial(_pull_back, jaxpr, floats, integers, seeds)
        traced = tracing.trace(differentiate, avals).without_zeros(first=count)

    def run(*xs: Any) -> tuple[Any, dict[str, Any]]:
        values = traced(*xs)
        grads = values[count:]
        for i, aval in enumerate(avals):
            if integers[i] and grads[i] is not None:
                grads[i] = jnp.round(grads[i]).astype(aval.dtype)
        trees = {name: jax.tree.map(grads.__getitem__, tree) for name, tree in chosen.items()}
        trees = {name: tree if jax.tree.leaves(tree) else None for name, tree in trees.items()}
        return templates.fill(frame.outputs, values[:count]), trees

    return run


def _pull_back(jaxpr: Jaxpr, floats: Mask, integers: Mask, seeds: Values, *xs: Any) -> Values:
    """The outputs, then the gradients of the chosen floats and of the chosen integers' twins."""

    def forward(some: Values, twins: Values) -> tuple[Values, Values]:
        return through_floats(jaxpr, merge(some, floats, xs), spread(twins, integers))[::-1]

    def cotangent(y: Any, seed: Any) -> Any:
        if y is None:
            return None
        return jnp.ones_like(y) if seed is None else jnp.asarray(seed, y.dtype)

    twins = [jnp.astype(x, float) for x in selected(xs, integers)]
    ys, pullback, outs = jax.vjp(forward, selected(xs, floats), twins, has_aux=True)
    of_floats, of_twins = pullback(list(map(cotangent, ys, seeds)))
    return [*outs, *merge(of_twins, integers, spread(of_floats, floats))]
