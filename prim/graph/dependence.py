"""Which entries of an equation's operands some chosen entries of its results depend on.

The choice is made while the program runs.
"""

import operator
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph import autodiff, bodies, jaxprs, walker
from prim.graph.batch_axes import BatchAxes, batch_axes_of, has_own_rule, is_entrywise
from prim.graph.calls import call_of
from prim.graph.dataflow import shape_of, variables
from prim.graph.environment import Environment
from prim.graph.equations import traits_of
from prim.graph.linearity import data_places
from prim.graph.traits import Form, Layout
from prim.graph.types import Array, Aval, Eqn, Jaxpr, Reader, Shape, Value, Values, Var
from prim.graph.values import compact, selected

Entries: TypeAlias = Any  # a boolean array, or None for no entry


def either(several: Iterable[Entries]) -> Entries:
    found = compact(several)
    return reduce(operator.or_, found) if found else None


def along_batch_axes(entries: Array, batch_axes: BatchAxes, shape: Shape) -> Array:
    """The entries of an operand of this shape that agree with a chosen entry on the batch axes."""
    theirs = dict(batch_axes)
    mixed = tuple(b for b, n in enumerate(entries.shape) if b not in theirs)
    if (
        entries.shape == shape
        and all(a == b for a, b in batch_axes)
        and len(batch_axes) == sum(n != 1 for n in shape)
    ):
        return entries
    rows, own = entries.any(mixed), [theirs[b] for b in sorted(theirs)]
    return lax.broadcast_in_dim(rows.transpose(np.argsort(own).tolist()), shape, sorted(own))


def needed(eqn: Eqn, i: int, outs: Sequence[Entries], read: Reader) -> Entries:
    """The entries of the i-th operand behind the chosen ones of each result.

    `read` is asked only for indices, and for what a body computes its own indices from.
    """
    if not compact(outs):
        return None
    layout = traits_of(eqn).layout
    if layout in (Layout.MOVES, Layout.WRITES) and i in data_places(eqn):
        return _moved_back(eqn, i, outs, read)
    if layout is Layout.RUNNING:
        chosen = outs[0].astype(np.int8)
        return lax.cummax(chosen, eqn.params["axis"], not eqn.params["reverse"]) > 0
    shape = shape_of(eqn.invars[i])
    if layout is Layout.WINDOW and len(outs) == 1 and i == 0 and 0 not in shape:
        return _in_windows(eqn, outs[0])
    pairs = zip(outs, batch_axes_of(eqn))
    return either(
        along_batch_axes(out, s[i], shape) for out, s in pairs if out is not None and i in s
    )


def needed_inside(eqn: Eqn, outs: Sequence[Entries], read: Reader) -> list[Entries] | None:
    """That for all the operands of an op or a custom rule, from its body and from its rule.

    None if `needed` knows as much.
    """
    is_function = bodies.form_of(eqn) in (Form.CUSTOM, Form.CALL)
    if not is_function or is_entrywise(eqn) or is_by_rows(eqn):
        return None
    xs, smooth = list(map(read, eqn.invars)), autodiff.differentiable(eqn)
    found = _before(bodies.bodies_of(eqn)[0], xs, outs)
    if has_own_rule(eqn):
        rule = autodiff.tangent_map(eqn, smooth)
        args = xs + [autodiff.zeros(aval) for aval in rule.jaxpr.in_avals[len(xs) :]]
        slopes = _before(rule.jaxpr, args, selected(outs, rule.outputs))
        places = [*range(len(xs)), *selected(range(len(xs)), smooth)]
        for i, entries in zip(places, slopes):
            found[i] = either([found[i], entries])
    return found


def _is_trusted(eqn: Eqn) -> bool:
    call = call_of(eqn)
    return bodies.is_group(eqn) or (call is not None and not has_own_rule(eqn))


@bodies.once_for_each_body
def is_by_rows(eqn: Eqn) -> bool:
    """Whether an op's or a custom rule's batch axes are all that can be known of its dependence."""
    if eqn.primitive is lax.linear_solve_p:
        return True
    try:
        body = walker.splice(bodies.bodies_of(eqn)[0], _is_trusted)
        if has_own_rule(eqn):
            autodiff.tangent_map(eqn, autodiff.differentiable(eqn))
    except Exception:  # a user's rule may raise anything, and JAX cannot transpose every one
        return True
    keeps_axes = (lax.broadcast_in_dim_p, lax.squeeze_p, lax.transpose_p)
    is_simple = lambda e: e.primitive in keeps_axes or traits_of(e).layout in _BY_ROWS
    return bool(eqn.effects) or all(map(is_simple, body.eqns))


_BY_ROWS = (Layout.ENTRYWISE, Layout.ROWS, Layout.BODY)


def _before(jaxpr: Jaxpr, args: Values, outs: Sequence[Entries]) -> list[Entries]:
    jaxpr = walker.splice(jaxpr, _is_trusted)
    read, found = Environment(jaxpr, args).frozen, dict[Var, Entries]()

    def add(atom: Value, entries: Entries) -> None:
        for var in variables([atom]):
            found[var] = either([found.get(var), entries])

    for atom, entries in zip(jaxpr.outvars, outs):
        add(atom, entries)
    for eqn in reversed(jaxpr.eqns):
        for i, atom in enumerate(eqn.invars):
            if variables([atom]):
                add(atom, needed(eqn, i, list(map(found.get, eqn.outvars)), read))
    return list(map(found.get, jaxpr.invars))


def moved_on(eqn: Eqn, chosen: Sequence[Entries], read: Reader) -> list[Array]:
    """For a move: the entries of its results that are copies of its operands' chosen entries."""
    data = data_places(eqn)
    none = lambda atom: _counts(atom.aval) != 0
    xs = [
        read(atom) if i not in data else none(atom) if entries is None else entries
        for i, (atom, entries) in enumerate(zip(eqn.invars, chosen))
    ]
    return jaxprs.bind(_filling_with(False, eqn), xs)


def _filling_with(value: object, eqn: Eqn) -> Eqn:
    return eqn.replace(params=eqn.params | dict.fromkeys({"fill_value"} & set(eqn.params), value))


def _counts(aval: Aval) -> Array:
    return autodiff.zeros(aval.update(dtype=np.dtype(np.float32), weak_type=False))


def _transposed(linear: Value, x: Array, outs: Values) -> Array:
    """Entries move forwards as choices move backwards."""
    ys, pullback = jax.vjp(linear, x)
    seeds = [
        jnp.zeros_like(y) + (0 if out is None else out.astype(y.dtype)) for y, out in zip(ys, outs)
    ]
    return pullback(seeds)[0] != 0


def _moved_back(eqn: Eqn, i: int, outs: Sequence[Entries], read: Reader) -> Entries:
    data, primitive, params = data_places(eqn), eqn.primitive, eqn.params
    if traits_of(eqn).layout is Layout.WRITES:
        if i == 0 and primitive is not lax.scatter_p:
            return outs[0]
        write = lax.scatter if primitive is lax.scatter_p else lax.scatter_add
        run = lambda xs: [
            write(xs[0], xs[1], xs[2], params["dimension_numbers"], mode=params["mode"])
        ]
    else:
        run = partial(jaxprs.bind, _filling_with(0, eqn))
    xs = [_counts(atom.aval) if j in data else read(atom) for j, atom in enumerate(eqn.invars)]
    return _transposed(lambda x: run([*xs[:i], x, *xs[i + 1 :]]), xs[i], list(outs))


def _in_windows(eqn: Eqn, out: Array) -> Array:
    params, shape = eqn.params, eqn.invars[0].aval.shape
    if eqn.primitive is not lax.conv_general_dilated_p:
        names = "window_dimensions window_strides padding base_dilation window_dilation".split()
        pool = lambda x: [lax.reduce_window(x, np.float32(0), lax.add, *map(params.get, names))]
        return _transposed(pool, _counts(eqn.invars[0].aval), [out])
    image, kernel, result = params["dimension_numbers"]
    if params["batch_group_count"] != 1:
        return jnp.broadcast_to(out.any(), shape)
    # One feature stands for all.
    narrow = lambda atom, axes: [1 if a in axes else n for a, n in enumerate(atom.aval.shape)]
    ones = jnp.ones(narrow(eqn.invars[1], kernel[:2]), np.float32)
    names = "window_strides padding lhs_dilation rhs_dilation dimension_numbers".split()
    convolve = lambda x: [lax.conv_general_dilated(x, ones, **{k: params[k] for k in names})]
    x = jnp.zeros_like(_counts(eqn.invars[0].aval).sum(image[1], keepdims=True))
    return jnp.broadcast_to(_transposed(convolve, x, [out.any(result[1], keepdims=True)]), shape)
