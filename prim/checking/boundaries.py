"""Ties: the selections that sit exactly on their boundary, in entries that vary and are used."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util

from prim.checking.derivatives import uneven
from prim.graph import bodies, compat, jaxprs, library, walker
from prim.graph.calls import call_of
from prim.graph.dataflow import active_variables, among, is_complex, is_copy, is_inexact
from prim.graph.dependence import Entries, either
from prim.graph.equations import name_of, traits_of
from prim.graph.traits import Layout, Selects
from prim.graph.types import Array, Eqn, Jaxpr, Value, Values, Var
from prim.rewriting.limits.powers import without_derivatives
from prim.rewriting.masking.constant import COMPARISONS, only_selects
from prim.rewriting.staging import rewrite

Watch = Callable[[Eqn, Array, Values], Values]  # (a selection, its ties, its results) -> results

_NAMES = {"select_n": "where", "max": "maximum", "min": "minimum", "clamp": "clip"}
_LOGIC = (lax.not_p, lax.and_p, lax.or_p, lax.xor_p)


@dataclass(frozen=True)
class Tie:
    """A selection on its boundary. Derivatives there are the selected branch's.

    Attributes:
        op, source: the selection, and the file and line that call it.
        entry: the first entry of its result that is tied.
    """

    op: str
    source: str
    entry: tuple[int, ...]

    def __str__(self) -> str:
        return (
            f"Tie: {self.op}, at {self.source}, is on its boundary at entry {self.entry}. "
            "The derivatives there are the selected branch's, and may not be the function's."
        )


def find_ties(jaxpr: Jaxpr, inputs: Values) -> tuple[Tie, ...]:
    """In the order that they run."""
    jaxpr, seen = _opened(jaxpr), defaultdict[Eqn, list[np.ndarray]](list)

    def record(eqn: Eqn, entries: Array, ys: Values) -> Values:
        runs = seen[eqn]
        jax.debug.callback(lambda entries: runs.append(np.asarray(entries)), entries)
        return ys

    def at(point: Values) -> dict[Eqn, list[np.ndarray]]:
        for runs in seen.values():
            runs.clear()
        jax.block_until_ready(watched(point))
        jax.effects_barrier()
        return {eqn: list(runs) for eqn, runs in seen.items() if np.any(runs)}

    is_selection = lambda eqn: eqn.primitive in (*COMPARISONS, lax.abs_p, lax.sign_p) or _picks(eqn)
    if not any(map(is_selection, walker.equations(jaxpr))):
        return ()
    watched = jax.jit(partial(_run, record, jaxpr))
    if not (here := at(inputs)):
        return ()
    # What is tied at a point nearby too does not vary, as a point's distance to itself does not.
    rng = np.random.default_rng(0)
    step = lambda x: rng.uniform(1, 2, x.shape) * jnp.finfo(x.dtype).eps ** 0.25
    nearby = at([(x + step(x) * jnp.where(x == 0, 1, x)).astype(x.dtype) for x in inputs])
    tied = {}
    for eqn, runs in here.items():
        still = np.array(nearby[eqn] if len(nearby.get(eqn, ())) == len(runs) else False)
        if (entries := (np.array(runs) & ~still).any(0)).any():
            tied[eqn] = entries
    ties = (
        Tie(_name(eqn), source_info_util.summarize(eqn.source_info), tuple(found[0].tolist()))
        for eqn, entries in _used(jaxpr, inputs, tied).items()
        if len(found := np.argwhere(entries))
    )
    return tuple(dict.fromkeys(ties))


def _used(jaxpr: Jaxpr, inputs: Values, tied: dict[Eqn, np.ndarray]) -> dict[Eqn, np.ndarray]:
    """Each tied entry gets a slope of NaN, which `rewrite` stops only if the entry is discarded."""

    def total(probes: Values, inputs: Values) -> Value:
        def probed(eqn: Eqn, entries: Array, ys: Values) -> Values:
            if eqn not in tied:
                return ys
            probe = jnp.where(entries & tied[eqn], probes[list(tied).index(eqn)], 0)
            mark = without_derivatives(probe, jnp.array(1), 1)
            return [y + mark.astype(y.dtype) if is_inexact(jax.typeof(y)) else y for y in ys]

        return sum((y * uneven(y)).real.sum() for y in _run(probed, jaxpr, inputs))

    if not tied:
        return tied
    probes = [jnp.zeros(entries.shape) for entries in tied.values()]
    try:
        slopes = jax.jit(jax.grad(rewrite(total)))(probes, inputs)
    except ValueError:  # a while_loop
        return tied
    return {eqn: np.isnan(slope) for eqn, slope in zip(tied, slopes)}


def _opened(jaxpr: Jaxpr) -> Jaxpr:
    """A smooth function stays whole, whatever it selects inside."""

    def opens(eqn: Eqn) -> bool:
        if call := call_of(eqn):
            return call.role == "region" or (only_selects(eqn) and not _picks(eqn))
        return only_selects(eqn) or (bodies.is_plain(eqn) and not library.function_of(eqn))

    jaxpr = walker.inline(jaxpr, opens)
    eqns = [eqn if bodies.is_group(eqn) else bodies.with_bodies(eqn, _opened) for eqn in jaxpr.eqns]
    return compat.build_jaxpr(jaxpr, eqns=eqns)


def _picks(eqn: Eqn) -> bool:
    row = traits_of(eqn)
    return row.layout is Layout.ENTRYWISE and row.selects not in (None, Selects.CASE)


def _name(eqn: Eqn) -> str:
    return "mask" if is_copy(eqn) else _NAMES.get(name_of(eqn), name_of(eqn))


def _run(watch: Watch, jaxpr: Jaxpr, args: Sequence[Value]) -> Values:
    active = active_variables(jaxpr, (True,) * len(jaxpr.invars))
    turning: dict[Var, Entries] = {}  # for each predicate, where it is about to change

    def apply(eqn: Eqn, xs: Values) -> Values:
        if bodies.is_group(eqn):
            return jaxprs.bind(eqn, xs)
        if bodies.form_of(eqn) in bodies.CONTROL:  # with `extra`, a body may close over tracers
            ys = bodies.rebuild(eqn, xs, partial(_run, watch), extra=[])
        else:
            ys = jaxprs.bind(eqn, xs)
        given = [turning[x] if s else None for x, s in zip(eqn.invars, among(eqn.invars, turning))]
        moves = any(among(eqn.invars, active)) and not is_complex(eqn.invars[0].aval)
        entries = _on_its_boundary(eqn, lax.stop_gradient(xs)) if moves else None
        if eqn.primitive in _LOGIC:
            entries = either(given)
        elif given and given[0] is not None:
            if is_copy(eqn) and traits_of(eqn).layout is Layout.MOVES:
                entries = jaxprs.bind(eqn, given)[0]
            elif is_copy(eqn) or eqn.primitive in (lax.select_n_p, lax.cond_p):
                entries = given[0]
        if entries is None or not ys:
            return ys
        if eqn.primitive is not lax.cond_p:
            entries = jnp.broadcast_to(entries, jnp.shape(ys[0]))
        if any(is_inexact(var.aval) for var in eqn.outvars):
            return watch(eqn, entries, ys)
        turning[eqn.outvars[0]] = entries
        return ys

    return jaxprs.evaluate(jaxpr, args, apply)


def _on_its_boundary(eqn: Eqn, xs: Values) -> Entries:
    if eqn.primitive in (lax.abs_p, lax.sign_p) or (_picks(eqn) and len(xs) == 1):
        return xs[0] == 0
    if eqn.primitive in COMPARISONS or _picks(eqn):
        return either(jnp.equal(a, b) & jnp.isfinite(a) for a, b in zip(xs, xs[1:]))
    return None
