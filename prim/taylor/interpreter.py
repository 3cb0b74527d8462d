"""Run a jaxpr on jets."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from prim.core import jaxprs, walker
from prim.core.constants import Constants
from prim.core.equations import scope_for_derivatives
from prim.core.values import Values, add_all
from prim.rewriting.hazards import is_tame
from prim.rewriting.structure import is_elementwise
from prim.taylor import control, kinds, motion, slots
from prim.taylor.alignment import aligned
from prim.taylor.compose import compose
from prim.taylor.distribute import distributed
from prim.taylor.jet import Jet, Space
from prim.taylor.series import Line, Series, Tangents

logger = logging.getLogger("prim.taylor")


@dataclass(eq=False)
class Chain:
    """An elementwise function of one jet, held as its own Taylor series in that jet's value.

    However many equations it takes (gelu has eight), they run once and not for each direction.
    """

    base: Jet
    series: Series
    jet: Jet | None = None


class Interpreter:
    """Its values are jets, chains, and plain arrays for what does not depend on the input."""

    def __init__(self, space: Space, tangents: Tangents | None = None) -> None:
        self.space = space
        self.tangents = tangents or Tangents(self._loop_on_a_line, space.is_stacked)
        self._logged: set[tuple[str, str]] = set()

    def run(self, jaxpr: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
        """The results as jets in all directions' slots, or as arrays."""
        jaxpr = jaxprs.prune(jaxprs.inline(jaxpr, kinds.opened))
        jaxpr = distributed(jaxpr) if self.space.is_stacked else jaxpr
        scope = _Scope(self, Constants(jaxpr))
        outs = jaxprs.evaluate(jaxpr, args, walker.keeping_sources(scope.apply))
        return list(map(scope.dense, outs))

    def run_flat(self, jaxpr: ClosedJaxpr, args: Sequence[control.Flat]) -> list[control.Flat]:
        return [self.flat(out) for out in self.run(jaxpr, [_jet_or_array(*x) for x in args])]

    def flat(self, x: Any) -> control.Flat:
        if isinstance(x, Jet):
            return x.value, x.along, x.top
        return x, (None,) * self.space.depth, None

    def _loop_on_a_line(self, eqn: JaxprEqn, xs: Sequence[Series], order: int) -> list[Series]:
        """Control flow inside a derivative rule."""
        inner = Interpreter(Space(order), self.tangents)
        flat = [(x[0], tuple(x[k] for k in range(1, order + 1)), None) for x in xs]
        outs = control.through(eqn, flat, inner.run_flat, inner.space)
        return [Series([value, *along]) for value, along, _ in outs]

    def log_fallback(self, eqn: JaxprEqn) -> None:
        where = eqn.primitive.name, source_info_util.summarize(eqn.source_info)
        if where not in self._logged:
            self._logged.add(where)
            logger.warning("%s at %s has no Taylor rule, so it falls back to nested jvp", *where)


def _jet_or_array(
    value: Any, along: Sequence[Any], top: Any, slots: Any = None, motion: Any = None
) -> Any:
    moving = top is not None or any(c is not None for c in along)
    if not moving or (motion is not None and not motion.any()):
        return value
    return Jet(value, tuple(along), top, slots, motion)


def _value(x: Any) -> Any:
    return x.series[0] if isinstance(x, Chain) else x.value if isinstance(x, Jet) else x


class _Scope:
    """One run of one jaxpr."""

    def __init__(self, interpreter: Interpreter, constants: Constants) -> None:
        self.interpreter, self.space, self.constants = interpreter, interpreter.space, constants
        self.line = Line(interpreter.tangents)
        self.seeds: dict[Jet, Series] = {}

    def apply(self, eqn: JaxprEqn, operands: Values) -> Values:
        kind = kinds.kind_of(eqn)
        xs = [x if smooth else _value(x) for x, smooth in zip(operands, kinds.differentiable(eqn))]
        if kind == "constant" or not any(isinstance(x, (Jet, Chain)) for x in xs):
            return jaxprs.bind(eqn, list(map(_value, xs)))
        if kind == "reference":
            raise NotImplementedError(
                f"A high-order operator cannot follow x into a jax.Ref, at "
                f"{source_info_util.summarize(eqn.source_info)}. Keep that value in an array."
            )
        if kind == "control":
            flat = [self.interpreter.flat(self.dense(x)) for x in xs]
            outs = control.through(eqn, flat, self.interpreter.run_flat, self.space)
            return [_jet_or_array(*out) for out in outs]
        if kinds.is_fallback(eqn):
            self.interpreter.log_fallback(eqn)
        with scope_for_derivatives(eqn):
            return self._chained(eqn, xs) or self._slot_by_slot(eqn, list(map(self.jet, xs)))

    def jet(self, x: Any) -> Any:
        if not isinstance(x, Chain):
            return x
        if x.jet is None:
            if x.series.degree == 1 and x.series[1] is self.seeds[x.base][1]:
                x.jet = replace(x.base, value=x.series[0])
            else:
                f = [x.series[k] for k in range(1, self.space.order + 1)]
                x.jet = compose(self.space, x.series[0], f, x.base)
        return x.jet

    def dense(self, x: Any) -> Any:
        x = self.jet(x)
        return slots.realigned(x, None, self.space.count or 1) if isinstance(x, Jet) else x

    def _series(self, x: Any) -> Series:
        if isinstance(x, Jet) and x not in self.seeds:
            self.seeds[x] = Series([x.value, jnp.ones_like(x.value)])
        if isinstance(x, Jet):
            return self.seeds[x]
        return x.series if isinstance(x, Chain) else self.line.constant(x)

    def _chained(self, eqn: JaxprEqn, xs: Values) -> Values | None:
        """The results as chains, if they are elementwise functions of one real jet."""
        bases = {x.base if isinstance(x, Chain) else x for x in xs if isinstance(x, (Jet, Chain))}
        if len(bases) > 1 or not is_elementwise(eqn):
            return None
        if eqn.primitive.name in ("select_n", "max", "min", "clamp"):
            return None  # a slope of 0 would not discard the base's infinite coefficients
        (base,) = bases
        if not is_tame(eqn) and motion.of(self.space, base.slots, base.motion) is not None:
            return None
        like = jnp.shape(base.value), jnp.result_type(base.value)
        if like[1].kind == "c" or any((v.aval.shape, v.aval.dtype) != like for v in eqn.outvars):
            return None
        series = list(map(self._series, xs))
        if eqn.primitive.name in kinds.POLES and eqn.params.get("y", -1) < 0:
            argument = series[1 if eqn.primitive.name == "div" else 0]
            if 0 < argument.degree < math.inf:  # it is as small as the jet's value may be
                return None
        node = self.line.node(eqn, series)
        node.extend(self.space.order)
        return [Chain(base, y) if y.degree else y[0] for y in node.ys]

    def _slot_by_slot(self, eqn: JaxprEqn, xs: Values) -> Values:
        space, count = self.space, self.space.count or 1
        values = jaxprs.bind(eqn, list(map(_value, xs)))
        if eqn.primitive.name == "reduce_sum" and slots.vary_along(xs[0].slots, eqn.params["axes"]):
            along, out_slots = slots.summed(xs[0], eqn.params["axes"], count)
            top = None if xs[0].top is None else jaxprs.bind(eqn, [xs[0].top])[0]
            return [Jet(values[0], along, top, out_slots)]
        motions = motion.through(eqn, xs, self.constants.value)
        xs, all_slots = aligned(eqn, xs, count, self.constants.value)
        if all(s is not None and (s == count).all() for s in all_slots):
            return values
        operands = list(map(_value, xs))
        retype = lambda atom, x: Var(jax.typeof(x)) if jnp.shape(x) != atom.aval.shape else atom
        eqn = eqn.replace(invars=list(map(retype, eqn.invars, operands)))

        def expand(coefficients: Sequence[Sequence[Any]], order: int) -> list[list[Any]]:
            series = [Series([x, *cs]) for x, cs in zip(operands, coefficients)]
            node = Line(self.interpreter.tangents).node(eqn, series, values)
            node.extend(order)
            return [[y[k] for k in range(1, order + 1)] for y in node.ys]

        lower = [x.along if isinstance(x, Jet) else () for x in xs]
        results = space.each(lambda lower: expand(lower, space.order), lower)
        linear = expand([[x.top] if isinstance(x, Jet) else [] for x in xs], 1)
        finish = partial(self._finished, is_tame(eqn))
        return list(map(finish, values, results, [t for (t,) in linear], all_slots, motions))

    def _finished(
        self, tame: bool, value: Any, along: Any, top: Any, slots: Any, known: Any
    ) -> Any:
        """A result, from each direction's coefficients and the image of the operands' tops."""
        space = self.space
        if not tame and (moving := motion.of(space, slots, known)) is not None:
            along = [motion.where_moved(space, moving, c) for c in along]
            top = None if top is None else jnp.where(moving.any(0), top, 0)
        if space.collapsed:
            along, top = along[:-1], add_all([space.total(along[-1], slots), top])
        return _jet_or_array(value, along, top, slots, known)
