"""What is known of an op. `prim.Op` is its public face."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from prim.core.errors import RuleError, describe, listing
from prim.core.signature import Rule, Signature, function_name

KINDS = ("linear", "bilinear", "elementwise", "composite")


class Definition:
    """An op's function, parameters, kind and rules.

    Attributes:
        is_ours: whether it is one of prim's ops, whose bodies are known to agree with their rules.
        rules: by role, "grad" or "double_grad".
        front: what runs first, on the arguments as the caller gave them.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        wrt: str | Sequence[str] | None,
        attrs: str | Sequence[str],
        name: str | None,
        kind: str | None,
        is_ours: bool,
    ) -> None:
        self.function, self.kind, self.is_ours = function, kind, is_ours
        self.short_name = getattr(function, "__name__", name or type(function).__name__)
        self.qualified_name = getattr(function, "__qualname__", self.short_name)
        module = getattr(function, "__module__", None) or "__main__"
        self.name = name or (self.short_name if self.is_ours else f"{module}.{self.qualified_name}")
        self.signature = Signature(self.name, function, wrt, attrs)
        self.wrt, self.attrs = self.signature.wrt, self.signature.attrs
        self.rules: dict[str, Rule] = {}
        self.front: Callable[..., Any] | None = None
        if kind is not None and kind not in KINDS:
            raise RuleError(f"{self.name}: kind is {kind!r}. Choose from: {listing(KINDS)}.")
        if kind == "bilinear" and len(self.wrt) != 2:
            raise RuleError(
                f"{self.name}: a bilinear op has two inputs in wrt, not: {listing(self.wrt)}."
            )

    def add_rule(self, role: str, rule: Callable[..., Any]) -> None:
        if role == "grad" and not self.wrt:
            raise RuleError(
                f"{self.name}: a grad rule needs an input in wrt. "
                f"Choose from: {listing(self.signature.inputs)}."
            )
        if role == "double_grad" and "grad" not in self.rules:
            raise RuleError(
                f"{self.name}: the double_grad rule {function_name(rule)!r} has no grad rule to be "
                f"the backward pass of. Declare one first, with @{self.short_name}.grad."
            )
        if role in self.rules:
            raise RuleError(
                f"{self.name} already has the {role} rule "
                f"{function_name(self.rules[role].function)!r}, so {function_name(rule)!r} cannot "
                "be one. To replace a rule, declare the op again."
            )
        self.rules[role] = self.signature.rule(rule, role, self.rules.get("grad"))

    def compute(self, arguments: dict[str, Any]) -> Any:
        """Run the op's own function. What JAX raises inside one of ours is given the op's name."""
        if not self.is_ours:
            return self.signature.call(self.function, arguments)
        try:
            with jax.numpy_rank_promotion("allow"):
                return self.signature.call(self.function, arguments)
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            if str(error).startswith(f"{self.name}:"):
                raise
            kept = (ValueError, IndexError, jax.dtypes.TypePromotionError)
            got = ", ".join(f"{name}={describe(value)}" for name, value in arguments.items())
            raise (type(error) if type(error) in kept else TypeError)(
                f"{self.name}: {str(error).rstrip('.')}. It got {got}; "
                f"help(prim.{self.name}) gives what it takes."
            ) from error
