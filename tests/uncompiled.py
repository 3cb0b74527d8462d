"""Run a traced function in NumPy. On tiny arrays, compiling takes longer than all else together."""

import itertools
import operator
from functools import lru_cache, partial

import jax
import numpy as np
from jax.extend.core import Literal
from jax.lax import GatherScatterMode as Mode
from scipy import special

from prim.graph import bodies, jaxprs
from prim.graph.calls import call_of


def _broadcast_in_dim(x, *, shape, broadcast_dimensions, **_):
    if not x.ndim:
        return np.full(shape, x)
    sizes = dict(zip(broadcast_dimensions, x.shape))
    order = np.argsort(broadcast_dimensions)
    x = x.transpose(order).reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    return np.broadcast_to(x, shape)


def _dot_general(x, y, *, dimension_numbers, preferred_element_type, **_):
    x = x.astype(np.result_type(x, preferred_element_type or x))
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    shared = dict(zip((*y_summed, *y_batch), (*x_summed, *x_batch)))
    left, right = range(x.ndim), [shared.get(a, x.ndim + a) for a in range(y.ndim)]
    free = [a for a in (*left, *right) if a not in shared.values()]
    return np.einsum(x, list(left), y, right, [*x_batch, *free])


def _pad(x, value, *, padding_config):
    for axis, (low, high, gap) in enumerate(padding_config):
        x, places = np.moveaxis(x, axis, 0), low + (gap + 1) * np.arange(x.shape[axis])
        size = low + high + len(x) + gap * max(len(x) - 1, 0)
        out, kept = np.full((size, *x.shape[1:]), value), (places >= 0) & (places < size)
        out[places[kept]] = x[kept]
        x = np.moveaxis(out, 0, axis)
    return x


def _slice(x, *, start_indices, limit_indices, strides):
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _places(shape, indices, moved, numbers, clamps):
    """Of the entries that a gather or a scatter moves: which count, and their coordinates."""
    windows, collapsed, indexed, batch, index_batch = numbers
    grid, at, extents = np.indices(moved), np.zeros((len(shape), *moved), int), [1] * len(shape)
    rows, counts = [c for b, c in enumerate(grid) if b not in windows], np.ones(moved, bool)
    for axis, b in zip([a for a in range(len(shape)) if a not in (*collapsed, *batch)], windows):
        at[axis], extents[axis] = grid[b], moved[b]
    for axis, b in zip(batch, index_batch):
        at[axis] = rows[b]
    for k, axis in enumerate(indexed):
        start = indices[(*rows, k)].astype(float)  # which no unsigned type wraps around in
        inside = np.clip(start, 0, shape[axis] - extents[axis])
        at[axis] += inside.astype(int)
        counts &= (start == inside) | clamps
    return counts, at


def _gather(x, indices, *, shape, dimension_numbers, mode, fill_value, **_):
    counts, at = _places(x.shape, indices, shape, dimension_numbers, mode != Mode.FILL_OR_DROP)
    return np.where(counts, x[tuple(at)], 0 if fill_value is None else fill_value)


def _scatter(write, x, indices, updates, *, dimension_numbers, mode, **_):
    counts, at = _places(x.shape, indices, updates.shape, dimension_numbers, mode == Mode.CLIP)
    write(out := x.copy(), tuple(at[:, counts]), updates[counts])
    return out


def _while(*xs, cond_jaxpr, body_jaxpr, cond_nconsts, body_nconsts):
    split = cond_nconsts + body_nconsts
    tested, used, carry = xs[:cond_nconsts], xs[cond_nconsts:split], xs[split:]
    for _ in range(100_000):
        if not (going := _program(cond_jaxpr)([*tested, *carry])[0]).any():  # one for each example
            return carry
        pairs = zip(_program(body_jaxpr)([*used, *carry]), carry)
        carry = [np.where(going.T, new.T, old.T).T for new, old in pairs]
    raise TimeoutError("a while_loop does not end")


def _scan(eqn, xs):
    (constants, carry, sequences), outs = bodies.loop_parts(eqn, list(xs)), []
    turn = -1 if eqn.params["reverse"] else 1
    for k in range(eqn.params["length"])[::turn]:
        found = _program(eqn.params["jaxpr"])([*constants, *carry, *(x[k] for x in sequences)])
        carry, outs = found[: len(carry)], [*outs, found[len(carry) :]]
    return [*carry, *(np.stack(ys[::turn]) for ys in zip(*outs))]


def _convert(x, *, new_dtype, **_):
    return x if np.issubdtype(new_dtype, np.complexfloating) else x.real


_ENTRYWISE = {
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "is_finite": np.isfinite,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "complex": lambda x, y: x + 1j * y,
    "stop_gradient": lambda x: x,
    "erf": special.erf,
    "erfc": special.erfc,
    "erf_inv": special.erfinv,
    "lgamma": special.gammaln,
    "digamma": special.digamma,
    "polygamma": special.polygamma,
    "igamma": special.gammainc,
    "igammac": special.gammaincc,
    "bessel_i0e": special.i0e,
    "bessel_i1e": special.i1e,
    "select_n": lambda which, *xs: np.where(which, *xs[::-1]) if len(xs) == 2 else which.choose(xs),
} | {
    name: getattr(np, name)
    for name in "add abs sign floor ceil square sqrt pow exp expm1 log log1p sin cos tan sinh cosh "
    "tanh asin acos atan atan2 asinh acosh atanh real imag conj".split()
}
_REDUCTIONS = {"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min}
_REDUCTIONS |= {"and": np.all, "or": np.any}
_RULES = {
    **_ENTRYWISE,
    **{
        f"reduce_{name}": lambda x, f=f, *, axes, **_: f(x, axes) for name, f in _REDUCTIONS.items()
    },
    "integer_pow": lambda x, y: x**y,
    "convert_element_type": _convert,
    "bitcast_convert_type": lambda x, new_dtype: x.view(new_dtype),
    "broadcast_in_dim": _broadcast_in_dim,
    "dot_general": _dot_general,
    "pad": _pad,
    "slice": _slice,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "gather": _gather,
    "scatter": partial(_scatter, operator.setitem),
    "scatter-add": partial(_scatter, np.add.at),
    "scatter-max": partial(_scatter, np.maximum.at),
    "cond": lambda which, *xs, branches, **_: _program(branches[which])(xs),
    "while": _while,
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
}
_BODIES = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def _step(eqn):
    """The equation as a function from its operands to the list of its results."""
    name, params, call = eqn.primitive.name, eqn.params, call_of(eqn)
    if call or name in _BODIES:
        return _program(call.body() if call else params[_BODIES[name]])
    if name == "scan" and eqn.params["length"]:
        return partial(_scan, eqn)
    if name in ("remat2", "custom_vjp_call", "custom_linear_solve", "closed_call"):
        return _program(bodies.bodies_of(eqn)[0])
    is_of_integers = name in ("div", "pow") and eqn.outvars[0].aval.dtype.kind in "iu"
    is_applied = name == "scatter" and params["update_jaxpr"] is not None
    if (
        name not in _RULES
        or is_of_integers
        or is_applied
        or not all(_is_numpy(atom.aval) for atom in eqn.invars)
    ):
        return partial(jaxprs.bind, eqn)  # JAX compiles this one primitive, once for each shape
    shape = {"shape": eqn.outvars[0].aval.shape} if name == "gather" else {}
    rule = _ENTRYWISE.get(name) or partial(_RULES[name], **params, **shape)
    return (lambda xs: rule(*xs)) if eqn.primitive.multiple_results else lambda xs: [rule(*xs)]


def _is_numpy(aval):
    """Random keys and bfloat16 are not."""
    return isinstance(aval.dtype, np.dtype) and aval.dtype.kind in "biufc"


def _typed(x, aval):
    return np.asarray(x, aval.dtype) if isinstance(aval.dtype, np.dtype) else x


@lru_cache(maxsize=1024)
def _program(jaxpr):
    """The jaxpr as a function from the list of its inputs to that of its outputs."""
    known = {id(var): _typed(x, var.aval) for var, x in zip(jaxpr.constvars, jaxpr.consts)}
    for atom in itertools.chain(jaxpr.outvars, *(eqn.invars for eqn in jaxpr.eqns)):
        if isinstance(atom, Literal):
            known[id(atom)] = _typed(atom.val, atom.aval)
    steps = [(_step(eqn), list(map(id, eqn.invars)), eqn.outvars) for eqn in jaxpr.eqns]

    def run(args):
        values = known | {id(var): _typed(x, var.aval) for var, x in zip(jaxpr.invars, args)}
        for step, operands, results in steps:
            for var, out in zip(results, step([values[key] for key in operands])):
                values[id(var)] = _typed(out, var.aval)
        return [values[id(atom)] for atom in jaxpr.outvars]

    return run


def uncompiled(f):
    """In the place of `jax.jit(f)`: the same trace, with NumPy's rounding."""
    traces = {}

    def run(*args):
        leaves, tree = jax.tree.flatten(args)
        if (key := (tree, *map(jax.typeof, leaves))) not in traces:
            traces[key] = jax.make_jaxpr(f, return_shape=True)(*args)
        jaxpr, shapes = traces[key]
        with np.errstate(all="ignore"):
            return jax.tree.unflatten(jax.tree.structure(shapes), _program(jaxpr)(leaves))

    return run
