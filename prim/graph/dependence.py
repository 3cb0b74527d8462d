"""Which entries of an equation's operands some chosen entries of its results depend on.

A choice is a boolean array that broadcasts to its value. It stays in NumPy for as long as it
depends on constants alone.
"""

import itertools
import operator
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph import autodiff, bodies, index_maps, jaxprs, walker
from prim.graph.batch_axes import batch_axes_of, has_own_rule, is_entrywise
from prim.graph.calls import call_of
from prim.graph.dataflow import shape_of, variables
from prim.graph.environment import Environment
from prim.graph.equations import traits_of
from prim.graph.index_maps import narrowest, numpy_for
from prim.graph.linearity import data_places
from prim.graph.traits import Form, Layout
from prim.graph.types import Array, Aval, Eqn, Jaxpr, Reader, Value, Values, Var
from prim.graph.values import compact, selected

Entries: TypeAlias = Any  # a boolean array, or None for no entry


def either(several: Iterable[Entries]) -> Entries:
    found = {id(entries): entries for entries in compact(several)}
    return reduce(operator.or_, found.values()) if found else None


def is_case(predicate: Value, case: int) -> Entries:
    """Where a `select_n` takes this case."""
    predicate = narrowest(predicate) if isinstance(predicate, np.ndarray) else predicate
    if predicate.dtype == bool:
        return predicate if case else ~predicate
    return predicate == case


def with_rank(entries: Entries, rank: int) -> Entries:
    missing = rank - np.ndim(entries)
    return numpy_for(entries).asarray(entries)[(None,) * missing] if missing else entries


def along_batch_axes(entries: Entries, pairs: Iterable[tuple[int, int]], rank: int) -> Entries:
    """The entries of another value that agree with a chosen entry on these pairs of axes."""
    if not np.ndim(entries):
        return entries
    theirs = {b: a for b, a in pairs if entries.shape[b] != 1}
    if mixed := tuple(b for b, n in enumerate(entries.shape) if b not in theirs and n != 1):
        entries = entries.any(mixed, keepdims=True)
    return placed(entries, theirs, rank)


def placed(x: Value, to: dict[int, int], rank: int) -> Value:
    """With its axes at these places. Any others have size 1."""
    sizes = {b: x.shape[a] for a, b in to.items()}
    x = numpy_for(x).moveaxis(x, sorted(to, key=to.__getitem__), sorted(to))
    return x.reshape([sizes.get(b, 1) for b in range(rank)])


def needed(eqn: Eqn, i: int, outs: Sequence[Entries], read: Reader) -> Entries:
    """The entries of the i-th operand behind the chosen ones of each result.

    `read` is asked only for indices, and for what a body computes its own indices from.
    """
    if not compact(outs):
        return None
    layout, shape = traits_of(eqn).layout, shape_of(eqn.invars[i])
    outs = [o if o is None else with_rank(o, v.aval.ndim) for o, v in zip(outs, eqn.outvars)]
    if layout in (Layout.MOVES, Layout.WRITES) and i in data_places(eqn):
        return _moved_back(eqn, i, outs, read)
    if layout is Layout.RUNNING:
        xp, axis = numpy_for(outs[0]), eqn.params["axis"]
        turn = xp.asarray if eqn.params["reverse"] else partial(xp.flip, axis=axis)
        return turn(turn(outs[0]).cumsum(axis, np.int32) > 0)
    if layout is Layout.WINDOW and len(outs) == 1 and i == 0 and 0 not in shape:
        return _in_windows(eqn, outs[0])
    pairs = [(out, s[i]) for out, s in zip(outs, batch_axes_of(eqn)) if out is not None and i in s]
    return either(along_batch_axes(out, axes, len(shape)) for out, axes in pairs)


def has_inside(eqn: Eqn) -> bool:
    """Whether `needed_inside` knows more of it than `needed` does."""
    is_function = bodies.form_of(eqn) in (Form.CUSTOM, Form.CALL)
    return is_function and not is_entrywise(eqn) and not is_by_rows(eqn)


def needed_inside(eqn: Eqn, outs: Sequence[Entries], read: Reader) -> list[Entries]:
    """That for all the operands of an op or a custom rule, from its body and from its rule."""
    xs, floats = list(map(read, eqn.invars)), autodiff.differentiable(eqn)
    found = _before(bodies.bodies_of(eqn)[0], xs, outs)
    if has_own_rule(eqn):
        rule = autodiff.tangent_map(eqn, floats)
        args = xs + [autodiff.zeros(aval) for aval in rule.jaxpr.in_avals[len(xs) :]]
        slopes = _before(rule.jaxpr, args, selected(outs, rule.outputs))
        places = [*range(len(xs)), *selected(range(len(xs)), floats)]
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


def moved_on(eqn: Eqn, chosen: Sequence[Entries], read: Reader) -> list[Entries]:
    """For a move: the entries of its results that are copies of its operands' chosen entries."""
    data = data_places(eqn)
    xs = [
        read(atom) if i not in data else np.False_ if entries is None else entries
        for i, (atom, entries) in enumerate(zip(eqn.invars, chosen))
    ]
    if eqn.primitive is lax.broadcast_in_dim_p:
        pairs = enumerate(eqn.params["broadcast_dimensions"])
        entries = with_rank(xs[0], eqn.invars[0].aval.ndim)
        return [along_batch_axes(entries, pairs, eqn.outvars[0].aval.ndim)]
    if numpy_for(*xs) is np and index_maps.has_plain_shapes(eqn):
        rows = [with_rank(xs[i], eqn.invars[i].aval.ndim + 1) for i in data]
        return [narrowest(y[0]) for y in index_maps.moved(eqn, rows, read, False)]
    whole = lambda i, x: (_counts(eqn.invars[i].aval) != 0) | x if i in data else x
    return jaxprs.bind(_filling_with(False, eqn), list(itertools.starmap(whole, enumerate(xs))))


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
    if i or eqn.primitive is lax.gather_p:  # one of JAX's two modes reads the edge
        eqn = index_maps.with_mode(eqn, clips=True)
    data, primitive, params = data_places(eqn), eqn.primitive, eqn.params
    is_write = traits_of(eqn).layout is Layout.WRITES
    if is_write and i == 0 and primitive is not lax.scatter_p:
        return outs[0]
    indices = [read(atom) for j, atom in enumerate(eqn.invars) if j not in data]
    if numpy_for(*outs, *indices) is np and index_maps.has_plain_shapes(eqn):
        if is_write:
            return _before_a_write(eqn, i, outs[0], read)
        chosen = ((r, out) for r, out in enumerate(outs) if out is not None)
        return either(_before_a_move(eqn, i, r, out, read) for r, out in chosen)
    if is_write:
        write = lax.scatter if primitive is lax.scatter_p else lax.scatter_add
        run = lambda xs: [
            write(xs[0], xs[1], xs[2], params["dimension_numbers"], mode=params["mode"])
        ]
    else:
        run = partial(jaxprs.bind, _filling_with(0, eqn))
    xs = [_counts(atom.aval) if j in data else read(atom) for j, atom in enumerate(eqn.invars)]
    return _transposed(lambda x: run([*xs[:i], x, *xs[i + 1 :]]), xs[i], list(outs))


def _before_a_move(eqn: Eqn, i: int, result: int, out: np.ndarray, read: Reader) -> np.ndarray:
    coordinates, valid = index_maps.origins(eqn, i, read, result)
    chosen, rank = out & valid, eqn.outvars[result].aval.ndim
    varies = lambda array, b: bool(np.ndim(array)) and np.shape(array)[b - rank] != 1
    pairs = batch_axes_of(eqn)[result][i]
    whole = {a for b, a in pairs if sum(varies(c, b) for c in (*coordinates, chosen)) == 1}
    seen = np.zeros([1 if a in whole else n for a, n in enumerate(shape_of(eqn.invars[i]))], bool)
    index = [np.int32(0) if a in whole else c for a, c in enumerate(coordinates)]
    chosen, *at = np.broadcast_arrays(chosen, *index)
    seen[tuple(c[chosen] for c in at)] = chosen.any()
    return narrowest(seen)


def _before_a_write(eqn: Eqn, i: int, out: np.ndarray, read: Reader) -> np.ndarray:
    coordinates, valid = index_maps.targets(eqn, read)
    if i:
        return out[*(c if n != 1 else 0 for c, n in zip(coordinates, out.shape))] & valid
    kept = np.ones(shape_of(eqn.invars[0]), bool)
    valid, *at = np.broadcast_arrays(valid, *coordinates)
    kept[tuple(c[valid] for c in at)] = not valid.any()
    return out & narrowest(kept)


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
