"""What an op's parameters are, and which names its rules may ask for."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from prim.core.errors import RuleError, listing

Parameter = inspect.Parameter
_ARRAY = re.compile(r"(<class ')?(\w+\.)*Array(Like)?\b|typing.Union\[jax.Array")
_ARRAYS = re.compile(r"(\w+\.)*Sequence\[(\w+\.)*Array(Like)?\]")


class Rule(NamedTuple):
    function: Callable[..., Any]
    needs: tuple[str, ...]  # its parameter names
    results: tuple[str, ...]  # what it returns a cotangent for


def cotangent_name(name: str) -> str:
    return "out_grad" if name == "out" else f"grad_{name}_grad"


class Signature:
    """An op's parameters: differentiable inputs (`wrt`), other inputs and static attributes."""

    def __init__(
        self,
        op_name: str,
        function: Callable[..., Any],
        wrt: str | Sequence[str] | None,
        attrs: str | Sequence[str],
    ) -> None:
        self.op_name, self.python = op_name, inspect.signature(function)
        parameters = list(self.python.parameters.values())
        self.names = tuple(p.name for p in parameters)
        self.attrs = self._choose("attrs", attrs, self.names)
        self.inputs = tuple(name for name in self.names if name not in self.attrs)
        self.is_attr = tuple(name in self.attrs for name in self.names)
        self.wrt = self.inputs if wrt is None else self._choose("wrt", wrt, self.inputs)
        for p in parameters:
            if p.kind is Parameter.VAR_KEYWORD:
                raise RuleError(f"{op_name}: rules cannot name **{p.name}. List the parameters.")
            if p.name in ("out", "out_grad", *map(cotangent_name, self.wrt)):
                raise RuleError(
                    f"{op_name}: the parameter name {p.name!r} has its own meaning in rules. "
                    "Rename it."
                )
        self._defaults = tuple(p.default for p in parameters)
        self._positional = sum(p.kind <= Parameter.POSITIONAL_OR_KEYWORD for p in parameters)
        self._required = max(
            (i + 1 for i, p in enumerate(parameters) if p.default is Parameter.empty), default=0
        )
        self._variadic = any(p.kind is Parameter.VAR_POSITIONAL for p in parameters)
        self._places = {name: i for i, name in enumerate(self.names)}
        # For each input annotated as an array: its place, and whether it holds several.
        self._arrays = [
            (i, p.kind is Parameter.VAR_POSITIONAL or bool(_ARRAYS.match(str(p.annotation))))
            for i, p in enumerate(parameters)
            if p.name in self.inputs
            and (_ARRAY.match(str(p.annotation)) or _ARRAYS.match(str(p.annotation)))
        ]

    def _choose(self, what: str, names: Any, valid: Sequence[str]) -> tuple[str, ...]:
        chosen = (names,) if isinstance(names, str) else tuple(names)
        for i, name in enumerate(chosen):
            if name not in valid:
                reason = "an attribute" if name in self.names else "not one of its parameters"
                raise RuleError(
                    f"{self.op_name}: {what} names {name!r}, which is {reason}. "
                    f"Choose from: {listing(valid)}."
                )
            if name in chosen[:i]:
                raise RuleError(f"{self.op_name}: {what} names {name!r} twice. Name it once.")
        return chosen

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Every parameter's value, in order. A list given for an array becomes an array."""
        values = self._bind_quickly(args, kwargs)
        if values is None:
            try:
                bound = self.python.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(
                    f"{self.op_name}: {error}. Its parameters are: {listing(self.names)}."
                ) from None
            bound.apply_defaults()
            values = list(bound.arguments.values())
        for i, several in self._arrays:
            value = values[i]
            if type(value) is list or type(value) is tuple or type(value) is range:
                values[i] = [as_array(v) for v in value] if several else as_array(value)
        return values

    def _bind_quickly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """`inspect` takes longer than a whole eager call, so the usual cases avoid it."""
        given = len(args)
        if self._variadic or not self._required <= given <= self._positional:
            return None
        values = [*args, *self._defaults[given:]]
        for name, value in kwargs.items():
            place = self._places.get(name, -1)
            if place < given:
                return None
            values[place] = value
        return values

    def call(self, function: Callable[..., Any], values: dict[str, Any]) -> Any:
        """Call a function of this signature with each parameter's value given by name."""
        bound = inspect.BoundArguments(self.python, values)  # type: ignore[arg-type]
        return function(*bound.args, **bound.kwargs)

    def rule(self, function: Callable[..., Any], role: str, grad: Rule | None = None) -> Rule:
        """Check the parameter names of a grad rule, or of the double-grad rule of `grad`."""
        valid = [*self.names, *(f"{name}_shape" for name in self.inputs), "out", "out_grad"]
        valid += [cotangent_name(name) for name in self.wrt if grad]
        parameters = inspect.signature(function).parameters
        for name, p in parameters.items():
            by_name = p.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
            if name not in valid or not by_name:
                problem = "is not a name it may ask for" if by_name else "cannot be passed by name"
                raise RuleError(
                    f"{self.op_name}: the {role} rule's parameter {name!r} {problem}. "
                    f"Choose from: {listing(valid)}."
                )
        if grad is None:
            return Rule(function, tuple(parameters), self.wrt)
        smooth = tuple(name for name in grad.needs if name in (*self.wrt, "out", "out_grad"))
        return Rule(function, tuple(parameters), smooth)


def as_array(value: Any) -> Any:
    """A list as an array. One of plain numbers stays concrete, even while JAX is tracing."""
    if not isinstance(value, (list, tuple, range)):
        return value
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
            return jnp.asarray(value)
        with jax.ensure_compile_time_eval():
            return jnp.asarray(value)
    return np.asarray(value)


def function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", repr(function))


def parameter_names(f: Callable[..., Any], count: int) -> list[str]:
    """Names for f's first positional arguments."""
    try:
        parameters = inspect.signature(f).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):
        names = []
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]
