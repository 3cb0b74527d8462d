"""Run a jaxpr on jets."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util

from prim.core.fusion import storing
from prim.core.series import Line, Series, Tangents, is_control, is_like_a_power, opens
from prim.graph import autodiff, bodies, index_maps, jaxprs, walker
from prim.graph.batch_axes import is_entrywise
from prim.graph.bodies import form_of
from prim.graph.constants import Constants, with_decisions
from prim.graph.dataflow import among, dependents, shape_of, uses_references
from prim.graph.equations import calculus_of, is_regular, scope_for_derivatives, traits_of
from prim.graph.traits import Calculus, Form
from prim.graph.types import Eqn, Jaxpr, Value, Values, Var
from prim.graph.values import add_all
from prim.taylor import slots
from prim.taylor.alignment import aligned
from prim.taylor.carrier import Jets
from prim.taylor.compose import compose, has_own_jvp
from prim.taylor.determinants import is_by_rows_or_columns, sparse_log_det
from prim.taylor.distribute import distributed
from prim.taylor.jet import Jet, Space, jet_or_array, value_of
from prim.taylor.products import sparse_product
from prim.taylor.trees import with_trees

logger = logging.getLogger("prim.taylor")

_MODEST = 6  # a factor between 2 to plus and minus this power is no change of units


@dataclass(eq=False)
class Chain:
    """An elementwise function of one jet, held as its own Taylor series in that jet's value.

    However many equations it takes (gelu has eight), they run once and not for each direction.
    """

    base: Jet
    series: Series
    order: int  # to which the series is known
    parameters: dict[int, Value]  # the other arrays that it depends on, by id
    jet: Jet | None = None


class Interpreter:
    """Its values are jets, chains, and plain arrays for what does not depend on the input."""

    def __init__(self, space: Space, tangents: Tangents | None = None) -> None:
        self.space = space
        self.tangents = tangents or Tangents(self._loop_on_a_line, space.is_stacked)
        self._logged: set[tuple[str, str]] = set()

    def run(self, jaxpr: Jaxpr, args: Sequence[Value]) -> Values:
        """The results, as jets or as arrays."""
        if self.space.order > 4:
            jaxpr = with_trees(walker.splice(jaxpr, opens))
        jaxpr = with_decisions(walker.inline(jaxpr, opens))
        if self.space.is_stacked:
            jaxpr = distributed(jaxpr, tuple(isinstance(x, Jet) for x in args))
        scope = _Scope(self, Constants(jaxpr))
        apply = jaxprs.keeping_sources(storing(jaxpr, scope.apply, _stored))
        return list(map(scope.jet, jaxprs.evaluate(jaxpr, args, apply)))

    def through(self, eqn: Eqn, xs: Values) -> Values:
        """Control flow, on jets and arrays."""
        carrier = Jets(self.space, is_sparse=form_of(eqn) is not Form.SHARD_MAP)
        run = lambda body, xs: list(
            map(carrier.pack, self.run(body, list(map(carrier.unpack, xs))))
        )
        outs = bodies.rebuild(eqn, list(map(carrier.pack, xs)), run, carrier)
        return list(map(carrier.unpack, outs))

    def _loop_on_a_line(self, eqn: Eqn, xs: Sequence[Series], order: int) -> list[Series]:
        """Control flow inside a derivative rule."""
        jets = [jet_or_array(x[0], (x[k] for k in range(1, order + 1)), None) for x in xs]
        outs = Interpreter(Space(order), self.tangents).through(eqn, jets)
        return [Series([y.value, *y.along] if isinstance(y, Jet) else [y]) for y in outs]

    def log_fallback(self, eqn: Eqn) -> None:
        where = eqn.primitive.name, source_info_util.summarize(eqn.source_info)
        if where not in self._logged:
            self._logged.add(where)
            logger.warning("%s at %s has no Taylor rule, so it falls back to nested jvp", *where)


class NoSeries(Exception):
    """An equation's rule cannot be differentiated in forward mode. JAX's error is the cause."""

    def __init__(self, eqn: Eqn) -> None:
        self.eqn = eqn


class NotMirrored(Exception):
    """An equation has no recurrence for even and odd parts."""


def _is_foreign(eqn: Eqn) -> bool:
    return form_of(eqn) is Form.CUSTOM or calculus_of(eqn) is Calculus.UNKNOWN


def _is_linear(eqn: Eqn, xs: Values) -> bool:
    """Whether each coefficient of its results is a linear map of its operands' of that order."""
    calculus, jets = calculus_of(eqn), [isinstance(x, Jet) for x in xs]
    if calculus in (Calculus.BILINEAR, Calculus.QUOTIENT):
        return sum(jets) == 1 and (jets[0] or calculus is Calculus.BILINEAR)
    return calculus in (Calculus.LINEAR, Calculus.PIECEWISE)


def runs_a_solver(rule: Jaxpr, operands: int) -> bool:
    """Whether a `while_loop` works on the tangents, which follow so many operands."""
    linear = dependents(rule, tuple(i >= operands for i in range(len(rule.invars))))
    steps = (e for e in rule.eqns if e.primitive is not lax.linear_solve_p)
    inner = (b for e in steps if any(among(e.invars, linear)) for b in bodies.bodies_of(e))
    return any(form_of(e) is Form.WHILE for body in inner for e in walker.equations(body))


def _is_modest(c: Value) -> bool:
    return c is not None and (abs(np.frexp(abs(c))[1]) <= _MODEST).all()


def _value(x: Value) -> Value:
    return x.series[0] if isinstance(x, Chain) else value_of(x)


def _stored(x: Value) -> Value:
    """The same value, which XLA will not compute again for each reader."""
    barrier = partial(jax.tree.map, lax.optimization_barrier)
    if isinstance(x, Chain):
        x.series.coefficients = barrier(x.series.coefficients)
    if isinstance(x, Jet):
        return Jet(barrier(x.value), barrier(x.along), barrier(x.top), x.slots)
    return x


class _Scope:
    """One run of one jaxpr."""

    def __init__(self, interpreter: Interpreter, constants: Constants) -> None:
        self.interpreter, self.space, self.constants = interpreter, interpreter.space, constants
        self.line = Line(interpreter.tangents)
        self.seeds: dict[Jet, Series] = {}

    def apply(self, eqn: Eqn, operands: Values) -> Values:
        xs = [x if s else _value(x) for x, s in zip(operands, autodiff.differentiable(eqn))]
        is_constant = calculus_of(eqn) is Calculus.CONSTANT and not uses_references(eqn)
        if is_constant or not any(isinstance(x, (Jet, Chain)) for x in xs):
            return jaxprs.bind(eqn, list(map(_value, xs)))
        if is_control(eqn):
            return self.interpreter.through(eqn, list(map(self.jet, xs)))
        if uses_references(eqn):
            raise NotImplementedError(
                f"A high-order operator cannot follow x into a jax.Ref, at "
                f"{source_info_util.summarize(eqn.source_info)}. Keep that value in an array."
            )
        if calculus_of(eqn) is Calculus.UNKNOWN:
            self.interpreter.log_fallback(eqn)
        try:
            if not autodiff.has_forward_mode(eqn):
                self._require_no_solver(eqn, xs)
            with scope_for_derivatives(eqn):
                return self._chained(eqn, xs) or self._on_jets(eqn, list(map(self.jet, xs)))
        except Exception as error:
            if _is_foreign(eqn) and not isinstance(error, (MemoryError, NotMirrored)):
                raise NoSeries(eqn) from error
            raise

    def _require_no_solver(self, eqn: Eqn, xs: Values) -> None:
        """A backward pass that runs a solver, as `odeint`'s does, is not transposed reliably."""
        live = tuple(isinstance(x, (Jet, Chain)) for x in xs)
        if runs_a_solver(self.interpreter.tangents.of(eqn, live).jaxpr, len(xs)):
            raise NotImplementedError("its backward pass runs a solver")

    def jet(self, x: Value) -> Value:
        if not isinstance(x, Chain):
            return x
        if x.jet is None:
            if x.series.degree == 1 and x.series[1] is self.seeds[x.base][1]:
                x.jet = replace(x.base, value=x.series[0])
            else:
                f = [x.series[k] for k in range(1, x.order + 1)]
                x.jet = compose(self.space, x.series[0], f, x.base, list(x.parameters.values()))
        return x.jet

    def _series(self, x: Value) -> Series:
        if isinstance(x, Jet) and x not in self.seeds:
            self.seeds[x] = Series([x.value, jnp.ones_like(x.value)])
        if isinstance(x, Jet):
            return self.seeds[x]
        return x.series if isinstance(x, Chain) else self.line.constant(x)

    def _chained(self, eqn: Eqn, xs: Values) -> Values | None:
        """The results as chains, if they are elementwise functions of one real jet."""
        bases = {x.base if isinstance(x, Chain) else x for x in xs if isinstance(x, (Jet, Chain))}
        if len(bases) > 1 or not is_entrywise(eqn):
            return None
        if form_of(eqn) is None and traits_of(eqn).selects:
            return None  # a slope of 0 would not discard the base's infinite coefficients
        (base,) = bases
        if not is_regular(eqn) and slots.in_use(self.space, base.slots) is not None:
            return None
        like = jnp.shape(base.value), jnp.result_type(base.value)
        if like[1].kind == "c" or any((v.aval.shape, v.aval.dtype) != like for v in eqn.outvars):
            return None
        series = list(map(self._series, xs))
        if self._depends_on_units(eqn, series):
            return None
        chains = [x for x in xs if isinstance(x, Chain)]
        spare = has_own_jvp(self.space) and not _is_foreign(eqn)  # a user's rule may have no more
        order = min([self.space.order + spare, *(x.order for x in chains)])
        node = self.line.node(eqn, series)
        node.extend(order)
        parameters = {id(x): x for x in xs if not isinstance(x, (Jet, Chain))}
        for chain in chains:
            parameters |= chain.parameters
        ys = [Chain(base, y, order, parameters) if y.degree else y[0] for y in node.ys]
        is_bias = eqn.primitive in (lax.add_p, lax.sub_p) and not chains
        if spare and is_bias and any(isinstance(x, jax.core.Tracer) for x in xs):
            return list(map(self.jet, ys))  # a new base, so the bias is no parameter of its chains
        return ys

    def _depends_on_units(self, eqn: Eqn, series: list[Series]) -> bool:
        """The base may be very large or small, as an area in square metres is. A function that
        varies on that scale has coefficients that leave the float range before the jet's do."""
        is_polynomial = [0 < x.degree < math.inf for x in series]
        if eqn.primitive not in (lax.mul_p, lax.div_p):
            return any(is_polynomial) and is_like_a_power(eqn)
        if eqn.primitive is lax.div_p and is_polynomial[1]:
            return True
        factors = [self.constants.folded(v) for v, x in zip(eqn.invars, series) if not x.degree]
        return any(is_polynomial) and not all(map(_is_modest, factors))

    def _opaque(self, atom: Value, x: Value) -> Value:
        """XLA turns (a * c) * (b * c) into a * b * c ** 2 if it can read c, which may overflow."""
        if isinstance(x, Jet) or _is_modest(c := self.constants.folded(atom)):
            return x
        return x if c is None and jnp.size(x) != 1 else lax.optimization_barrier(x)

    def _on_jets(self, eqn: Eqn, xs: Values) -> Values:
        if eqn.primitive in (lax.mul_p, lax.div_p):
            xs = list(map(self._opaque, eqn.invars, xs))
        if eqn.primitive is lax.dot_general_p and self.space.is_stacked:
            linear = lambda xs: self._slot_by_slot(eqn, xs)[0]
            if (found := sparse_product(self.space, eqn, xs, linear)) is not None:
                return [found]
        if calculus_of(eqn) is Calculus.LOG_DET and is_by_rows_or_columns(self.space, xs[0]):
            return sparse_log_det(eqn, xs[0], self.interpreter.run)
        if self.space.mirrored and not _is_linear(eqn, xs):
            return [self._mirrored_product(eqn, xs)]
        return self._slot_by_slot(eqn, xs)

    def _mirrored_product(self, eqn: Eqn, xs: Values) -> Jet:
        if calculus_of(eqn) is not Calculus.BILINEAR or (len(xs), len(eqn.outvars)) != (2, 1):
            raise NotMirrored
        space, (x, y), multiply = self.space, xs, lambda a, b: jaxprs.bind(eqn, [a, b])[0]
        left, right = ([space.lift(z.value), *z.along, None] for z in xs)
        *along, last = (space.dot(left, right[k::-1], multiply) for k in range(1, space.order + 1))
        top = space.dot([x.top, x.value], [y.value, y.top], multiply)
        return Jet(
            multiply(x.value, y.value), tuple(along), add_all([top, space.total(last, None)])
        )

    def _slot_by_slot(self, eqn: Eqn, xs: Values) -> Values:
        space, count = self.space, self.space.count or 1
        values = jaxprs.bind(eqn, list(map(_value, xs)))
        if eqn.primitive is lax.gather_p and self.constants.may_leave_range(eqn):  # as `jax.grad`
            eqn = index_maps.as_its_transpose(eqn)
        is_sum = eqn.primitive is lax.reduce_sum_p and slots.are_few(xs[0].slots, count)
        if is_sum and any(xs[0].slots.shape[axis + 1] > 1 for axis in eqn.params["axes"]):
            along, out_slots = slots.summed(xs[0], eqn.params["axes"], count)
            top = None if xs[0].top is None else jaxprs.bind(eqn, [xs[0].top])[0]
            return [Jet(values[0], along, top, out_slots)]
        xs, all_slots = aligned(eqn, xs, count, self.constants)
        if all(s is not None and (s == count).all() for s in all_slots):
            return values
        for var, where in zip(eqn.outvars, all_slots):
            slots.require_room(count if where is None else len(where), shape_of(var))
        operands = list(map(_value, xs))
        retype = lambda atom, x: Var(jax.typeof(x)) if jnp.shape(x) != atom.aval.shape else atom
        eqn = eqn.replace(invars=list(map(retype, eqn.invars, operands)))

        def expand(coefficients: Sequence[Sequence[Value]], order: int) -> list[Values]:
            series = [Series([x, *cs]) for x, cs in zip(operands, coefficients)]
            node = Line(self.interpreter.tangents).node(eqn, series, values)
            node.extend(order)
            return [[y[k] for k in range(1, order + 1)] for y in node.ys]

        lower = [x.along if isinstance(x, Jet) else () for x in xs]
        results = space.each(lambda lower: expand(lower, space.order), lower)
        linear = expand([[x.top] if isinstance(x, Jet) else [] for x in xs], 1)
        finish = partial(self._finished, is_regular(eqn))
        return list(map(finish, values, results, [t for (t,) in linear], all_slots))

    def _finished(
        self, is_regular: bool, value: Value, along: Values, top: Value, where: slots.Slots
    ) -> Value:
        """A result, from each direction's coefficients and the image of the operands' tops."""
        space = self.space
        if not is_regular and (used := slots.in_use(space, where)) is not None:
            cleared = lambda c: space.from_rows(jnp.where(used, space.rows(c), 0))
            along = [c if c is None else cleared(c) for c in along]
            top = None if top is None else jnp.where(used.any(0), top, 0)
        along = [space.pruned(c, where) for c in along]
        along[0] = space.shared(along[0])
        if space.collapsed:
            along, top = along[:-1], add_all([space.total(along[-1], where), top])
        return jet_or_array(value, along, top, where)
