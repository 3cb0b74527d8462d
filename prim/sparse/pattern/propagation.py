"""Which inputs each entry of a linear map's results depends on. It makes no program.

The jaxpr is run on the numbers of sets of inputs, with size 1 along the axes that they do not vary
along. Only its values matter, so every rule is inlined. An entry depends on all that its value
comes from, through integers, indices and tests too: `ldexp` passes a float on as its bits.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from jax import lax

from prim.graph import bodies, compat, index_maps, jaxprs, walker
from prim.graph.axes import factors_of
from prim.graph.batch_axes import batch_axes_of
from prim.graph.constants import Constants
from prim.graph.dataflow import is_inexact, shape_of
from prim.graph.dependence import is_case, placed, with_rank
from prim.graph.index_maps import narrowest
from prim.graph.linearity import data_places
from prim.graph.traits import OPAQUE, Calculus, Form, Layout, Selects, primitive_traits
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Shape, Value, Var
from prim.graph.values import merge, selected
from prim.sparse import limits
from prim.sparse.lowering import windows
from prim.sparse.lowering.foreign import implementation_of
from prim.sparse.lowering.zeros import Zeros
from prim.sparse.pattern.sets import CONSTANT, ZERO, Sets

_MOST_STEPS = 100_000  # equations run for one loop. After that it is taken whole.
_STEPS_BY_THEMSELVES = 4  # of a scan, which may settle in them, before one stands for the rest
_MOST_ROUNDS = 32  # of a `while` whose steps are not known
_MOST_TERMS = 2**25  # of a matrix product whose zeros are followed one by one

UNUSED = ZERO - 2  # as a seed: an entry that is no input

_INLINED = (Form.GROUP, Form.CUSTOM, Form.CALL, Form.CHECKPOINT, Form.WRAPPER)
_KEEP_ZERO = (lax.stop_gradient_p, lax.abs_p, lax.square_p, lax.sqrt_p, lax.sin_p, lax.tanh_p)
_NONE, _ANY = np.array(ZERO, np.int32), np.array(CONSTANT, np.int32)

SetArrays = list[np.ndarray]


class Entries(NamedTuple):
    sets: np.ndarray
    value: Value = None  # the value itself, if it is of integers or booleans and is constant


class _TooLong(Exception):
    pass


class Pattern:
    """
    Attributes:
        widest: the equation that first made the largest set.
        opaque: those whose entries could not be followed.
        has_traced_index: whether an index that is not known may have filled it in.
        nonzeros: those of the Jacobians of all the values on the way.
    """

    def __init__(self, inputs: int) -> None:
        self.sets, self.opaque, self.has_traced_index = Sets(inputs), list[Eqn](), False
        self.widest: Eqn | None = None
        self.nonzeros = 0.0
        self._steps, self._limit = 0, math.inf
        self._bodies: dict[Hashable, list[Jaxpr]] = {}

    @property
    def is_loose(self) -> bool:
        return self.has_traced_index or any(map(bodies.form_of, self.opaque))

    def of(self, jaxpr: Jaxpr, seeds: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        """The results' sets, from the number of each entry of the inputs that count."""
        xs = [Entries(_ANY if seed is None else seed.astype(np.int32) + 2) for seed in seeds]
        return [y.sets for y in self._run(_inlined(jaxpr), xs)]

    def _inner(self, eqn: Eqn) -> list[Jaxpr]:
        if (key := jaxprs.Same(eqn)) not in self._bodies:
            found = bodies.bodies_of(eqn) or [windows.as_slices(eqn) or implementation_of(eqn)]
            self._bodies[key] = [_inlined(body) for body in found if body is not None]
        return self._bodies[key]

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._limit:
            raise _TooLong

    def _run(self, jaxpr: Jaxpr, xs: Sequence[Entries]) -> list[Entries]:
        self._count(len(jaxpr.eqns))
        constants = Constants(jaxpr, [x.value for x in xs])
        zeros = Zeros(jaxpr, constants)
        found: dict[Var, np.ndarray] = {var: x.sets for var, x in zip(jaxpr.invars, xs)}

        def sets(atom: Atom) -> np.ndarray:
            if atom not in constants:
                return with_rank(found[atom], len(shape_of(atom)))
            x = constants.narrow(atom, if_cheap=True) if is_inexact(atom.aval) else None
            is_other = _ANY if x is None else narrowest(np.asarray(x != 0)).astype(np.int32)
            return with_rank(is_other, len(shape_of(atom)))

        def is_any(atom: Atom) -> bool:
            if isinstance(atom, Literal):
                return not shape_of(atom) and atom.val != 0
            return found.get(atom) is _ANY

        value = lambda atom: None if is_inexact(atom.aval) else constants.narrow(atom)
        for eqn in jaxpr.eqns:
            if all(var in constants for var in eqn.outvars):
                continue
            is_plain = not bodies.form_of(eqn) and eqn.primitive is not lax.exp_p
            if is_plain and all(map(is_any, eqn.invars)):  # as most of a linear map's equations are
                found.update(dict.fromkeys(eqn.outvars, _ANY))
                continue
            largest = self.sets.largest
            with limits.blaming(eqn, self.widest):
                if bodies.form_of(eqn) in (Form.SCAN, Form.WHILE, Form.COND):
                    ys = self._control(eqn, [Entries(sets(x), value(x)) for x in eqn.invars])
                    constants.learn({var: y.value for var, y in zip(eqn.outvars, ys)})
                    outs = [y.sets for y in ys]
                elif eqn.primitive is lax.exp_p:  # a mask of -inf cuts a softmax
                    x = np.maximum(sets(eqn.invars[0]), CONSTANT)
                    outs = [narrowest(x * ~zeros.underflows(eqn))]
                else:
                    outs = self._of_results(eqn, list(map(sets, eqn.invars)), constants)
            for var, y in zip(eqn.outvars, outs):
                found[var] = y if is_inexact(var.aval) else np.maximum(y, CONSTANT)
                self.nonzeros += y.size and var.aval.size / y.size * self.sets.sizes(y).sum()
            if self.sets.largest > largest and not bodies.form_of(eqn):
                self.widest = eqn
        return [Entries(sets(atom), value(atom)) for atom in jaxpr.outvars]

    def _union(self, xs: Iterable[np.ndarray]) -> np.ndarray:
        return reduce(self.sets.union, xs)

    def _of_results(self, eqn: Eqn, xs: SetArrays, constants: Constants) -> SetArrays:
        row, primitive, read = primitive_traits(eqn), eqn.primitive, constants.value
        if all(x.size == 1 and x.item() == CONSTANT for x in xs):
            return [_ANY] * len(eqn.outvars)
        if not all(var.aval.size for var in eqn.outvars):
            return self._by_batch_axes(eqn, xs)
        floor = ZERO if row.calculus is Calculus.LINEAR or primitive in _KEEP_ZERO else CONSTANT
        data = [xs[i] for i in data_places(eqn)]
        is_static = all(
            x in constants for i, x in enumerate(eqn.invars) if i not in data_places(eqn)
        )
        if primitive in (lax.device_put_p, lax.optimization_barrier_p):
            return xs
        if primitive is lax.select_n_p and is_static:
            case = constants.narrow(eqn.invars[0])
            return [self._union(x * is_case(case, k) for k, x in enumerate(data))]
        if primitive is lax.mul_p:
            return [narrowest(self._union(xs) * (np.minimum(*xs) != ZERO))]
        if primitive is lax.div_p:
            return [narrowest(self._union(xs) * (xs[0] != ZERO))]
        if row.layout is Layout.ENTRYWISE:
            tests = [_without_constants(x) for x in xs[: len(xs) - len(data)]]
            return [np.maximum(self._union(data + tests), floor)] * len(eqn.outvars)
        if row.layout is Layout.MOVES and is_static:
            fill = int(eqn.params.get("fill_value", 0) != 0)
            moved = index_maps.moved(eqn, [x[None] for x in data], read, fill)
            return [narrowest(y[0]) for y in moved]
        if row.layout is Layout.WRITES and is_static and eqn.invars[2].aval.size:
            found = self._written(eqn, xs[0], xs[2], index_maps.targets(eqn, read))
            applies = primitive is lax.scatter_p and eqn.params["update_jaxpr"] is not None
            return [np.maximum(found, CONSTANT if applies else ZERO)]
        if primitive is lax.dot_general_p:
            return [self._union(self._product(eqn, xs, i) for i in range(2))]
        if primitive is lax.linear_solve_p:
            return self._solved(eqn, xs)
        if row.layout is Layout.RUNNING:
            return [np.maximum(self._running(eqn, xs[0]), floor)]
        if row.layout is Layout.WINDOW and len(eqn.outvars) == 1:
            geometry = windows.geometry_of(eqn)
            if math.prod(window.size for window in geometry.values()) > windows.SMALL:
                return [self._in_windows(eqn, xs, geometry)]
        if (row.layout is Layout.WINDOW or row is OPAQUE) and (inner := self._inner(eqn)):
            given = [
                Entries(x, None if is_inexact(a.aval) else read(a)) for x, a in zip(xs, eqn.invars)
            ]
            return [y.sets for y in self._run(inner[0], given)]
        if any((x > CONSTANT).any() for x in xs):
            self.opaque += [eqn] * (row is OPAQUE or row.form is not None)
            self.has_traced_index |= not is_static and row.selects is Selects.PLACES
        return self._by_batch_axes(eqn, xs)

    def _by_batch_axes(self, eqn: Eqn, xs: SetArrays) -> SetArrays:
        """Each entry depends on all that agree with it on the batch axes."""
        is_linear, outs = primitive_traits(eqn).calculus is Calculus.LINEAR, []
        is_linear &= eqn.primitive is not lax.gather_p  # which may fill in a constant
        for var, sources in zip(eqn.outvars, batch_axes_of(eqn)):
            terms = [_NONE if is_linear else _ANY]
            for i, pairs in sources.items():
                to = {a: b for b, a in pairs}
                x = self.sets.over(xs[i], tuple(a for a in range(xs[i].ndim) if a not in to))
                terms.append(placed(x, to, len(shape_of(var))))
            outs.append(self._union(terms))
        return outs

    def _written(
        self, eqn: Eqn, x: np.ndarray, updates: np.ndarray, to: index_maps.IndexMap
    ) -> np.ndarray:
        shape, (coordinates, valid) = eqn.outvars[0].aval.shape, to
        varies = lambda array, b: np.ndim(array) and np.shape(array)[b - updates.ndim] != 1
        is_whole = lambda b: sum(bool(varies(c, b)) for c in (*coordinates, valid, updates)) == 1
        whole = {a for a, b in batch_axes_of(eqn)[0][2] if is_whole(b)}
        sizes = tuple(1 if a in whole else n for a, n in enumerate(shape))
        flat = index_maps.raveled(coordinates, sizes)
        flat, valid, updates = np.broadcast_arrays(flat, valid, updates)
        found = self.sets.by_group(flat[valid], updates[valid], math.prod(sizes)).reshape(sizes)
        if eqn.primitive is lax.scatter_p and eqn.params["update_jaxpr"] is None:
            x = x * (np.bincount(flat[valid], minlength=found.size) == 0).reshape(sizes)
        return self.sets.union(x, found)

    def _product(self, eqn: Eqn, xs: SetArrays, i: int) -> np.ndarray:
        """What the i-th factor brings to a matrix product."""
        rank, factors, lifted = eqn.outvars[0].aval.ndim, factors_of(eqn), []
        for k, (paired, free, summed) in enumerate(factors):
            start = rank - len(free) if k else len(paired)
            to = [*enumerate(paired), *enumerate(free, start), *enumerate(summed, rank)]
            lifted.append(placed(xs[k], {a: b for b, a in to}, rank + len(summed)))
        x, meets, axes = lifted[i], narrowest(lifted[1 - i] != ZERO), range(rank, lifted[0].ndim)
        is_long = math.prod(np.broadcast_shapes(x.shape, meets.shape)) > _MOST_TERMS
        if x.max() <= CONSTANT and lifted[1 - i].min() > CONSTANT:  # it adds nothing to the other
            return _NONE
        if is_long and all(n == 1 for n in meets.shape[: len(factors[0].paired)]):
            return self._by_nonzeros(x, meets, rank)
        meets = meets.any(tuple(a for a in axes if is_long or x.shape[a] == 1), keepdims=True)
        found = self.sets.over(x * meets, tuple(axes))
        return found.reshape(found.shape[:rank])

    def _by_nonzeros(self, x: np.ndarray, meets: np.ndarray, rank: int) -> np.ndarray:
        """The same, in time that follows the other factor's nonzeros if those are few."""
        shape = np.broadcast_shapes(x.shape, meets.shape)
        own = [a for a in range(rank) if x.shape[a] != 1]
        if np.count_nonzero(meets) * math.prod(shape[a] for a in own) > 4 * _MOST_TERMS:
            found = self.sets.over(x, tuple(range(rank, x.ndim)))
            return found.reshape(found.shape[:rank])
        x = self.sets.over(x, tuple(a for a in range(rank, x.ndim) if meets.shape[a] == 1))
        at = [c.reshape(-1, *[1] * x.ndim) for c in np.nonzero(meets)]
        grid = index_maps.grid(x.shape)
        at = [grid[a] if a in own else c for a, c in enumerate(at)]
        numbers = x[*(c if n != 1 else 0 for c, n in zip(at, x.shape))]
        groups, numbers = np.broadcast_arrays(index_maps.raveled(at[:rank], shape[:rank]), numbers)
        found = self.sets.by_group(groups.ravel(), numbers.ravel(), math.prod(shape[:rank]))
        return narrowest(found.reshape(shape[:rank]))

    def _solved(self, eqn: Eqn, xs: SetArrays) -> SetArrays:
        """A solution depends on the right side in its own connected component of the matrix."""
        lengths, matvec = eqn.params["const_lengths"], compat.closed(eqn.params["jaxprs"].matvec)
        start, outs = sum(lengths), self._by_batch_axes(eqn, xs)
        shapes = [atom.aval.shape for atom in eqn.invars[start:]]
        if (
            any((x > CONSTANT).any() for x in xs[:start])
            or max(x.max(initial=0) for x in xs) <= CONSTANT
        ):
            return outs
        matrix = Pattern(sum(map(math.prod, shapes)))
        seeds = _split(np.arange(matrix.sets.inputs, dtype=np.int32) + 2, shapes)
        rows = matrix._run(_inlined(matvec), list(map(Entries, xs[: lengths[0]] + seeds)))
        count, labels = matrix.sets.components(_flat((y.sets for y in rows), shapes))
        found = np.maximum(self.sets.by_group(labels, _flat(xs[start:], shapes), count), CONSTANT)
        return list(map(narrowest, _split(found[labels], shapes))) + outs[len(shapes) :]

    def _in_windows(
        self, eqn: Eqn, xs: SetArrays, geometry: dict[int, windows.Window]
    ) -> np.ndarray:
        """An axis at a time, in steps that double. Every weight counts, and every feature."""
        shape, x = eqn.outvars[0].aval.shape, xs[0]
        to = {axis: window.result_axis for axis, window in geometry.items()}
        to |= {a: b for b, a in batch_axes_of(eqn)[0][0]}
        x = self.sets.over(x, tuple(axis for axis in range(x.ndim) if axis not in to))
        for axis, (result_axis, size, stride, (low, _), spacing, dilation) in geometry.items():
            length, count = eqn.invars[0].aval.shape[axis], shape[result_axis]
            span = (count - 1) * stride + (size - 1) * dilation + 1
            places, gaps = np.divmod(np.arange(span) - low, spacing)
            is_inside = (gaps == 0) & (places >= 0) & (places < length)
            x = np.moveaxis(x, axis, -1)
            x, width = x[..., np.clip(places, 0, x.shape[-1] - 1)] * is_inside, 1
            while (more := min(width, size - width)) > 0:
                union = self.sets.union(x[..., : -more * dilation], x[..., more * dilation :])
                x = np.broadcast_to(union, (*union.shape[:-1], x.shape[-1] - more * dilation))
                width += more
            x = np.moveaxis(x[..., ::stride], -1, axis)
        others = self._by_batch_axes(eqn, [_NONE.reshape([1] * x.ndim), *xs[1:]])[0]
        return self.sets.union(placed(x, to, len(shape)), others)

    def _running(self, eqn: Eqn, x: np.ndarray) -> np.ndarray:
        turn = -1 if eqn.params["reverse"] else 1
        x, gap = np.moveaxis(x, eqn.params["axis"], 0)[::turn].copy(), 1
        while gap < len(x):
            x[gap:], gap = self.sets.union(x[gap:], x[:-gap]), 2 * gap
        return np.moveaxis(x[::turn], 0, eqn.params["axis"])

    def _control(self, eqn: Eqn, xs: list[Entries]) -> list[Entries]:
        inner, form = self._inner(eqn), bodies.form_of(eqn)
        if form is Form.COND:
            taken = (
                inner if xs[0].value is None else [inner[np.clip(xs[0].value, 0, len(inner) - 1)]]
            )
            outs = zip(*(self._run(body, xs[1:]) for body in taken))
            if len(taken) == 1:
                return [y for (y,) in outs]
            index = _without_constants(xs[0].sets)
            return [Entries(self._union([*(y.sets for y in ys), index])) for ys in outs]
        outer = self._limit
        self._limit = min(outer, self._steps + _MOST_STEPS)
        try:
            return (
                self._scan(eqn, xs, *inner) if form is Form.SCAN else self._while(eqn, xs, *inner)
            )
        except _TooLong:
            if self._steps > outer:
                raise
            self.opaque += [eqn] * any((x.sets > CONSTANT).any() for x in xs)
            return list(map(Entries, self._by_batch_axes(eqn, [x.sets for x in xs])))
        finally:
            self._limit = outer

    def _scan(self, eqn: Eqn, xs: list[Entries], step: Jaxpr) -> list[Entries]:
        """Step by step, but a step that is given what the last one was given does not run again."""
        fixed, carry, sequences = bodies.loop_parts(eqn, xs)
        length, turn = eqn.params["length"], -1 if eqn.params["reverse"] else 1
        if is_invariant := not _indexes_by_step(step, fixed, carry, sequences):
            carry, sequences = ([Entries(x.sets) for x in some] for some in (carry, sequences))
        item: Value = lambda x, k: None if x is None else x[k if len(x) > 1 else 0]
        is_steady = all(len(x) == 1 for pair in sequences for x in pair if x is not None)
        given, outs, stacked = None, list[Entries](), list[list[Entries]]()
        for k in range(length)[::turn]:
            if len(stacked) == _STEPS_BY_THEMSELVES and is_invariant and _is_small(step):
                rest = range(length)[::turn][len(stacked) :]
                carry, more = self._repeated(step, fixed, carry, sequences, rest)
                stacked += more
                break
            new = [*carry, *(Entries(narrowest(item(x, k)), item(y, k)) for x, y in sequences)]
            if given is None or not _are_equal(new, given):
                given, outs = new, self._run(step, fixed + new)
            elif is_steady:
                break
            carry = [y if x.value is not None else Entries(y.sets) for x, y in zip(carry, outs)]
            stacked.append(outs[len(carry) :])
        if not length:
            return [*carry, *[Entries(_ANY)] * (len(eqn.outvars) - len(carry))]

        def stack(ys: Sequence[Value]) -> Value:
            if any(y is None for y in ys):
                return None
            found = narrowest(np.stack(np.broadcast_arrays(*ys)))
            rest = np.minimum(np.arange(length), len(ys) - 1)[::turn]
            return found if len(found) == 1 else found[rest]

        return carry + [Entries(*map(stack, zip(*ys))) for ys in zip(*stacked)]

    def _repeated(
        self,
        step: Jaxpr,
        fixed: list[Entries],
        carry: list[Entries],
        sequences: list[Entries],
        steps: range,
    ) -> tuple[list[Entries], list[list[Entries]]]:
        """The last carry and each step's results, from the pattern of one step as an index map."""
        items = [self.sets.over(x.sets, (0,))[0] for x in sequences]
        given = [*(x.sets for x in fixed), *(x.sets for x in carry), *items]
        is_carried = [len(fixed) <= i < len(fixed) + len(carry) for i in range(len(given))]
        is_seeded = [c or x.max(initial=ZERO) > CONSTANT for c, x in zip(is_carried, given)]
        inputs, outputs = (
            [aval.shape for aval in avals]
            for avals in (selected(step.in_avals, is_seeded), step.out_avals)
        )
        one = Pattern(sum(map(math.prod, inputs)))
        seeds = map(Entries, _split(np.arange(one.sets.inputs, dtype=np.int32) + 2, inputs))
        rows = one._run(step, merge(seeds, is_seeded, [*fixed, *carry, *map(Entries, items)]))
        self.opaque += one.opaque
        self.has_traced_index |= one.has_traced_index
        distinct, places = np.unique(_flat((y.sets for y in rows), outputs), return_inverse=True)
        (owners, members), stacked, before = one.sets.members(distinct), list[list[Entries]](), None
        for k in steps:
            self._count(1)
            items = [x.sets[k if len(x.sets) > 1 else 0] for x in sequences]
            xs = _flat(selected([*(x.sets for x in fixed + carry), *items], is_seeded), inputs)
            if before is None or not np.array_equal(xs, before):
                found = self.sets.by_group(owners, xs[members], len(distinct))
                found = np.maximum(found, np.minimum(distinct, CONSTANT))
                before, outs = xs, list(map(Entries, _split(found[places], outputs)))
            elif all(len(x.sets) == 1 for x in sequences):
                break
            carry = outs[: len(carry)]
            stacked.append(outs[len(carry) :])
        return carry, stacked

    def _while(self, eqn: Eqn, xs: list[Entries], step: Jaxpr, test: Jaxpr) -> list[Entries]:
        fixed, carry, tested = bodies.loop_parts(eqn, xs)
        while (
            continues := self._run(test, tested + carry)[0].value
        ) is not None and continues.all():
            before, carry = carry, self._run(step, fixed + carry)
            if _are_equal([x[:1] for x in before], [x[:1] for x in carry]):
                break
        if continues is not None and not continues.any():
            return carry
        for _ in range(_MOST_ROUNDS):
            before = [Entries(x.sets) for x in carry]
            outs = self._run(step, fixed + before)
            continues = _without_constants(self._run(test, tested + before)[0].sets)
            leading = lambda x, continues=continues: continues.reshape(
                continues.shape + (1,) * (x.ndim - continues.ndim)
            )
            carry = [
                Entries(self._union([x.sets, y.sets, leading(y.sets)]))
                for x, y in zip(before, outs)
            ]
            if _are_equal(before, carry):
                return carry
        raise _TooLong


def _inlined(jaxpr: Jaxpr) -> Jaxpr:
    opens = lambda eqn: bodies.form_of(eqn) in _INLINED and eqn.primitive is not lax.linear_solve_p
    return jaxprs.dce(walker.splice(jaxpr, opens), effects=False)


def _flat(arrays: Iterable[np.ndarray], shapes: Sequence[Shape]) -> np.ndarray:
    whole = (x if x.shape == s else np.broadcast_to(x, s) for x, s in zip(arrays, shapes))
    return np.concatenate([np.zeros(0, np.int32), *(x.ravel() for x in whole)])


def _split(flat: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
    ends = itertools.accumulate(map(math.prod, shapes))
    return [flat[end - math.prod(shape) : end].reshape(shape) for end, shape in zip(ends, shapes)]


def _is_small(step: Jaxpr) -> bool:
    """Whether the count of its equations, and not of its entries, sets the time of its pattern."""
    avals = (*step.in_avals, *step.out_avals)
    return all(hasattr(a, "size") for a in avals) and sum(a.size for a in avals) <= 2**16


def _without_constants(sets: np.ndarray) -> np.ndarray:
    return sets * (sets > CONSTANT)


def _are_equal(xs: Sequence[Sequence[Value]], ys: Sequence[Sequence[Value]]) -> bool:
    pairs = zip(itertools.chain(*xs), itertools.chain(*ys))
    return all(a is b or (a is not None and b is not None and np.all(a == b)) for a, b in pairs)


def _indexes_by_step(
    step: Jaxpr, fixed: list[Entries], carry: list[Entries], sequences: list[Entries]
) -> bool:
    """Whether a scan's counters and constant sequences decide an index, a branch or a result."""
    each = [x.value for x in (*fixed, *carry, *sequences)]
    more, fewer = (
        Constants(step, xs) for xs in (each, each[: len(fixed)] + [None] * (len(each) - len(fixed)))
    )
    is_asked = lambda e: bodies.form_of(e) or primitive_traits(e).selects is Selects.PLACES
    asked = [x for eqn in step.eqns if is_asked(eqn) for x in eqn.invars]
    return any(x in more and x not in fewer for x in (*asked, *step.outvars[len(carry) :]))
