"""The rules that an op's kind implies. Each function declares both rules and returns them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from prim.core.op import Op, builtin, definition_of
from prim.core.signature import cotangent_name
from prim.graph.values import add_all
from prim.ops._precision import unit_for

Cotangent = Array | None
Rule = Callable[..., Any]
Formula = Callable[..., Any]  # (x, order, *attributes) -> that derivative at x, in closed form
Length = Callable[..., Array] | None  # (operands, *attributes) -> about how far off a pole is


def total(*terms: Cotangent) -> Cotangent:
    """The sum of the terms that are present."""
    return add_all(terms)


def through(linear: Callable[[Array], Any], cotangent: Cotangent) -> Any:
    """A linear map of a cotangent that may be absent."""
    return None if cotangent is None else linear(cotangent)


def times(cotangent: Cotangent, factor: Any) -> Cotangent:
    return None if cotangent is None else cotangent * factor


@builtin(attrs=("length", "attributes"), kind="elementwise")
def _per_unit(x: Array, y: Any, length: Any, attributes: tuple[Any, ...] = ()) -> Array:
    return 1 / unit_for(length(x, *attributes) if y is None else length(x, y))


@_per_unit.grad
def _per_unit_grad(out_grad: Array) -> tuple[None, None]:
    return None, None


@builtin(wrt="x", attrs=("formula", "order", "attributes", "length"), kind="elementwise")
def _derivative(
    x: Array, formula: Formula, order: int, attributes: tuple[Any, ...] = (), length: Length = None
) -> Array:
    """One derivative of an elementwise function. Its own derivative is the next.

    The chain rule never enters a formula, so each order is as accurate as its formula is.
    """
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    unit = {"unit": unit_for(length(x, *attributes))} if length and order > 1 else {}
    return jnp.broadcast_to(formula(wide, order, *attributes, **unit), x.shape).astype(x.dtype)


@_derivative.grad
def _derivative_grad(
    x: Array,
    out_grad: Array,
    formula: Formula,
    order: int,
    attributes: tuple[Any, ...],
    length: Length,
) -> Array:
    grad = out_grad * _derivative(x, formula, order + 1, attributes, length)
    return grad * _per_unit(x, None, length, attributes) if length else grad


def elementwise_rules(of: Op, formula: Formula, length: Length = None) -> tuple[Rule, Rule]:
    """For an op of one input: `formula(x, order, *attrs)` is its derivative of any order >= 1.

    With a `length`, it also takes a `unit`, and is multiplied by `unit ** (order - 1)`.
    """

    def grad(x: Array, out_grad: Array, **attrs: Any) -> Array:
        return out_grad * _derivative(x, formula, 1, tuple(map(attrs.get, of.attrs)), length)

    def double_grad(x: Array, out_grad: Array, grad_x_grad: Array, **attrs: Any) -> Any:
        attributes = tuple(map(attrs.get, of.attrs))
        step = grad_x_grad * _per_unit(x, None, length, attributes) if length else grad_x_grad
        curved = step * out_grad * _derivative(x, formula, 2, attributes, length)
        return curved, grad(x, grad_x_grad, **attrs)

    return _declare(of, grad, ["x", "out_grad", *of.attrs], double_grad, of.attrs)


def step_rules(of: Op) -> tuple[Rule, Rule]:
    """For an op that is constant between its jumps: every derivative is zero."""
    nothing = None if len(of.wrt) == 1 else (None,) * len(of.wrt)
    return _declare(of, lambda **_: nothing, ["out_grad"], lambda **_: None)


def decomposed_rules(of: Op) -> tuple[Rule, Rule]:
    """For an op made of other ops: the chain of their rules.

    JAX's transformations run that chain directly. These functions give it a name.
    """
    definition = definition_of(of)
    names = definition.signature.names
    smooth = [name for name in names if name in of.wrt]

    def pulled(f: Callable[..., Any], values: dict[str, Any], wrt: Sequence[str], seed: Any) -> Any:
        outs, pullback = jax.vjp(lambda *xs: f(values | dict(zip(wrt, xs))), *map(values.get, wrt))
        filled = lambda c, out: jax.tree.map(jnp.zeros_like, out) if c is None else c
        grads = pullback(jax.tree.map(filled, seed, outs, is_leaf=lambda c: c is None))
        return grads[0] if len(grads) == 1 else grads

    def grad(out_grad: Any, **values: Any) -> Any:
        return pulled(
            lambda values: definition.signature.call(of, values), values, of.wrt, out_grad
        )

    def double_grad(**values: Any) -> Any:
        seeds = tuple(values.pop(cotangent_name(name)) for name in of.wrt)
        seed = seeds[0] if len(seeds) == 1 else seeds
        return pulled(lambda values: grad(**values), values, [*smooth, "out_grad"], seed)

    return _declare(of, grad, [*names, "out_grad"], double_grad)


def _declare(
    of: Op, grad: Rule, needs: Sequence[str], double_grad: Rule, last: Sequence[str] = ()
) -> tuple[Rule, Rule]:
    seeds = [cotangent_name(name) for name in of.wrt]
    more = [*(name for name in needs if name not in last), *seeds, *last]
    return (
        of.grad(_named(f"{of.name}_grad", needs, grad)),
        of.double_grad(_named(f"{of.name}_double_grad", more, double_grad)),
    )


def _named(name: str, parameters: Sequence[str], body: Rule) -> Rule:
    """A function with this name and these parameters, which hands them to `body` by name."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(p, kind) for p in parameters])

    def rule(*args: Any, **kwargs: Any) -> Any:
        return body(**signature.bind(*args, **kwargs).arguments)

    rule.__name__ = rule.__qualname__ = name
    rule.__module__ = "composite_rules"
    rule.__signature__ = signature  # type: ignore[attr-defined]
    return rule
