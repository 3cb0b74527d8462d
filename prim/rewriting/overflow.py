"""Formulas in which an exponential overflows on the way to a result that does not.

A quotient, a logarithm or a function that levels off brings it back into range. While the operand's
square is finite, only its size is divided out, so that the powers in its derivatives stay in range.
Past that JAX's own first derivative fails, and what is made of an exponential by arithmetic is held
as `m * exp(scale)`, where the scale has no derivative.
"""

import math
from collections.abc import Container
from enum import Flag, auto
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from prim import ops
from prim.graph import bodies, jaxprs
from prim.graph.bounds import Bounds
from prim.graph.dataflow import is_complex, is_copy, is_inexact
from prim.graph.environment import Environment
from prim.graph.equations import our_op
from prim.graph.types import Array, Atom, Eqn, Jaxpr, Literal, Value, Var
from prim.rewriting import equivalents
from prim.rewriting.straight_through import choose, is_choice

_LARGE = 4.0  # an exponent. Below it the formula's own derivatives stay in range to high orders.
_LEVEL = 1e4  # past this, the slopes of exp(-x), tanh and the like have underflowed

_GROWING = ("exp", "exp2", "expm1", "cosh", "sinh")
_LEVELLING = ("exp", "expm1", "tanh", "logistic", "erf", "erfc", "atan")
_POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}
_OURS = {"subtract": "sub", "multiply": "mul", "divide": "div", "sigmoid": "logistic"}


class _May(Flag):
    NEITHER = 0
    OVERFLOW = auto()
    UNDERFLOW = auto()

    def inverse(self) -> "_May":
        return ~self if self in (_May.OVERFLOW, _May.UNDERFLOW) else self


class _Scaled(NamedTuple):
    m: Value
    scale: Value = 0.0

    def at(self, scale: Value) -> Array:
        """Its m for another scale."""
        return self.m * jnp.exp(self.scale - scale)

    def normal(self) -> "_Scaled":
        """With an m of size 1, whose powers stay in range. Where it is not scaled, it is itself."""
        size = abs(lax.stop_gradient(self.m))
        size = jnp.where((self.scale != 0) & (size > 0) & (size < jnp.inf), size, 1)
        return _Scaled(self.m * (1 / size), self.scale + jnp.log(size))


def _name(eqn: Eqn) -> str:
    """That of a primitive of `lax`, which one of our ops shares if it has no attributes."""
    if name := our_op(eqn):
        return "" if eqn.params["call"].attributes() else _OURS.get(name, name)
    name = eqn.primitive.name
    return name if getattr(lax, f"{name}_p", None) is eqn.primitive else ""


class Overflows:
    """For one run of a jaxpr."""

    def __init__(self, jaxpr: Jaxpr, around: Environment, active: Container[Var]) -> None:
        self._around, self._active, self._bounds = around, active, Bounds(jaxpr)
        self._may: dict[Var, _May] = {}
        self._scaled: dict[Var, _Scaled] = {}
        for eqn in jaxpr.eqns:
            if self._is_real(eqn) and (may := self._of_result(eqn)):
                self._may[eqn.outvars[0]] = may

    def _is_real(self, eqn: Eqn) -> bool:
        if len(eqn.outvars) != 1 or eqn.outvars[0] not in self._active:
            return False
        avals = [atom.aval for atom in (*eqn.invars[is_choice(eqn) :], *eqn.outvars)]
        return all(is_inexact(aval) and not is_complex(aval) for aval in avals)

    def _of(self, atom: Atom) -> _May:
        return _May.NEITHER if isinstance(atom, Literal) else self._may.get(atom, _May.NEITHER)

    def _power(self, eqn: Eqn) -> Value:
        name = _name(eqn)
        if name == "pow" and len(eqn.invars) == 1:  # our op keeps a whole exponent in its body
            steps = bodies.bodies_of(eqn)[0].eqns
            return next((e.params["y"] for e in steps if e.primitive is lax.integer_pow_p), None)
        if name == "pow":
            return self._around.number(eqn.invars[1])
        return eqn.params["y"] if name == "integer_pow" else _POWERS.get(name)

    def _rate(self, eqn: Eqn) -> float | None:
        """If it grows as `exp(rate * x)` in its last operand, that rate."""
        if _name(eqn) in _GROWING:
            return math.log(2) if _name(eqn) == "exp2" else 1.0
        base = self._around.number(eqn.invars[0]) if _name(eqn) == "pow" else None
        return math.log(base) if isinstance(base, (int, float)) and base > 1 else None

    def _of_result(self, eqn: Eqn) -> _May:
        name, xs = _name(eqn), list(map(self._of, eqn.invars))
        if rate := self._rate(eqn):
            low, high = self._bounds[eqn.invars[-1]]
            largest = max(high, -low) if name in ("cosh", "sinh") else high
            return _May.OVERFLOW if largest * rate > _LARGE else _May.NEITHER
        if name in ("add", "sub"):
            return (xs[0] | xs[1]) & _May.OVERFLOW
        if name in ("mul", "div"):
            return xs[0] | (xs[1].inverse() if name == "div" else xs[1])
        if power := self._power(eqn):
            return xs[0] if power > 0 else xs[0].inverse()
        if name in ("neg", "_with_value") or is_copy(eqn) or is_choice(eqn):
            return xs[is_choice(eqn)]
        return _May.NEITHER

    def repair(self, eqn: Eqn) -> Value:
        """An equal expression, if the equation brings such a value back into range."""
        if not any(map(self._of, eqn.invars)) or not self._is_real(eqn) or is_choice(eqn):
            return None
        name, may, power = _name(eqn), self._of(eqn.invars[0]), self._power(eqn) or 0
        atom = eqn.invars[name == "div"]
        y, x = self._around.read(atom), self._around.read(eqn.invars[0])
        size, is_large = abs(lax.stop_gradient(y)), _May.OVERFLOW in self._of(atom)
        largest = math.sqrt(jnp.finfo(size.dtype).max)
        if name == "log" and may:
            is_far = ~(size < largest) | (size < (_May.UNDERFLOW in may) / largest)
            near = y * (1 / jnp.maximum(size, 1 / largest))
            return jnp.log(jnp.where(is_far, self._value(atom).normal().m, near))
        is_far, c = ~(size < largest), 1 / jnp.maximum(size, 1)
        if is_large and name == "log1p":
            total = _sum(self._value(atom), _Scaled(1.0)).normal().m
            return jnp.log(jnp.where(is_far, total, (1 + y) * c))
        inverse = lambda m, scale: jnp.where(is_far, _Scaled(1 / m, -scale).at(0), c / (y * c))
        if is_large and name == "div" and atom.aval.size < eqn.outvars[0].aval.size:
            return x * inverse(*self._value(atom).normal())  # a shared scale is repaired once
        if is_large and (name == "div" or power < 0):
            whole = power if power % 1 else int(power)
            near = (x * c) / (y * c) if name == "div" else (y * c) ** whole * c**-whole
            return jnp.where(is_far, self._value(eqn.outvars[0]).at(0), near)
        is_rising = name in _GROWING and self._bounds[atom][0] >= 0
        if not is_large or name not in _LEVELLING or is_rising:
            return None
        f = equivalents.op_for(eqn) or (lambda x: jaxprs.bind(eqn, [x])[0])
        if name != "atan":
            return f(jnp.where(size > _LEVEL, lax.stop_gradient(y), y))
        far = -f(inverse(*self._value(atom).normal()))  # up to a constant
        return jnp.where(size <= 1, f(y), far)

    def _value(self, atom: Atom) -> _Scaled:
        pending = [atom] if self._of(atom) else []
        while pending:
            eqn: Value = self._around.producer(pending[-1])
            xs = [] if self._rate(eqn) else eqn.invars
            if missing := [x for x in xs if self._of(x) and x not in self._scaled]:
                pending += missing
            elif (var := pending.pop()) not in self._scaled:
                self._scaled[var] = self._result(eqn)
        return self._scaled[atom] if self._of(atom) else _Scaled(self._around.read(atom))

    def _result(self, eqn: Eqn) -> _Scaled:
        name = _name(eqn)
        if rate := self._rate(eqn):
            return _exponential(name, self._around.read(eqn.invars[-1]) * rate)
        x, *others = map(self._value, eqn.invars)
        if power := self._power(eqn):
            m, scale = x.normal()
            return _Scaled(m ** (power if power % 1 else int(power)), scale * power)
        if name == "_with_value":
            return x
        if is_choice(eqn):  # a series stands in near its point
            (is_near, series), far = self._around.operands(eqn)[::2], others[0]
            return _Scaled(choose(is_near, series, far.m), jnp.where(is_near, 0, far.scale))
        if not others:
            move = lambda x: jaxprs.bind(eqn, [x])[0]
            if name == "neg":
                return _Scaled(-x.m, x.scale)
            return _Scaled(move(x.m), move(jnp.broadcast_to(x.scale, eqn.invars[0].aval.shape)))
        (y,) = others
        if name == "mul":
            return _Scaled(x.m * y.m, x.scale + y.scale)
        if name == "div":
            y = y.normal() if self._of(eqn.invars[1]) else y
            return _Scaled(x.m / y.m, x.scale - y.scale)
        return _sum(x, _Scaled(-y.m, y.scale) if name == "sub" else y)


def _sum(x: _Scaled, y: _Scaled) -> _Scaled:
    x, y = (z if isinstance(z.scale, float) else z.normal() for z in (x, y))
    scale = jnp.maximum(x.scale, y.scale)
    return _Scaled(x.at(scale) + y.at(scale), scale)


def _exponential(name: str, x: Array) -> _Scaled:
    frozen = lax.stop_gradient(x)
    size = abs(frozen) if name in ("cosh", "sinh") else frozen
    shift = jnp.where((size > _LARGE) & (size < jnp.inf), frozen, 0)
    x, scale = x - shift, abs(shift)
    if name == "expm1":
        return _Scaled(ops.expm1(x) - jnp.expm1(-scale), scale)
    if name not in ("cosh", "sinh"):
        return _Scaled(jnp.exp(x), scale)
    rest = jnp.exp(-2 * scale)
    same, other = (jnp.cosh(x), jnp.sinh(x))[:: 1 if name == "cosh" else -1]
    return _Scaled(same * ((1 + rest) / 2) + other * (jnp.sign(shift) * (1 - rest) / 2), scale)
