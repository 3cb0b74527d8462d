"""Forward mode for a call that has only a backward rule."""

from typing import Any

from prim.core.errors import RuleError
from prim.core.primitive import BoundCall, memoized
from prim.graph import autodiff
from prim.graph.tracing import Traced
from prim.graph.types import Jaxpr, Mask, Values
from prim.graph.values import add_all, compact, masked, narrowed, selected, spread


class Tangent(BoundCall):
    """The linear map (residuals, tangents of the live operands) -> tangents of the active results.

    Reverse mode transposes it, which runs the rule. Forward mode evaluates it, which transposes
    the rule in its cotangent: for an op, that is the `out_grad` result of its double-grad rule.
    `of` is the `Application` that it is the tangent of.
    """

    role = "tangent"

    def __init__(self, of: Any, live: Mask, active: Mask) -> None:
        self.of, self.live, self.active, self.kept = of, live, active, of.kept(live)
        self.name, self.settings = f"{of.name}_jvp", of.settings
        residuals = selected([*of.in_avals, *of.out_avals], self.kept)
        self.residual_count = len(residuals)
        self.in_avals = [*residuals, *compact(autodiff.tangent_avals(of.in_avals, live))]
        self.out_avals = compact(autodiff.tangent_avals(of.out_avals, active))

    @memoized
    def transpose(self, linear: Mask, seeded: Mask) -> Traced:
        n = self.residual_count
        if any(linear[:n]):
            return super().transpose(linear, seeded)
        wanted = narrowed(self.live, linear[n:])
        pullback = self.of.pullback(wanted, narrowed(self.active, seeded))
        residuals = tuple(selected(pullback.inputs[: len(self.kept)], self.kept))
        inputs = residuals + (False,) * (len(linear) - n) + seeded
        outputs = (False,) * n + tuple(selected(pullback.outputs, self.live))
        return Traced(pullback.jaxpr, inputs, outputs)

    @memoized
    def body(self) -> Jaxpr:
        pullback = self.of.pullback(self.live, self.active)

        def transposed(*args: Any) -> Values:
            residuals, tangents = self._split(args)
            origin = spread(map(autodiff.any_cotangent, self.out_avals), self.active)
            pull = lambda *cotangents: pullback(*residuals, *cotangents)
            seeds = masked(tangents, pullback.outputs)
            return compact(autodiff.pull_back(pull, origin, self.active, seeds))

        try:
            return self.trace(transposed, self.in_avals).jaxpr
        except (ValueError, NotImplementedError) as error:
            op, rules = self.of.site.op, self.of.site.rules
            if "double_grad" not in rules:
                raise RuleError(
                    f"{op.name}: forward mode transposes the grad rule, and JAX cannot "
                    f"({error}). Give the op a double-grad rule, with @{op.short_name}.double_grad."
                ) from error
            if self.of.role != "grad" or "out" in rules["grad"].needs:
                raise
            return self.trace(self._by_symmetry, self.in_avals).jaxpr

    def _split(self, args: Any) -> tuple[Values, Values]:
        n = self.residual_count
        return spread(args[:n], self.kept), spread(args[n:], self.live)

    def _by_symmetry(self, *args: Any) -> Values:
        """The tangent of a grad rule whose double-grad rule JAX cannot transpose (a callback).

        The Hessian is symmetric, so the double-grad rule is its own transpose in the inputs. The
        grad rule is linear in `out_grad`, so it is its own tangent in that.
        """
        site, (residuals, tangents) = self.of.site, self._split(args)
        keys = self.of.in_keys
        values = {key: r for key, r in zip(keys, residuals) if r is not None}
        moved = {key: t for key, t in zip(keys, tangents) if t is not None}
        wanted = tuple(selected(self.of.out_keys, self.active))
        seeds = {key: t for key, t in moved.items() if key[0] == "out_grad"}
        terms = []
        if seeds:
            others = {key: value for key, value in values.items() if key[0] != "out_grad"}
            terms.append(site.apply_rule("grad", others | seeds, wanted))
        if len(seeds) < len(moved):
            inputs = {site.cotangent_key(key): t for key, t in moved.items() if key not in seeds}
            terms.append(site.apply_rule("double_grad", values | inputs, wanted))
        totals = [add_all(term.get(key) for term in terms) for key in wanted]
        return autodiff.or_zeros(totals, self.out_avals)
