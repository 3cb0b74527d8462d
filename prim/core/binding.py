"""Bind an op to its rules with `jax.custom_vjp`.

The op's backward pass is its grad rule, and the grad rule's backward pass is its double-grad
rule. A call with no rule behind it has its body differentiated; that body is made of ops, so every
higher order follows.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from prim.core import results, templates
from prim.core.definition import Definition
from prim.core.errors import RuleError
from prim.core.primitive import BoundCall, memoized
from prim.core.signature import Rule, cotangent_name
from prim.core.tangent import Tangent
from prim.core.templates import Template
from prim.graph import autodiff, caching, compat, fingerprint, tracing
from prim.graph.compat import Settings
from prim.graph.dataflow import among, dependents, is_inexact
from prim.graph.tracing import Traced
from prim.graph.types import Aval, Flat, Jaxpr, Mask, Values
from prim.graph.values import compact, masked, present, selected, spread

Key = tuple[str, int]  # one array: the name a rule knows it by, and its place in that pytree
RuleKey = tuple[str, tuple[Key, ...], tuple[Key, ...]]  # its role, its operands and its results


class Site:
    """An op at one signature: the structure and types of all that its rules can name."""

    def __init__(
        self, op: Definition, given: Sequence[Template], avals: Sequence[Aval], settings: Settings
    ) -> None:
        self.op, self.rules, self.settings = op, dict(op.rules), settings
        self.templates = dict(zip(op.signature.names, given))
        self._traced_rules: dict[RuleKey, Application] = {}
        keys = [key for name in op.signature.names for key in self.keys(name)]
        self.avals: dict[Key, Aval] = dict(zip(keys, avals, strict=True))
        with settings.entered():
            body = self._trace_forward(avals)
        self.avals.update(zip(self.keys("out"), body.out_avals))
        for name in (*op.signature.wrt, "out"):
            self.templates[cotangent_name(name)] = self.templates[name]
            for key in self.keys(name):
                self.avals[self.cotangent_key(key)] = self.avals[key].to_tangent_aval()
        self.forward = Application(self, "op", keys, self.keys("out"), body)

    def agrees_with(self, new: "Site") -> bool:
        """Whether a later trace of a user's op has the same body, and the same rules so far."""
        pairs = list(self._traced_rules.items())
        return (
            self.templates == new.templates
            and self.forward.fingerprint == new.forward.fingerprint
            and all(old.fingerprint == new._trace_rule(*key).fingerprint for key, old in pairs)
        )

    def keys(self, name: str) -> list[Key]:
        return [(name, i) for i in range(templates.count(self.templates[name]))]

    @staticmethod
    def cotangent_key(key: Key) -> Key:
        return cotangent_name(key[0]), key[1]

    def needs(self, role: str) -> set[str]:
        """What a rule names, with what the rule behind it names."""
        roles = ("grad", "double_grad") if role == "grad" else (role,)
        return {name for r in roles if r in self.rules for name in self.rules[r].needs}

    def arguments(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """The op's arguments by name, from its flat operands."""
        remaining = iter(arrays)
        return {n: templates.fill(self.templates[n], remaining) for n in self.op.signature.names}

    def attributes(self) -> dict[str, Any]:
        return {name: templates.fill(self.templates[name], ()) for name in self.op.attrs}

    def _trace_forward(self, avals: Sequence[Aval]) -> Jaxpr:
        try:
            return tracing.trace(self._forward, avals).jaxpr
        except Exception:
            if not any(map(compat.is_split, avals)):
                raise
        # JAX may have wanted an `out_sharding`, which ops do not take. Any other error comes again.
        outs = tracing.trace(self._forward, list(map(compat.unsplit, avals))).jaxpr.out_avals
        forward = compat.with_automatic_axes(
            self._forward, [compat.split_like(a, avals) for a in outs]
        )
        return tracing.trace(forward, avals).jaxpr

    def _forward(self, *arrays: Any) -> Values:
        outs: Values = []
        self.templates["out"] = templates.split(self.op.compute(self.arguments(arrays)), outs)
        # JAX 0.10 forgets that a sort's indices vary in shard_map, and then gets gradients wrong.
        varying = compat.varying_axes(jax.typeof(arrays[0])) if arrays else frozenset()
        return [compat.vary(out, varying) for out in outs]

    def apply_rule(
        self, role: str, known: dict[Key, Any], wanted: tuple[Key, ...]
    ) -> dict[Key, Any]:
        """Run a rule on those of the known arrays that it or the rule behind it names."""
        call = self.rule_call(role, known, wanted)
        if not call.out_keys:
            return {}
        return dict(zip(call.out_keys, call(*(known[key] for key in call.in_keys))))

    def rule_call(self, role: str, known: Iterable[Key], wanted: tuple[Key, ...]) -> "Application":
        needs = self.needs(role)
        asked = role, tuple(key for key in known if key[0] in needs), wanted
        if asked not in self._traced_rules:
            self._traced_rules[asked] = self._trace_rule(*asked)
        return self._traced_rules[asked]

    def _trace_rule(
        self, role: str, keys: tuple[Key, ...], wanted: tuple[Key, ...]
    ) -> "Application":
        run: Flat = partial(self._run_rule, role, keys, wanted)
        if any(map(compat.is_split, self.avals.values())):
            run = compat.with_automatic_axes(run, [self.avals[key] for key in wanted])
        traced = self.forward.trace(run, [self.avals[key] for key in keys]).without_zeros()
        return Application(self, role, keys, selected(wanted, traced.outputs), traced.jaxpr)

    def _run_rule(self, role: str, keys: Sequence[Key], wanted: Sequence[Key], *xs: Any) -> Values:
        rule = self.rules[role]
        rule_name, known = f"{self.op.name}_{role}", dict(zip(keys, xs))
        returned = rule.function(**{name: self._look_up(name, known) for name in rule.needs})
        found = results.one_for_each(
            rule_name, returned, {name: self.templates[name] for name in rule.results}
        )
        out_shapes = [self.avals[key].shape for key in self.keys("out")]
        seed_shapes = [jnp.shape(x) for key, x in known.items() if key[0].startswith("grad_")]

        def fitted(name: str, i: int) -> Any:
            cotangent = found[name][i] if name in found else None
            if cotangent is None:
                return None
            # The tangent of a broadcast operand is still to be broadcast.
            narrow = name == "out_grad" and results.is_broadcast_of(
                jnp.shape(cotangent), seed_shapes
            )
            return results.conform(
                rule_name, name, cotangent, self.avals[name, i], out_shapes, narrow
            )

        return [fitted(*key) for key in wanted]

    def _look_up(self, name: str, known: dict[Key, Any]) -> Any:
        """The value of one of a rule's parameters."""
        if name not in self.templates:
            name = name.removesuffix("_shape")
            shapes = [self.avals[key].shape for key in self.keys(name)]
            return templates.fill(self.templates[name], shapes, keep_static=False)
        arrays = [known.get(key) for key in self.keys(name)]
        if name == "out" or name in self.op.signature.names:
            # An array that was not kept does not reach a wanted result, so zeros can stand in.
            avals = [self.avals[key] for key in self.keys(name)]
            arrays = [compat.unsplit_zeros(a) if x is None else x for x, a in zip(arrays, avals)]
            return templates.fill(self.templates[name], arrays)
        if not compact(arrays):
            return None
        return templates.fill(self.templates[name], arrays, keep_static=False)


class Application(BoundCall):
    """A call of an op, of its grad rule or of its double-grad rule."""

    def __init__(
        self,
        site: Site,
        role: str,
        in_keys: Sequence[Key],
        out_keys: Sequence[Key],
        body: Jaxpr,
    ) -> None:
        op = site.op
        self.site, self.role, self.settings = site, role, site.settings
        self.name = op.name if role == "op" else f"{op.name}_{role}"
        self.in_keys, self.out_keys, self._body = in_keys, out_keys, body
        self.in_avals, self.out_avals, self.effects = body.in_avals, body.out_avals, body.effects
        self.backward_role = {"op": "grad", "grad": "double_grad"}.get(role, "")
        # The rules of our own composites only give a name to the chain of their parts' rules.
        is_chain = op.is_ours and op.kind == "composite"
        self.backward: Rule | None = None if is_chain else site.rules.get(self.backward_role)
        self.kind = op.kind if role == "op" else None
        self.is_ours, self.has_rule = op.is_ours, self.backward is not None
        if any(isinstance(constant, jax.core.Tracer) for constant in body.consts):
            raise RuleError(
                f"{self.name} closes over a value that JAX is tracing, which its rules cannot see. "
                "Pass the value to the op as an input."
            )
        self.fingerprint: Hashable = None
        if not op.is_ours:  # what a user's function closes over may change
            self._body = caching.owned(body)
            try:
                self.fingerprint = tuple(out_keys), fingerprint.of_jaxpr(self._body)
            except TypeError:  # it closes over a random key
                self.fingerprint = object()

    def body(self) -> Jaxpr:
        return self._body

    @memoized
    def compiled(self) -> Callable[..., Values]:
        if self.is_ours:
            return jax.jit(self.run)
        return caching.compiled(self.run, list(self.in_avals), is_traced=False)

    def attributes(self) -> dict[str, object]:
        return self.site.attributes()

    @memoized
    def differentiable(self) -> Mask:
        signature = self.site.op.signature
        constant = set(signature.inputs) - set(signature.wrt)
        if self.backward:
            constant = set(self.site.templates) - set(self.backward.results)
        smooth = super().differentiable()
        return tuple(s and name not in constant for s, (name, _) in zip(smooth, self.in_keys))

    def kept(self, live: Mask) -> Mask:
        """Which operands and results the backward pass of the live operands keeps."""
        needs = self.site.needs(self.backward_role)
        names = {name for name, _ in selected(self.in_keys, live)}
        if self.role == "op" and self.site.op.kind == "bilinear" and len(names) == 1:
            needs -= names  # a factor's gradient does not depend on that factor
        inputs = tuple(name in needs for name, _ in self.in_keys)
        return inputs + (self.role == "op" and "out" in needs,) * len(self.out_keys)

    def push_forward(self, xs: Sequence[Any], tangents: Sequence[Any]) -> tuple[Values, Values]:
        if self.backward is None:
            return super().push_forward(xs, tangents)
        outs, tangent = self(*xs), self.tangent(present(tangents))
        if tangent is None:
            return outs, [None] * len(outs)
        operands = [*masked([*xs, *outs], tangent.kept), *masked(tangents, tangent.live)]
        return outs, spread(tangent(*compact(operands)), tangent.active)

    @memoized
    def tangent(self, live: Mask) -> Tangent | None:
        """The call's tangent map, less the parts known to be zero. None if all of it is."""
        active = tuple(map(is_inexact, self.out_avals))
        if sum(active) == 1:  # then this is the one pullback that can be asked for
            live = self.pullback(live, active).outputs
        elif self.role == "grad":
            reached = among(self._body.outvars, dependents(self._body, live))
            active = reached if any(reached) else active
        return Tangent(self, live, active) if any(live) and any(active) else None

    @memoized
    def pullback(self, live: Mask, seeded: Mask) -> Traced:
        """(operands, results, cotangents) -> the cotangents of the live operands."""
        n, kept = len(live), self.kept(live)
        avals = [*self.in_avals, *self.out_avals]

        def pullback(*args: Any) -> Values:
            values = autodiff.or_zeros(args, avals)
            function = partial(self._with_custom_vjp(live), values[n:])
            return autodiff.pull_back(function, values[:n], live, args[len(avals) :])

        seeds = autodiff.tangent_avals(self.out_avals, seeded)
        return self.trace(pullback, [*masked(avals, kept), *seeds]).without_zeros()

    def _with_custom_vjp(self, live: Mask) -> Any:
        """The call as a `jax.custom_vjp` function. Its results are given, not computed again."""
        keys, kept = [*self.in_keys, *self.out_keys], self.kept(live)

        def forward(outs: Any, *xs: Any) -> tuple[Values, Values]:
            outs, xs = jax.custom_derivatives.custom_vjp_primal_tree_values((outs, xs))
            return outs, masked([*xs, *outs], kept)

        def backward(residuals: Values, cotangents: Values) -> tuple[Any, ...]:
            known = {key: x for key, x in zip(keys, residuals) if x is not None}
            for key, cotangent in zip(self.out_keys, cotangents):
                if not isinstance(cotangent, SymbolicZero):
                    known[self.site.cotangent_key(key)] = cotangent
            wanted = tuple(selected(self.in_keys, live))
            grads = self.site.apply_rule(self.backward_role, known, wanted)
            return None, *map(grads.get, self.in_keys)

        function = jax.custom_vjp(lambda outs, *xs: outs)
        function.defvjp(forward, backward, symbolic_zeros=True)
        return function
