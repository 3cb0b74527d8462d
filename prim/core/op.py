"""How ops and their rules are declared, and the registry."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

from prim.core import dispatch
from prim.core.definition import Definition
from prim.core.errors import RuleError, listing
from prim.core.signature import function_name

Function = TypeVar("Function", bound=Callable[..., Any])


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

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        self.__name__, self.__qualname__ = definition.short_name, definition.qualified_name
        self.name, self.kind = definition.name, definition.kind
        self.wrt, self.attrs = definition.wrt, definition.attrs
        self._definition = definition

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return dispatch.call(self._definition, self._definition.signature.bind(args, kwargs))

    def grad(self, rule: Function) -> Function:
        """Declare the op's backward pass. It returns one cotangent for each input in `wrt`."""
        return self._declare("grad", rule)

    def double_grad(self, rule: Function) -> Function:
        """Declare the grad rule's backward pass.

        It returns one cotangent for each differentiable parameter of the grad rule, in their order.
        """
        return self._declare("double_grad", rule)

    def _declare(self, role: str, rule: Function) -> Function:
        self._definition.add_rule(role, rule)
        dispatch.forget_traces()
        return rule

    def __reduce__(self) -> str:
        return self.__qualname__

    def _heading(self) -> str:
        return f"{self.name}({', '.join(self._definition.signature.names)})"

    def __repr__(self) -> str:
        return f"<op {self._heading()}>"

    def _repr_markdown_(self) -> str:
        lines = [f"**op** `{self._heading()}`", ""]
        lines.append(f"- differentiable in: {listing(f'`{name}`' for name in self.wrt)}")
        for role, rule in self._definition.rules.items():
            call = f"{function_name(rule.function)}({', '.join(rule.needs)})"
            lines.append(f"- {role.replace('_', '-')} rule: `{call}`")
        return "\n".join(lines)


def definition_of(op: Op) -> Definition:
    return op._definition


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
            is made of other ops, and needs no rule of its own. `prim.check` verifies the kind.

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
    declare = functools.partial(_declare, wrt=wrt, attrs=attrs, name=name, kind=kind, is_ours=False)
    return declare if function is None else declare(function)


def builtin(
    function: Callable[..., Any] | None = None,
    /,
    *,
    wrt: str | Sequence[str] | None = None,
    attrs: str | Sequence[str] = (),
    kind: str | None = None,
) -> Any:
    """`op`, for prim's own. The tools trust that its body agrees with its rules."""
    declare = functools.partial(_declare, wrt=wrt, attrs=attrs, name=None, kind=kind, is_ours=True)
    return declare if function is None else declare(function)


def _declare(function: Callable[..., Any], **options: Any) -> Op:
    if not callable(function):
        raise RuleError(f"prim.op decorates a function, but got {function!r}. Name it: wrt=...")
    new = Definition(function, **options)
    taken = _registry.get(new.name)
    if taken and definition_of(taken).is_ours and not new.is_ours:
        raise RuleError(f"{new.name} is the name of one of prim's ops. Choose another name.")
    declared = Op(new)
    if not (new.is_ours and new.name.startswith("_")):
        _registry[new.name] = declared
    return declared


def front(of: Op) -> Callable[[Function], Function]:
    """Declare what runs before an op, on its arguments as the caller gave them.

    Only a front sees concrete values, such as indices to check. It is called with `run` and then
    each of the op's arguments, and returns `run(*arguments)` or the result of other ops.
    """

    def declare(function: Function) -> Function:
        definition_of(of).front = function
        return function

    return declare


def registry() -> Mapping[str, Op]:
    """Every op by its name, read-only.

    >>> import prim
    >>> prim.registry()["index_add"].wrt
    ('x', 'value')
    """
    return MappingProxyType(_registry)


def our_ops() -> dict[str, Definition]:
    """prim's own public ops, by name."""
    definitions = map(definition_of, _registry.values())
    return {definition.name: definition for definition in definitions if definition.is_ours}
