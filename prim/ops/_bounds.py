"""Indices out of range: an error where they are concrete, and on request where they are traced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prim.core.errors import describe
from prim.core.op import builtin
from prim.graph import autodiff, bodies, jaxprs, tracing, walker
from prim.graph.autodiff import differentiable
from prim.graph.batch_axes import has_own_rule
from prim.graph.calls import call_of
from prim.graph.dataflow import is_inexact, uses_references
from prim.graph.equations import our_op
from prim.graph.traits import Form
from prim.graph.types import Eqn, Jaxpr, Value, Values
from prim.ops._arguments import is_traced

READ = "Pass fill_value= to read that value there."
WRITE = "Pass drop=True to skip such writes."


def concrete_index(op: str, name: str, index: Any, size: Any, legal: bool, remedy: str) -> Any:
    """For an op's front: an integer index, which must be in range if it is concrete.

    `legal` says that indices out of range were asked for.
    """
    if is_traced(index):
        is_integer = jnp.issubdtype(index.dtype, jnp.integer)
    else:
        values = np.asarray(index)
        if values.size == 0 and values.dtype.kind == "f":  # NumPy makes floats of an empty list
            return values.astype(np.int32)
        is_integer = values.dtype.kind in "iu"
    if not is_integer:
        raise TypeError(
            f"{op}: {name} must hold integers, but is {describe(index)}. Cast it with .astype(int)."
        )
    if is_traced(index) or not isinstance(size, int):
        return index
    if not legal:
        _raise_if_outside(values, op, name, size, remedy)
    elif values.itemsize == 8:  # JAX would wrap a huge index into range when it narrows it
        return np.clip(values, -size - 1 if values.dtype.kind == "i" else 0, size)
    return index


def position(op: str, name: str, index: Array, size: Any, legal: bool, remedy: str) -> Array:
    """For an op's body: the index counted from the front, and at least `size` if out of range."""
    if not legal and isinstance(size, int):
        index = _in_range(index, (op, name, size, remedy))
    return from_front(index, size)


def widened_index(index: Any) -> Any:
    """In a type that can hold an axis's size, which a narrow one would wrap around."""
    return index.astype(np.int32) if index.dtype.itemsize < 4 else index


def from_front(index: Any, size: Any) -> Any:
    """An index with negative entries counted from the end. Those out of range stay so."""
    xp = jnp if is_traced(index) or not isinstance(size, int) else np
    index = widened_index(xp.asarray(index))
    if jnp.issubdtype(index.dtype, jnp.signedinteger):
        index = xp.where(index < 0, index + size, index)
        index = xp.where(index < 0, size, index)
    if index.dtype != np.int32:
        index = xp.minimum(index, size).astype(
            np.int32 if isinstance(size, int) and size < 2**31 else int
        )
    return index


@builtin(wrt=(), attrs="limit")
def _in_range(index: Array, limit: tuple[str, str, int, str]) -> Array:
    """The identity. It marks, for `with_bounds_checks`, an index that ought to be in range."""
    return index


def _raise_if_outside(index: np.ndarray, op: str, name: str, size: int, remedy: str) -> None:
    if not index.size:
        return
    if index.size <= 64:  # NumPy's reductions take microseconds to start
        lowest, highest = min(entries := index.ravel().tolist()), max(entries)
    else:
        lowest, highest = int(index.min()), int(index.max())
    if lowest < -size or highest >= size:
        worst = highest if highest >= size else lowest
        valid = f"Use indices from {-size} to {size - 1}." if size else "The axis is empty."
        raise IndexError(
            f"{op}: {name} holds {worst}, which is out of range for an axis of size {size}. "
            f"{valid} {remedy}"
        )


def _limit(eqn: Eqn) -> Any:
    """What an equation checks its operand against, if it is `_in_range`."""
    return eqn.params["call"].attributes()["limit"] if our_op(eqn) == _in_range.name else None


def _has_indices(jaxpr: Jaxpr) -> bool:
    return any(map(_limit, walker.equations(jaxpr, walker.ALL)))


@bodies.once_for_each_body
def _hides_indices(eqn: Eqn) -> bool:
    return _has_indices(bodies.bodies_of(eqn)[0])


def _when_differentiated(action: Callable[[Values], object], xs: Values) -> Values:
    """The identity. Its derivative first runs the action on the values."""
    identity = jax.custom_jvp(lambda xs: xs)

    @functools.partial(identity.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Values], tangents: tuple[Values]) -> tuple[Values, Values]:
        action(jax.lax.stop_gradient(primals[0]))
        return primals[0], tangents[0]

    return identity(xs)


def with_bounds_checks(f: Callable[..., Any]) -> Callable[..., Any]:
    """f, but a traced index that is out of range raises, under `jit` too.

    The error is an `IndexError`. If `jit` is applied outside the check, JAX reports it as a
    `JaxRuntimeError` with the same message. An op given `fill_value=` or `drop=True` is exempt.

    >>> import jax, jax.numpy as jnp, prim
    >>> read = prim.with_bounds_checks(jax.jit(lambda x, i: prim.index_select(x, i)))
    >>> read(jnp.ones(3), jnp.array([3]))
    Traceback (most recent call last):
    IndexError: index_select: index holds 3, which is out of range for an axis of size 3. ...
    """

    @functools.wraps(f)
    def checked(*args: Any, **kwargs: Any) -> Any:
        errors: list[IndexError] = []
        returned = False

        def inspect(limit: tuple[str, str, int, str], index: Any) -> None:
            try:
                _raise_if_outside(np.asarray(index), *limit)
            except IndexError as error:
                if returned:  # the call was only traced, and is running now
                    raise
                errors.append(error)

        def check_rule(eqn: Eqn, xs: Values) -> None:
            rule = _rule_of(eqn)
            if _has_indices(rule):
                walker.walk(
                    rule, xs + list(map(autodiff.zeros, rule.in_avals[len(xs) :])), in_a_copy
                )

        def in_a_copy(eqn: Eqn, xs: Values) -> Sequence[Value] | None:
            """The function itself stays, and keeps its rules. A copy only feeds the checks."""
            if limit := _limit(eqn):
                jax.debug.callback(functools.partial(inspect, limit), *xs)
            elif bodies.form_of(eqn) in (Form.CUSTOM, Form.CALL) and _hides_indices(eqn):
                return walker.walk(bodies.bodies_of(eqn)[0], xs, in_a_copy)
            return None if eqn.outvars else []

        def add_check(eqn: Eqn, xs: Values) -> Sequence[Value] | None:
            if bodies.form_of(eqn) not in (Form.CUSTOM, Form.CALL):
                return None
            in_a_copy(eqn, jax.lax.stop_gradient(xs))
            if has_own_rule(eqn) and not our_op(eqn) and not uses_references(eqn):
                xs = _when_differentiated(functools.partial(check_rule, eqn), xs)
            return jaxprs.bind(eqn, xs)

        result = tracing.transformed(f, add_check)(*args, **kwargs)
        jax.effects_barrier()
        returned = True
        if errors:
            raise errors[0]
        return result

    return checked


def _rule_of(eqn: Eqn) -> Jaxpr:
    """What a rule computes as it is written, from the operands and the tangents or cotangents."""
    avals, live, n = [atom.aval for atom in eqn.invars], differentiable(eqn), len(eqn.invars)
    if autodiff.has_forward_mode(eqn) and not call_of(eqn):
        return autodiff.tangent_map(eqn, live).jaxpr
    outs, f = [var.aval for var in eqn.outvars], lambda *xs: jaxprs.bind(eqn, xs)
    pull = lambda *args: autodiff.pull_back(f, args[:n], live, args[n:])
    seeds = autodiff.tangent_avals(outs, tuple(map(is_inexact, outs)))
    return tracing.trace(pull, [*avals, *seeds]).jaxpr
