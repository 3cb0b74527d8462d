"""Taylor series along one line, extended one order at a time.

Linear maps, products and quotients have their own recurrences. Every other equation y = f(x) obeys
y' = jvp(f, x, x'), so y's next coefficient comes from the series of f's JVP, one order lower. That
JVP is the op's rule, the user's custom rule or JAX's own: no derivative is written here. Equal
equations share one node, which closes the recursion (exp's JVP is exp again) and keeps its cost
polynomial in the order.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.core.recompute import Recomputed
from prim.graph import autodiff, jaxprs, tracing, walker
from prim.graph.axes import factors_of
from prim.graph.bodies import CONTROL, form_of, is_plain
from prim.graph.calls import call_of
from prim.graph.compat import Settings
from prim.graph.dataflow import is_inexact
from prim.graph.equations import calculus_of, our_op, traits_of
from prim.graph.tracing import Traced
from prim.graph.traits import Calculus, Singular
from prim.graph.types import Eqn, Jaxpr, Mask, Value, Values
from prim.graph.values import add_all, compact, masked, present, selected, spread

# In full precision, as in JAX's own rules for matrices.
_matmul: Callable[[Value, Value], Value] = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def _has_pole(eqn: Eqn) -> bool:
    """Whether it is singular at 0. Then its recurrence, which divides once for each order, stays
    in range long after its derivatives by themselves overflow."""
    at_zero = traits_of(eqn).singular in (Singular.POLE, Singular.ROOT, Singular.POWER)
    return at_zero or eqn.primitive is lax.log_p or our_op(eqn) == "log"


def is_like_a_power(eqn: Eqn) -> bool:
    """Whether its k-th derivative goes as `x ** -k`, at 0 or far from it."""
    is_algebraic = traits_of(eqn).singular in (Singular.LOGARITHM, Singular.ORIGIN)
    is_slow = (our_op(eqn) or traits_of(eqn).op) in ("atan", "asinh", "acosh", "softsign")
    return is_slow or is_algebraic or (_has_pole(eqn) and form_of(eqn) is None)


def opens(eqn: Eqn) -> bool:
    """Our grad rules agree with their bodies too, in which it shows which entries depend on which.

    So do our ops with a pole, but for `pow`, whose rule is finite at more points than JAX's.
    """
    call = call_of(eqn)
    if call is None or not call.is_ours or call.holds_floats_constant():
        return is_plain(eqn)
    return is_plain(eqn) or call.role != "op" or (_has_pole(eqn) and call.name != "pow")


def is_control(eqn: Eqn) -> bool:
    """Whether jets go through its bodies. A `custom_vmap` may not be batched without its rule."""
    return form_of(eqn) in CONTROL and "rule" not in eqn.params


def scaled(term: Value, factor: float) -> Value:
    return term if term is None or factor == 1 else term * factor


class Series:
    """x(t) = sum of x[k] t ** k. A coefficient known to be zero is None."""

    def __init__(self, coefficients: Sequence[Value], degree: float | None = None) -> None:
        self.coefficients = list(coefficients)
        nonzero = [k for k, c in enumerate(coefficients) if c is not None]
        self.degree = nonzero[-1] if degree is None else degree  # no coefficient lies above it

    def __getitem__(self, k: int) -> Value:
        return self.coefficients[k] if k <= self.degree else None


class _Slope(Series):
    """The series of x'(t)."""

    def __init__(self, of: Series) -> None:
        first = autodiff.zeros(jax.typeof(of[0])) if of[1] is None else of[1]
        super().__init__([first], of.degree - 1)
        self.of = of

    def __getitem__(self, k: int) -> Value:
        while len(self.coefficients) <= min(k, self.degree):
            order = len(self.coefficients) + 1
            self.coefficients.append(scaled(self.of[order], order))
        return super().__getitem__(k)


class Tangents:
    """Each equation's JVP as a jaxpr, traced once. `loop` gives the series of control flow."""

    def __init__(
        self, loop: Callable[[Eqn, Sequence[Series], int], list[Series]], stacked: bool
    ) -> None:
        self.loop, self.stacked = loop, stacked
        self._products: dict[Hashable, Recomputed] = {}
        self._traced: dict[Hashable, Traced] = {}

    def of(self, eqn: Eqn, live: Mask) -> Traced:
        """(operands, tangents of the live ones) -> tangents of the results."""
        avals = tuple(atom.aval for atom in eqn.invars)
        key = jaxprs.identity(eqn), avals, live
        if key not in self._traced:
            traced = autodiff.tangent_map(eqn, live)
            body = walker.inline(traced.jaxpr, opens)
            self._traced[key] = Traced(body, traced.inputs, traced.outputs)
        return self._traced[key]

    def product(self, eqn: Eqn, operands: Values, active: Mask) -> Values:
        """A bilinear equation, in which the `active` factors are coefficients.

        A matrix product is kept as one of our calls, which lower well.
        """
        if eqn.primitive is not lax.dot_general_p or not self.stacked:
            return jaxprs.bind(eqn, operands)
        avals = tuple(map(jax.typeof, operands))
        key = jaxprs.identity(eqn), avals, active
        if key not in self._products:
            body = tracing.trace(partial(multiplied, eqn, active), avals).jaxpr
            self._products[key] = Recomputed(body, Settings.current())
        return self._products[key](*operands)


def multiplied(eqn: Eqn, active: Mask, x: Value, y: Value) -> Values:
    """XLA wants the contracted axis last on the left and first on the right. The factors change
    places if that lets the coefficient keep its last axis, which is dear to move."""
    left, right = factors_of(eqn)
    misplaced = x.ndim - 1 in left.free, y.ndim - 1 in right.contracted
    if not all(selected(misplaced, active)) or eqn.params["out_sharding"] is not None:
        return jaxprs.bind(eqn, [x, y])
    numbers = tuple(pair[::-1] for pair in eqn.params["dimension_numbers"])
    (out,) = jaxprs.bind(eqn.replace(params=eqn.params | {"dimension_numbers": numbers}), [y, x])
    start, count = len(left.paired), len(right.free)
    return [jnp.moveaxis(out, range(start, start + count), range(out.ndim - count, out.ndim))]


class Line:
    """The nodes of one expansion."""

    def __init__(self, tangents: Tangents) -> None:
        self.tangents = tangents
        self._known: dict[Hashable, Value] = {}

    def _once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def constant(self, value: Value) -> Series:
        if isinstance(value, Series):
            return value
        is_number = not isinstance(value, jax.Array) and np.ndim(value) == 0
        key = (repr(value), jax.typeof(value)) if is_number else jaxprs.Same(value)
        return self._once(key, lambda: Series([value]))

    def slope(self, x: Series) -> Series:
        return self._once(("slope", x), lambda: _Slope(x))

    def node(self, eqn: Eqn, xs: Sequence[Series], values: Values | None = None) -> "Node":
        """The node of an equation on these operands. `values` are its results, if known."""
        key = jaxprs.Same(object()) if eqn.effects else (jaxprs.identity(eqn), *xs)
        return self._once(key, lambda: Node(self, eqn, xs, values))

    def graph(self, jaxpr: Jaxpr, xs: Sequence[Series]) -> tuple[list["Node"], list[Series]]:
        """A jaxpr's nodes, in order, and its results."""
        nodes = []

        def apply(eqn: Eqn, operands: Values) -> list[Series]:
            nodes.append(self.node(eqn, list(map(self.constant, operands))))
            return nodes[-1].ys

        return nodes, list(map(self.constant, jaxprs.evaluate(jaxpr, xs, apply)))


class Node:
    """One equation. `extend` needs the operands' coefficients up to the same order."""

    def __init__(self, line: Line, eqn: Eqn, xs: Sequence[Series], values: Values | None) -> None:
        self.line, self.eqn, self.xs, self.order = line, eqn, xs, 0
        self.kind, self.smooth = calculus_of(eqn), autodiff.differentiable(eqn)
        self.operands = [x[0] for x in xs]
        self._jvp: tuple[list[Node], list[Series | None]] | None = None
        values = jaxprs.bind(eqn, self.operands) if values is None else values
        degree = self._degree()
        self.ys = [
            Series([y], degree if is_inexact(v.aval) else 0) for y, v in zip(values, eqn.outvars)
        ]

    def _degree(self) -> float:
        degrees = [x.degree for x in selected(self.xs, self.smooth)]
        if self.kind is Calculus.CONSTANT or not any(degrees):
            return 0
        if self.kind in _LINEAR or (self.kind is Calculus.QUOTIENT and not degrees[1]):
            return max(degrees)
        return sum(degrees) if self.kind is Calculus.BILINEAR else math.inf

    def extend(self, order: int) -> None:
        """Compute the results' coefficients up to `order`."""
        self.goal = order
        if self.order < order and is_control(self.eqn) and self._degree():
            for y, known in zip(self.ys, self.line.tangents.loop(self.eqn, self.xs, order)):
                y.coefficients += [known[k] for k in range(self.order + 1, order + 1)]
            self.order = order
        for k in range(self.order + 1, order + 1):
            degree = self._degree()  # the operands' degrees are better known by now
            coefficients = (
                _RECURRENCES.get(self.kind, Node._general)(self, k)
                if k <= degree
                else [None] * len(self.ys)
            )
            for y, coefficient in zip(self.ys, coefficients):
                y.coefficients.append(coefficient)
                y.degree = min(y.degree, degree)
            self.order = k

    def _linear(self, k: int) -> Values:
        tangents = masked([x[k] for x in self.xs], self.smooth)
        if not compact(tangents):
            return [None] * len(self.ys)
        return self.line.tangents.of(self.eqn, present(tangents))(*self.operands, *tangents)

    def _bilinear(self, k: int) -> Values:
        first, second = (i for i, smooth in enumerate(self.smooth) if smooth)
        products = []
        for j in range(k + 1):
            operands = list(self.operands)
            operands[first], operands[second] = self.xs[first][j], self.xs[second][k - j]
            if operands[first] is not None and operands[second] is not None:
                products.append(self.line.tangents.product(self.eqn, operands, (j > 0, j < k)))
        return [add_all(product[i] for product in products) for i in range(len(self.ys))]

    def _quotient(self, k: int) -> Values:
        """From x = y * divisor."""
        (x, divisor), (y,) = self.xs, self.ys
        pairs = [(divisor[j], y[k - j]) for j in range(1, k + 1)]
        known = add_all(a * b for a, b in pairs if a is not None and b is not None)
        rest = x[k] if known is None else -known if x[k] is None else x[k] - known
        return [None if rest is None else rest / divisor[0]]

    def _log_det(self, k: int) -> Values:
        """With x(t) = (I + E) x[0], y' is the trace of Q = E' - E Q.

        JAX's rule would take two solves for each direction. This takes one product at order 2.
        """
        (x,) = self.xs
        if k == 1:
            self._inverse, self._e, self._q = jnp.linalg.inv(x[0]), [None], list[Value]()
        e, q = self._e, self._q
        pairs = lambda: [(a, b) for a, b in zip(e[1:], q[::-1]) if a is not None and b is not None]
        trace = lambda a, b: None if b is None else jnp.sum(a.mT * b, (-2, -1))
        while len(e) <= min(k, self.goal - 1):  # the last order needs only the traces of these
            known, j = add_all(-_matmul(a, b) for a, b in pairs()), len(e)
            e.append(None if x[j] is None else _matmul(x[j], self._inverse))
            q.append(add_all([scaled(e[-1], j), known]))
        if len(q) == k:
            size, last = x[0].shape[-1], q[-1]
            rows = None if last is None else last.reshape(*last.shape[:-2], size * size)
            return [None, None if rows is None else scaled(rows[..., :: size + 1].sum(-1), 1 / k)]
        crossed = add_all(trace(a, b) for a, b in pairs())
        return [None, add_all([trace(self._inverse, x[k]), scaled(crossed, -1 / k)])]

    def _general(self, k: int) -> Values:
        if self._jvp is None:
            live = tuple(smooth and x.degree > 0 for x, smooth in zip(self.xs, self.smooth))
            jvp = self.line.tangents.of(self.eqn, live)
            slopes = map(self.line.slope, selected(self.xs, live))
            nodes, results = self.line.graph(jvp.jaxpr, [*self.xs, *slopes])
            self._jvp = nodes, spread(results, jvp.outputs)
        nodes, slopes_of_ys = self._jvp
        for node in nodes:
            node.extend(k - 1)
        for y, slope in zip(self.ys, slopes_of_ys):
            y.degree = min(y.degree, 0 if slope is None else slope.degree + 1)
        return [None if slope is None else scaled(slope[k - 1], 1 / k) for slope in slopes_of_ys]


# Between its kinks, one tangent map serves every coefficient.
_LINEAR = (Calculus.LINEAR, Calculus.PIECEWISE)

_RECURRENCES: dict[Calculus, Callable[[Node, int], Values]] = {
    **dict.fromkeys(_LINEAR, Node._linear),
    Calculus.BILINEAR: Node._bilinear,
    Calculus.QUOTIENT: Node._quotient,
    Calculus.LOG_DET: Node._log_det,
}
