"""Open and rebuild the equations that hold jaxprs."""

import functools
import itertools
import os
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util
from jax.extend.core import primitives
from jax.sharding import PartitionSpec

from prim.graph import compat, jaxprs
from prim.graph.calls import call_of
from prim.graph.traits import OPAQUE, Form, primitive_traits
from prim.graph.types import Eqn, Jaxpr, Value, Values

# The name of a custom JVP of ours that only saves work, so that its function may be opened.
SHORTCUT = "prim_shortcut"

# The platforms of a `platform_dependent` that always takes its default outside a Pallas kernel.
FOR_PALLAS = (("mosaic",), None)

# The forms that `rebuild` takes.
CONTROL = frozenset(Form) - {Form.CUSTOM, Form.CALL}

Fact = TypeVar("Fact", bound=Callable[..., object])
Run = Callable[[Jaxpr, Values], Values]


def form_of(eqn: Eqn) -> Form | None:
    if call_of(eqn):
        return Form.CALL
    if eqn.primitive is primitives.jit_p and compat.pins_sharding(eqn):
        return Form.WRAPPER
    return primitive_traits(eqn).form


def once_for_each_body(fact: Fact) -> Fact:
    """Keep a fact about a call, a group or a custom rule for as long as that lives."""
    known: dict[Hashable, object] = {}

    @functools.wraps(fact)
    def lookup(eqn: Eqn, *args: Hashable) -> object:
        if form_of(eqn) is Form.CUSTOM:
            holders = compat.rule_holders(eqn)
        else:
            holders = [call_of(eqn) or next(iter(core.jaxprs_in_params(eqn.params)))]
        key = *map(id, holders), *(atom.aval for atom in eqn.invars), len(eqn.outvars), args
        if key not in known:
            known[key] = fact(eqn, *args)
            for holder in holders:
                weakref.finalize(holder, known.pop, key, None)
        return known[key]

    return lookup  # type: ignore[return-value]


def bodies_of(eqn: Eqn) -> list[Jaxpr]:
    """What the equation runs: each branch, a loop's step and then its test, or its one body."""
    form, params = form_of(eqn), eqn.params
    if form is None:
        return []
    if form is Form.CALL:
        return [params["call"].body()]
    if form is Form.CUSTOM:
        return [compat.custom_body(eqn)]
    if form is Form.CHECKPOINT:
        params = compat.checkpoint_params(eqn)
    names = "jaxpr", "call_jaxpr", "call", "body_jaxpr", "cond_jaxpr"
    found = params.get("branches") or [params[name] for name in names if name in params]
    return list(map(compat.closed, found))


def source_of(eqn: Eqn) -> core.DebugInfo | None:
    """The name and file of the function that a group or a custom rule calls. They are only hints:
    a wrapper takes them from what it wraps."""
    form = form_of(eqn)
    if form is Form.CUSTOM:
        return compat.custom_source(eqn)
    return bodies_of(eqn)[0].jaxpr.debug_info if form is Form.GROUP else None


def is_named_by_jax(eqn: Eqn) -> bool:
    """Whether that file is one of JAX's."""
    source = source_of(eqn)
    return bool(source and (source.func_filename or "").startswith(jax.__path__[0] + os.sep))


def is_group(eqn: Eqn) -> bool:
    return form_of(eqn) is Form.GROUP


def is_plain(eqn: Eqn) -> bool:
    """Whether its body can take its place, with the same values and the same derivatives."""
    if call := call_of(eqn):
        is_multilinear = call.is_ours and call.kind in ("linear", "bilinear")
        return (is_multilinear or not call.has_rule) and not call.holds_floats_constant()
    if form_of(eqn) is Form.CUSTOM:
        return getattr(source_of(eqn), "func_name", None) == SHORTCUT
    return is_group(eqn)


def warn_if_sealed(eqn: Eqn) -> None:
    """For a tool that has to see inside every body, and is about to pass this equation by."""
    is_opaque = form_of(eqn) is None and primitive_traits(eqn) is OPAQUE
    if is_opaque and any(core.jaxprs_in_params(eqn.params)):
        warnings.warn(
            f"prim cannot open {eqn.primitive.name} at "
            f"{source_info_util.summarize(eqn.source_info)}, so what it runs gets no repairs and "
            "no checks. Apply prim's function inside it.",
            stacklevel=2,
        )


def with_bodies(eqn: Eqn, change: Callable[[Jaxpr], Jaxpr]) -> Eqn:
    """The equation with each body of its control flow changed into another of the same type."""

    def visit(param: object) -> object:
        if isinstance(param, core.ClosedJaxpr):
            return change(param)
        if isinstance(param, core.Jaxpr):
            return change(compat.closed(param)).jaxpr
        return tuple(map(visit, param)) if type(param) is tuple else param

    if form_of(eqn) not in CONTROL:
        return eqn
    return eqn.replace(params={name: visit(param) for name, param in eqn.params.items()})


def loop_parts(eqn: Eqn, xs: Values) -> tuple[Values, Values, Values]:
    """A loop's operands: its step's constants, its carry, and a scan's sequences or a test's
    constants."""
    if form_of(eqn) is Form.SCAN:
        fixed, carried = compat.scan_arity(eqn)
        return xs[:fixed], xs[fixed : fixed + carried], xs[fixed + carried :]
    tested, fixed = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    return xs[tested : tested + fixed], xs[tested + fixed :], xs[:tested]


def scan_like(
    eqn: Eqn, step: Callable[..., Value], carry: Value, xs: Value, turned: bool = False
) -> Value:
    """`lax.scan` over the same steps as the equation, or over them backwards."""
    length, reverse, unroll = (eqn.params[name] for name in ("length", "reverse", "unroll"))
    return lax.scan(step, carry, xs, length, reverse != turned, unroll)


def switch_like(eqn: Eqn, index: Value, branches: Sequence[Callable[[], Value]]) -> Value:
    """The branch that a `cond` equation takes."""
    if platforms := eqn.params.get("branches_platforms"):
        named = {name: f for names, f in zip(platforms, branches) for name in names or ["default"]}
        return lax.platform_dependent(**named)
    return lax.switch(index, branches)


class Carrier:
    """How an interpreter's values cross a body's boundary as pytrees. This one is for arrays."""

    def value(self, x: Value) -> Value:
        """The array that the equation itself would have had."""
        return x

    def filled(self, x: Value, like: Value) -> Value:
        """x, with zeros for the parts that it lacks and `like` has."""
        return x

    def widest(self, x: Value, before: Value) -> Value:
        """A loop's carry that has grown again since `before`, in a form that grows no further."""
        return x

    def as_steps(self, x: Value) -> Value:
        """A scan's sequence, with the steps first in each part."""
        return x

    def from_steps(self, x: Value) -> Value:
        """The other way round, for what a scan has stacked."""
        return x

    def spec(self, spec: PartitionSpec) -> Value:
        return spec


ARRAYS = Carrier()


def rebuild(
    eqn: Eqn, xs: Values, run: Run, carrier: Carrier = ARRAYS, extra: Values | None = None
) -> Values:
    """Run control flow, with `run(body, operands)` in the place of each of its bodies.

    `extra` follows each body's operands. A scan takes one item of each at each step.
    """
    form, bodies, more = form_of(eqn), bodies_of(eqn), extra or []
    if form is Form.CHECKPOINT:
        params = compat.checkpoint_params(eqn)
        prevent_cse = params["prevent_cse"] if carrier is ARRAYS else bool(params["prevent_cse"])
        body = lambda *xs: run(bodies[0], [*xs, *more])
        return jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])(*xs)
    if form is Form.SHARD_MAP:
        return _shard_map(eqn, xs, partial(run, bodies[0]), carrier)
    if form is not Form.GROUP and carrier is ARRAYS and extra is None:  # every parameter stays
        retraced = lambda body: jax.make_jaxpr(lambda *xs: run(body, list(xs)))(*body.in_avals)
        return jaxprs.bind(with_bodies(eqn, retraced), xs)
    if form is Form.COND:
        branches = [partial(run, body, xs[1:] + more) for body in bodies]
        return switch_like(eqn, carrier.value(xs[0]), _alike(branches, carrier))
    if form is Form.SCAN:
        return _scan(eqn, xs, more, partial(run, bodies[0]), carrier)
    if form is Form.WHILE:
        return _while(eqn, xs, partial(run, bodies[0]), carrier)
    return run(bodies[0], xs + more)


Step = Callable[[Values], Values]


def _filled(xs: Values, like: Values, carrier: Carrier) -> Values:
    return list(map(carrier.filled, xs, like))


def _alike(
    branches: Sequence[Callable[[], Values]], carrier: Carrier
) -> list[Callable[[], Values]]:
    """The branches, each giving every part that some branch gives."""
    patterns = [] if carrier is ARRAYS else [jax.eval_shape(branch) for branch in branches]
    fill = partial(functools.reduce, partial(_filled, carrier=carrier), patterns)
    return [lambda branch=branch: fill(branch()) for branch in branches]  # type: ignore[misc]


def _steady(carry: Values, step: Step, carrier: Carrier) -> Values:
    """The carry, with every part that some iteration gives it."""
    for rounds in () if carrier is ARRAYS else itertools.count():
        grown = _filled(carry, jax.eval_shape(step, carry), carrier)
        if [jax.tree.structure(grown)] == [jax.tree.structure(carry)]:
            break
        carry = grown if rounds < 2 else list(map(carrier.widest, grown, carry))
    return carry


def _scan(eqn: Eqn, xs: Values, more: Values, run: Step, carrier: Carrier) -> Values:
    constants, carry, sequences = loop_parts(eqn, xs)
    sequences = [*map(carrier.as_steps, sequences), *more]

    def step(carry: Values, items: Values) -> tuple[Values, Values]:
        outs = run([*constants, *carry, *items])
        return _filled(outs, carry, carrier), outs[len(carry) :]

    first = lambda a: jnp.zeros_like(a, shape=a.shape[1:]) if len(a) == 0 else a[0]
    carry = _steady(carry, lambda carry: step(carry, jax.tree.map(first, sequences))[0], carrier)
    carry, stacked = scan_like(eqn, step, carry, sequences)
    return [*carry, *map(carrier.from_steps, stacked)]


def _while(eqn: Eqn, xs: Values, run: Step, carrier: Carrier) -> Values:
    (constants, carry, tested), test = loop_parts(eqn, xs), bodies_of(eqn)[1]
    going = lambda carry: jaxprs.evaluate(test, list(map(carrier.value, tested + carry)))[0]

    def step(carry: Values) -> Values:
        outs = _filled(run(constants + carry), carry, carrier)
        if not test.out_avals[0].ndim:
            return outs
        flags = going(carry)  # under vmap, the examples that have finished stand still

        def held(new: Value, old: Value) -> Value:
            mask = flags.reshape(flags.shape + (1,) * (jnp.ndim(carrier.value(new)) - flags.ndim))
            return jax.tree.map(partial(jnp.where, mask), new, old)

        return list(map(held, outs, _filled(carry, outs, carrier)))

    return lax.while_loop(lambda carry: going(carry).any(), step, _steady(carry, step, carrier))


def _shard_map(eqn: Eqn, xs: Values, run: Step, carrier: Carrier) -> Values:
    return jax.shard_map(
        lambda *xs: run(list(xs)),
        mesh=eqn.params["mesh"],
        in_specs=tuple(map(carrier.spec, eqn.params["in_specs"])),
        out_specs=list(map(carrier.spec, eqn.params["out_specs"])),
        axis_names=compat.manual_axes(eqn),
        check_vma=eqn.params["check_vma"],
    )(*xs)
