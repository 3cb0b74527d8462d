"""The record of an op, its declaration, and the registry."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, TypeVar

import jax

from prim.core import compat, templates
from prim.core.binding import Site
from prim.core.compat import Aval, Settings
from prim.core.errors import RuleError
from prim.core.signature import Rule, Signature, listing
from prim.core.templates import Template

Function = TypeVar("Function", bound=Callable[..., Any])

KINDS = ("linear", "bilinear", "elementwise", "composite")

_registry: dict[str, "Op"] = {}


class Op:
    """A function with its rules. Make one with `prim.op`, and call it like the function.

    Attributes:
        name: its key in `prim.registry()`.
        wrt: the names of its differentiable inputs.
        attrs: the names of its static attributes.
        kind: its declared kind, or None.
    """

    __name__: str
    __qualname__: str

    def __init__(
        self,
        function: Callable[..., Any],
        wrt: str | Sequence[str] | None,
        attrs: str | Sequence[str],
        name: str | None,
        kind: str | None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__name__ = getattr(function, "__name__", name or type(function).__name__)
        self.__qualname__ = getattr(function, "__qualname__", self.__name__)
        module = getattr(function, "__module__", None) or "__main__"
        self._ours = module.startswith(("prim.", "composite_rules."))
        self.name = name or (self.__name__ if self._ours else f"{module}.{self.__qualname__}")
        self._function, self._signature = function, Signature(self.name, function, wrt, attrs)
        self.wrt, self.attrs, self.kind = self._signature.wrt, self._signature.attrs, kind
        self._rules: dict[str, Rule] = {}
        self._front: Callable[..., Any] | None = None
        self._is_attr = [name in self.attrs for name in self._signature.names]
        if kind is not None and kind not in KINDS:
            raise RuleError(f"{self.name}: kind is {kind!r}. Choose from: {listing(KINDS)}.")
        if kind == "bilinear" and len(self.wrt) != 2:
            raise RuleError(
                f"{self.name}: a bilinear op has two inputs in wrt, not: {listing(self.wrt)}."
            )

    def __repr__(self) -> str:
        return f"<op {self.name}({', '.join(self._signature.names)})>"

    def _repr_markdown_(self) -> str:
        lines = [f"**op** `{self.name}({', '.join(self._signature.names)})`", ""]
        lines.append(f"- differentiable in: {listing(f'`{name}`' for name in self.wrt)}")
        for role, rule in self._rules.items():
            lines.append(
                f"- {role.replace('_', '-')} rule: "
                f"`{_name_of(rule.function)}({', '.join(rule.needs)})`"
            )
        return "\n".join(lines)

    def __reduce__(self) -> str:
        return self.__qualname__

    def grad(self, rule: Function) -> Function:
        """Declare the op's backward pass. It returns one cotangent for each input in `wrt`."""
        if not self.wrt:
            raise RuleError(
                f"{self.name}: a grad rule needs an input in wrt. "
                f"Choose from: {listing(self._signature.inputs)}."
            )
        return self._declare("grad", rule)

    def double_grad(self, rule: Function) -> Function:
        """Declare the grad rule's backward pass.

        It returns one cotangent for each differentiable parameter of the grad rule, in their order.
        """
        if "grad" not in self._rules:
            raise RuleError(
                f"{self.name}: the double_grad rule {_name_of(rule)!r} has no grad rule to be the "
                f"backward pass of. Declare one first, with @{self.__name__}.grad."
            )
        return self._declare("double_grad", rule)

    def _declare(self, role: str, rule: Function) -> Function:
        if role in self._rules:
            raise RuleError(
                f"{self.name} already has the {role} rule "
                f"{_name_of(self._rules[role].function)!r}, "
                f"so {_name_of(rule)!r} cannot be one. To replace a rule, declare the op again."
            )
        self._rules[role] = self._signature.rule(rule, role, self._rules.get("grad"))
        _site.cache_clear()  # any op's body or rules may have called this one
        return rule

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = self._signature.bind(args, kwargs)
        return self._front(self._run, *values) if self._front else self._run(*values)

    def _run(self, *values: Any) -> Any:
        arrays: list[Any] = []
        given = []
        try:
            for value, is_attr in zip(values, self._is_attr):
                given.append(templates.static(value) if is_attr else templates.split(value, arrays))
        except templates.NotStatic as error:
            raise TypeError(
                f"{self.name}: {self._signature.names[len(given)]} must be known while tracing, "
                f"but holds {error}. Pass plain Python values, or mark it static in jax.jit."
            ) from None
        for array in arrays:
            if isinstance(array, jax.core.Tracer):
                return self._apply(tuple(given), *arrays)
        out = _eager(self, tuple(given))(*arrays)
        return templates.fill(out.template, out.arrays) if type(out) is _Packed else out

    def _apply(self, given: tuple[Template, ...], *arrays: Any) -> Any:
        avals = tuple(map(jax.typeof, arrays))
        if varying := frozenset().union(*map(compat.varying_axes, avals)):
            # In shard_map all operands vary alike, so that all cotangents do.
            arrays = tuple(compat.vary(x, varying) for x in arrays)
            avals = tuple(map(jax.typeof, arrays))
        site = _site(self, given, avals, Settings.current())
        return templates.fill(site.templates["out"], site.forward(*arrays))

    def _compute(self, arguments: dict[str, Any]) -> Any:
        """Run the op's own function. What JAX raises inside one of ours is given the op's name."""
        if not self._ours:
            return self._signature.call(self._function, arguments)
        try:
            with jax.numpy_rank_promotion("allow"):
                return self._signature.call(self._function, arguments)
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            if str(error).startswith(f"{self.name}:"):
                raise
            kind = type(error) if type(error) in (ValueError, IndexError) else TypeError
            kind = type(error) if isinstance(error, jax.dtypes.TypePromotionError) else kind
            got = ", ".join(f"{name}={describe(value)}" for name, value in arguments.items())
            raise kind(
                f"{self.name}: {str(error).rstrip('.')}. It got {got}; "
                f"help(prim.{self.name}) gives what it takes."
            ) from error


@functools.lru_cache(maxsize=8192)
def _site(op: Op, given: tuple[Template, ...], avals: tuple[Aval, ...], settings: Settings) -> Site:
    return Site(op, given, avals, settings)


@jax.tree_util.register_dataclass
@dataclass
class _Packed:
    """A result with static leaves, in a form that `jit` can return."""

    arrays: list[Any]
    template: Template = field(metadata={"static": True})


@functools.lru_cache(maxsize=2048)
def _eager(op: Op, given: tuple[Template, ...]) -> Callable[..., Any]:
    """The op under `jit`, whose dispatch on concrete arrays is far quicker than Python's."""

    def function(*arrays: Any) -> Any:
        out, outs = op._apply(given, *arrays), list[Any]()
        template = templates.split(out, outs)
        return _Packed(outs, template) if any(template[1]) else out

    function.__name__ = op.__name__
    return jax.jit(function, inline=compat.INLINE_EARLY)


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", repr(function))


def describe(value: Any) -> str:
    """A value as an error message shows it: arrays by dtype and shape."""
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(describe, value))}]"
    if hasattr(value, "dtype") and hasattr(value, "shape") and not isinstance(value, type):
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    return repr(value)


def op(
    function: Callable[..., Any] | None = None,
    /,
    *,
    wrt: str | Sequence[str] | None = None,
    attrs: str | Sequence[str] = (),
    name: str | None = None,
    kind: str | None = None,
) -> Any:
    """Declare a function as an op, whose derivatives come from the rules given to it.

    Args:
        wrt: the differentiable inputs; by default, all. The others are constants.
        attrs: the static attributes, which reach the function and its rules as Python values.
        name: its key in the registry; by default, `module.qualname`.
        kind: what the high-order operators may assume. "linear": its derivative in `wrt` is
            constant. "bilinear": it is linear in each of its two `wrt` inputs. "elementwise": each
            entry of the result depends on the same entry of the broadcast inputs. "composite": it
            is made of other ops, and their rules are its rules.

    >>> import jax, jax.numpy as jnp, prim
    >>> @prim.op(wrt=("x",), attrs=("beta",))
    ... def soft(x, beta=1.0):
    ...     return jnp.logaddexp(beta * x, 0) / beta
    >>> @soft.grad
    ... def soft_grad(x, out_grad, beta):
    ...     return out_grad * prim.sigmoid(beta * x)
    >>> print(jax.hessian(soft)(0.0))
    0.25
    """

    def declare(function: Callable[..., Any]) -> Op:
        if not callable(function):
            raise RuleError(f"prim.op decorates a function, but got {function!r}. Name it: wrt=...")
        new = Op(function, wrt, attrs, name, kind)
        if not new._ours and new.name in _registry and _registry[new.name]._ours:
            raise RuleError(f"{new.name} is the name of one of prim's ops. Choose another name.")
        if not (new._ours and new.name.startswith("_")):
            _registry[new.name] = new
        return new

    return declare if function is None else declare(function)


def front(of: Op) -> Callable[[Function], Function]:
    """Declare what runs before an op, on its arguments as the caller gave them.

    Only a front sees concrete values, such as indices to check. It is called with `run` and then
    each of the op's arguments, and returns `run(*arguments)` or the result of other ops.
    """

    def declare(function: Function) -> Function:
        of._front = function
        return function

    return declare


def registry() -> Mapping[str, Op]:
    """Every op by its name, read-only.

    >>> import prim
    >>> prim.registry()["index_add"].wrt
    ('x', 'value')
    """
    return MappingProxyType(_registry)
