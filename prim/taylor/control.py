"""Jets through `scan`, `while_loop`, `cond`, `checkpoint` and `shard_map`.

Across these boundaries a value is a pytree (value, along, top), with None for a zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.sharding import PartitionSpec

from prim.core import compat, jaxprs
from prim.taylor.jet import Space

Flat = tuple[Any, tuple[Any, ...], Any]
Run = Callable[[ClosedJaxpr, Sequence[Flat]], list[Flat]]


def through(eqn: JaxprEqn, xs: list[Flat], run: Run, space: Space) -> list[Flat]:
    rule = {"scan": _scan, "while": _while, "cond": _cond, "shard_map": _shard_map}
    return rule.get(eqn.primitive.name, _region)(eqn, xs, run, space)


def _filled(xs: Sequence[Flat], like: Sequence[Flat], space: Space) -> list[Flat]:
    """xs, with zeros for the coefficients that they lack and `like` has."""

    def fill(x: Flat, other: Flat) -> Flat:
        zero = lambda: jnp.zeros_like(x[0])
        lacks = lambda c, d: c is None and d is not None
        along = tuple(space.repeated(zero()) if lacks(c, d) else c for c, d in zip(x[1], other[1]))
        return x[0], along, zero() if lacks(x[2], other[2]) else x[2]

    return list(map(fill, xs, like))


def _steady(
    carry: list[Flat], step: Callable[[list[Flat]], list[Flat]], space: Space
) -> list[Flat]:
    """The carry, with every coefficient that some iteration makes nonzero."""
    while True:
        grown = _filled(carry, jax.eval_shape(step, carry), space)
        if len(jax.tree.leaves(grown)) == len(jax.tree.leaves(carry)):
            return carry
        carry = grown


def _scan(eqn: JaxprEqn, xs: list[Flat], run: Run, space: Space) -> list[Flat]:
    fixed, carried = compat.scan_arity(eqn)
    constants, carry, sequences = xs[:fixed], xs[fixed : fixed + carried], xs[fixed + carried :]

    def swapped(xs: list[Flat]) -> list[Flat]:
        """Steps and slots each want to be the first axis."""
        swap = lambda c: jnp.swapaxes(c, 0, 1) if space.is_stacked else c
        return [(value, jax.tree.map(swap, along), top) for value, along, top in xs]

    def step(carry: list[Flat], items: list[Flat]) -> tuple[list[Flat], list[Flat]]:
        outs = run(eqn.params["jaxpr"], [*constants, *carry, *items])
        return _filled(outs[:carried], carry, space), outs[carried:]

    sequences = swapped(sequences)
    first = lambda a: jnp.zeros_like(a, shape=a.shape[1:]) if len(a) == 0 else a[0]
    carry = _steady(carry, lambda carry: step(carry, jax.tree.map(first, sequences))[0], space)
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(step, carry, sequences, **options)
    return [*carry, *swapped(stacked)]


def _while(eqn: JaxprEqn, xs: list[Flat], run: Run, space: Space) -> list[Flat]:
    for_test, for_body = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    constants, carry = xs[for_test : for_test + for_body], xs[for_test + for_body :]

    def test(carry: list[Flat]) -> Any:
        values = [x[0] for x in (*xs[:for_test], *carry)]
        return jaxprs.evaluate(eqn.params["cond_jaxpr"], values)[0]

    def step(carry: list[Flat]) -> list[Flat]:
        outs = _filled(run(eqn.params["body_jaxpr"], [*constants, *carry]), carry, space)
        if not eqn.params["cond_jaxpr"].out_avals[0].ndim:
            return outs
        going = test(carry)  # under vmap, the examples that have finished stand still

        def held(new: Flat, old: Flat) -> Flat:
            mask = going.reshape(going.shape + (1,) * (jnp.ndim(new[0]) - going.ndim))
            return jax.tree.map(lambda a, b: jnp.where(mask, a, b), new, old)

        return list(map(held, outs, _filled(carry, outs, space)))

    return lax.while_loop(lambda carry: test(carry).any(), step, _steady(carry, step, space))


def _cond(eqn: JaxprEqn, xs: list[Flat], run: Run, space: Space) -> list[Flat]:
    branches = eqn.params["branches"]
    patterns = [jax.eval_shape(lambda body=body: run(body, xs[1:])) for body in branches]

    def branch(body: ClosedJaxpr) -> list[Flat]:
        outs = run(body, xs[1:])
        for pattern in patterns:
            outs = _filled(outs, pattern, space)
        return outs

    functions = [lambda body=body: branch(body) for body in branches]
    if platforms := eqn.params.get("branches_platforms"):
        named = {name: f for names, f in zip(platforms, functions) for name in names or ["default"]}
        return lax.platform_dependent(**named)
    return lax.switch(xs[0][0], functions)


def _region(eqn: JaxprEqn, xs: list[Flat], run: Run, space: Space) -> list[Flat]:
    body = lambda xs: run(compat.closed(eqn.params["jaxpr"]), xs)
    if eqn.primitive.name == "jit":
        return body(xs)
    return jax.checkpoint(
        body, prevent_cse=bool(eqn.params["prevent_cse"]), policy=eqn.params["policy"]
    )(xs)


def _shard_map(eqn: JaxprEqn, xs: list[Flat], run: Run, space: Space) -> list[Flat]:
    def specs(given: Sequence[Any]) -> tuple[Any, ...]:
        slots = (None,) * space.is_stacked
        return tuple((spec, PartitionSpec(*slots, *spec), spec) for spec in given)

    params = eqn.params | {name: specs(eqn.params[name]) for name in ("in_specs", "out_specs")}
    body = lambda *xs: tuple(run(compat.closed(eqn.params["jaxpr"]), xs))
    return list(compat.rebuild_region(eqn.replace(params=params), body)(*xs))
